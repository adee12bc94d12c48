import json
import pickle
import shutil
import subprocess
import sys

import pytest

from kinoray.data.dataset import Dataset
from kinoray.errors import UserError
from tests.support.media import decode_rgb
from tests.support.shell import REPOSITORY_ROOT


def test_documented_example_reads_video_with_pyarrow_alone(dataset):
    example = (REPOSITORY_ROOT / "docs/formats.md").read_text().split("```python\n")[1].split("```")[0]
    program = example.replace("data/shards", dataset.directory.uri)
    program += "import sys\n"
    program += "assert not {'kinoray', 'cv2'} & set(sys.modules)\n"
    program += "sys.stdout.buffer.write(jpegs[5])\n"
    jpeg = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert [jpeg] == dataset[0].read_images("rgb", [5])
    assert decode_rgb(jpeg).shape == (48, 48, 3)


def test_unpickled_dataset_is_same_version(dataset):
    copy = pickle.loads(pickle.dumps(dataset))
    assert copy.manifest == dataset.manifest
    assert copy[3].read_images("flow", [21]) == dataset[3].read_images("flow", [21])


def test_newer_format_version_is_rejected(dataset, tmp_path):
    shutil.copytree(dataset.directory.uri, tmp_path / "copy")
    manifest_path = tmp_path / "copy/manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        Dataset(tmp_path / "copy")
