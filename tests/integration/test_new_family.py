"""A model family is added by creating one directory, exactly as docs/adding-a-model.md shows."""

import re
import shutil
import sys

from tests.support.shell import REPOSITORY_ROOT

DOCUMENTED_FILE = re.compile(r"^`(kinoray/models/\S+\.py)`:\n\n```python\n(.*?)```", re.DOTALL | re.MULTILINE)


def test_documented_family_passes_the_contract_test(shell, tmp_path):
    for name in ("kinoray", "tests"):
        shutil.copytree(REPOSITORY_ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("artifacts"))
    shutil.copy(REPOSITORY_ROOT / "pyproject.toml", tmp_path)
    family_directory = tmp_path / "kinoray/models/frame_cnn"
    family_directory.mkdir()
    for path, source in DOCUMENTED_FILE.findall((REPOSITORY_ROOT / "docs/adding-a-model.md").read_text()):
        assert (tmp_path / path).parent == family_directory
        (tmp_path / path).write_text(source)

    shell.environment["PYTHONPATH"] = str(tmp_path)  # so that Ray's workers import the copy too
    result = shell.run(sys.executable, "-m", "pytest", "tests/models/test_contract.py", "-v", "-k", "frame_cnn")

    assert "test_exported_model_matches_torch_on_real_frames[frame_cnn] PASSED" in result.stdout
