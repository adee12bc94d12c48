"""The wheel's contents, and the installed package in a project whose modules have the names of our directories."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from kinoray.video.synthetic import DIRECTIONS
from tests.support.shell import REPOSITORY_ROOT, Shell
from tests.support.training import TINY_TSM_ARGUMENTS

SOURCE_FILES = ["pyproject.toml", "README.md", "LICENSE"]
SOURCE_DIRECTORIES = ["kinoray", "pipelines", "training", "cluster", "benchmarks", "tests"]
USER_MODULES = ["training.py", "pipelines/__init__.py", "cluster.py"]

API_SCRIPT = """
import json
import sys

import kinoray
from kinoray import ClipDataset, Predictor, load_model

clip, _ = ClipDataset("data/shards", "val", like="run")[0]
result = {
    "package_file": kinoray.__file__,
    "scores": Predictor("run").scores(sys.argv[1]),
    "logits_shape": list(load_model("run")(clip[None]).shape),
}
print(json.dumps(result))
"""


def run_pip(command, *arguments):
    offline_options = ["--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", command, *offline_options, *arguments], check=True)


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    """Build from a copy, because setuptools writes into the source tree and packages any stale files in build/."""
    source_directory = tmp_path_factory.mktemp("source")
    for name in SOURCE_FILES:
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(REPOSITORY_ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    wheel_directory = tmp_path_factory.mktemp("wheel")
    run_pip("wheel", "--no-build-isolation", "--wheel-dir", wheel_directory, source_directory)
    (path,) = wheel_directory.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def wheel_filenames(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        return {name for name in wheel.namelist() if ".dist-info/" not in name}


@pytest.fixture(scope="module")
def install_directory(wheel_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site_packages")
    run_pip("install", "--target", directory, wheel_path)
    return directory


@pytest.fixture(scope="module")
def project_shell(install_directory, tmp_path_factory):
    """A shell that runs the installed wheel, in a directory whose `USER_MODULES` log every import to imports.log."""
    directory = tmp_path_factory.mktemp("project")
    log_path = directory / "imports.log"
    log_path.touch()
    for name in USER_MODULES:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(f"with open({str(log_path)!r}, 'a') as log:\n    print({name!r}, file=log)\n")
    with Shell(directory) as shell:
        shell.environment["PYTHONPATH"] = str(install_directory)
        shell.environment["PATH"] = f"{install_directory / 'bin'}{os.pathsep}{shell.environment['PATH']}"
        yield shell


@pytest.fixture(scope="module")
def preprocess_summary(project_shell, video_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(project_shell.environment, "RAY_ADDRESS", "local")  # so small a job would not start Ray
        return project_shell.run_json("preprocess", video_directory)


@pytest.fixture(scope="module")
def train_summary(project_shell, preprocess_summary):
    return project_shell.run_json("train", "tsm", "--out", "run", *TINY_TSM_ARGUMENTS)


@pytest.fixture(scope="module")
def predictions(project_shell, train_summary, video_directory):
    return project_shell.run_json("predict", "run", video_directory / "val", "--num-workers", 1, "--precision", "fp32")


@pytest.fixture(scope="module")
def api_result(project_shell, train_summary, video_directory):
    """The output of a script in the project, whose directory is therefore first on `sys.path`."""
    (project_shell.directory / "script.py").write_text(API_SCRIPT)
    return json.loads(project_shell.run(sys.executable, "script.py", video_directory / "val/down/000.mp4").stdout)


def test_wheel_has_only_legacy_loader_outside_package(wheel_filenames):
    """A training/__init__.py would make `training` a regular package, which hides a user's training/ directory."""
    assert {name for name in wheel_filenames if not name.startswith("kinoray/")} == {"training/pyfunc.py"}


def test_wheel_has_every_module_and_type_marker(wheel_filenames):
    modules = {path.relative_to(REPOSITORY_ROOT).as_posix() for path in REPOSITORY_ROOT.glob("kinoray/**/*.py")}
    assert modules | {"kinoray/py.typed"} <= wheel_filenames


def test_preprocess_runs_on_ray(project_shell, preprocess_summary):
    assert (preprocess_summary["videos"], preprocess_summary["failures"]) == (20, [])
    assert (project_shell.directory / "data/shards/ray.log").is_file()


def test_training_finishes(train_summary):
    assert train_summary["last"]["epoch"] == 2


def test_predict_on_ray_matches_predictor(predictions, api_result):
    assert len(predictions) == len(DIRECTIONS)
    assert predictions[0]["scores"] == pytest.approx(api_result["scores"], abs=1e-4)


def test_loaded_model_accepts_clip_dataset_items(api_result):
    assert api_result["logits_shape"] == [1, len(DIRECTIONS)]


def test_package_is_imported_from_wheel(api_result, install_directory):
    assert api_result["package_file"] == str(install_directory / "kinoray/__init__.py")


@pytest.mark.usefixtures("preprocess_summary", "train_summary", "predictions", "api_result")
def test_user_modules_are_never_imported(project_shell):
    assert (project_shell.directory / "imports.log").read_text() == ""
