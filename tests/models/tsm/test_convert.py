"""Importing and fine-tuning checkpoints in the format of the published TSM code."""

import json
import re
import shutil

import pytest
import torch

from kinoray.cli.main import main
from kinoray.errors import UserError
from kinoray.loading import open_model
from kinoray.models.base import ModelMetadata
from kinoray.models.serialization import serialize_config, write_model
from kinoray.models.tsm.config import FAMILY, TSMConfig
from kinoray.models.tsm.model import TSM
from kinoray.storage import StoragePath
from kinoray.training.command_line import resolve_train_config
from kinoray.training.sweep.plan import read_sweep_plan
from tests.support.training import create_job, make_tsm_config

UNRECORDED_OPTIONS = ["--num_segments", "8", "--shift-div", "8", "--sampling", "sparse"]


def write_published_checkpoint(path, config, head_name="new_fc"):
    """Save a new model with the state-dict keys of the published code, and return the model."""
    model = TSM(config)
    shifted_module_pattern = r"(layer\d\.\d+\.)" if config.shift_place == "block" else r"(layer\d\.\d+\.conv1\.)"
    state_dict = {}
    for key, tensor in model.state_dict().items():
        key = key.replace("backbone.", "base_model.").replace("head.", f"{head_name}.")
        if config.shift:
            key = re.sub(shifted_module_pattern, r"\1net.", key)
        if config.temporal_pool:
            key = key.replace("layer2.", "layer2.net.")
        state_dict[f"module.{key}"] = tensor
    path.parent.mkdir(exist_ok=True)
    torch.save({"epoch": 3, "state_dict": state_dict, "best_prec1": 1.0}, path)
    return model


class TestTrainingCheckpoint:
    @pytest.fixture(
        scope="class",
        params=[
            ({"shift_place": "block", "shift_div": 4, "temporal_pool": True}, "new_fc", "shift4_block_avg"),
            ({"shift": False, "temporal_pool": True, "modality": "RGBDiff", "dropout": 0.0}, "base_model.fc", "avg"),
            ({"arch": "resnext50_32x4d"}, "new_fc", "shift8_blockres_avg"),
        ],
        ids=["block-shift", "no-shift", "resnext"],
    )
    @staticmethod
    def original_and_imported(request, tmp_path_factory):
        options, head_name, name_infix = request.param
        directory = tmp_path_factory.mktemp("import")
        config = TSMConfig(**{"arch": "resnet18", "num_classes": 2, "num_segments": 16} | options)
        path = directory / f"TSM_custom_RGB_resnet_{name_infix}_segment16_e50/ckpt.best.pth.tar"
        original = write_published_checkpoint(path, config, head_name)
        (directory / "classes.txt").write_text("\ufeffsit down\r\nstand\r\n\r\n")
        main(["import", str(path), "--out", str(directory / "model"), "--classes", str(directory / "classes.txt")])
        imported = open_model(str(directory / "model"))
        shutil.rmtree(directory)
        return original, imported

    def test_architecture_is_inferred(self, original_and_imported):
        original, imported = (json.dumps(serialize_config(model)["network"]) for model in original_and_imported)
        assert imported == original

    def test_weights_are_preserved(self, original_and_imported):
        original, imported = original_and_imported
        torch.testing.assert_close(imported.state_dict(), original.state_dict())

    def test_class_names_come_from_the_classes_file(self, original_and_imported):
        _, imported = original_and_imported
        assert imported.metadata.classes == ["sit down", "stand"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The path and the model of a checkpoint whose file name records no options."""
    path = tmp_path_factory.mktemp("checkpoint") / "a.pth"
    yield path, write_published_checkpoint(path, TSMConfig(arch="resnet18", num_classes=2))
    path.unlink()


def test_unrecorded_options_are_requested_as_flags(checkpoint, run_user_error, tmp_path):
    path, _ = checkpoint
    assert "--num-segments 8 --sampling sparse --shift-div 8" in run_user_error("import", path, "--out", tmp_path)


def test_class_names_default_to_indices(checkpoint, run_json, tmp_path):
    path, _ = checkpoint
    run_json("import", path, "--out", tmp_path, *UNRECORDED_OPTIONS)
    assert open_model(str(tmp_path)).metadata.classes == ["0", "1"]


def test_classes_file_of_the_wrong_length_is_rejected(checkpoint, run_user_error, tmp_path):
    path, _ = checkpoint
    (tmp_path / "classes.txt").write_text("a\nb\nc\n")
    arguments = ["--out", tmp_path / "model", "--classes", tmp_path / "classes.txt", *UNRECORDED_OPTIONS]
    assert "lists 3 classes, but the checkpoint has 2" in run_user_error("import", path, *arguments)


@pytest.mark.parametrize(
    ("removed_key", "added_key", "message"),
    [
        ("module.base_model.layer3.1.bn2.bias", None, "Missing keys: backbone.layer3.1.bn2.bias"),
        (None, "module.extra.weight", "Unexpected keys: extra.weight"),
    ],
)
def test_mismatched_checkpoint_is_rejected(checkpoint, run_user_error, tmp_path, removed_key, added_key, message):
    path, _ = checkpoint
    state_dict = torch.load(path)["state_dict"]
    if removed_key:
        del state_dict[removed_key]
    if added_key:
        state_dict[added_key] = torch.zeros(1)
    torch.save(state_dict, tmp_path / "a.pth")
    assert message in run_user_error("import", tmp_path / "a.pth", "--out", tmp_path / "model", *UNRECORDED_OPTIONS)


def test_published_checkpoint_is_fine_tuned_without_importing(checkpoint, dataset, tmp_path):
    path, source = checkpoint
    model = create_job(make_tsm_config(dataset, tmp_path, arch="resnet18", tune_from=str(path), modality="Flow")).model
    assert torch.equal(model.backbone.layer3[0].conv1.weight, source.backbone.layer3[0].conv1.weight)
    torch.testing.assert_close(model.backbone.conv1.weight[:, 9], source.backbone.conv1.weight.mean(1))
    assert model.head.out_features == 4


def test_model_fine_tuned_from_a_published_checkpoint_has_incomplete_fingerprints(checkpoint, dataset, tmp_path):
    path, _ = checkpoint
    model = create_job(make_tsm_config(dataset, tmp_path, arch="resnet18", tune_from=str(path))).model
    assert not model.metadata.training_videos.is_complete


@pytest.fixture(scope="module")
def tune_from_arguments(tmp_path_factory):
    """The arguments that fine-tune a ResNet-34 with non-local blocks."""
    directory = tmp_path_factory.mktemp("source")
    model = TSM(TSMConfig(arch="resnet34", num_classes=2, non_local=True), metadata=ModelMetadata(classes=["a", "b"]))
    write_model(StoragePath.parse(directory), model)
    yield ["--tune-from", str(directory)]
    shutil.rmtree(directory)


def test_fine_tuning_inherits_the_architecture(tune_from_arguments, run_json):
    options = run_json("train tsm", *tune_from_arguments, "--dry-run")
    assert (options["arch"], options["non_local"]) == ("resnet34", True)


def test_fine_tuning_accepts_the_same_arch_with_a_pretrained_tag(tune_from_arguments, run_json):
    options = run_json("train tsm", *tune_from_arguments, "--dry-run", "--arch", "resnet34.tv_in1k")
    assert options["arch"] == "resnet34.tv_in1k"


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--arch", "resnet18"], "arch resnet34, not resnet18"), (["--no-non-local"], "non_local true, not false")],
)
def test_fine_tuning_rejects_a_conflicting_flag(tune_from_arguments, flags, message):
    with pytest.raises(UserError, match=message):
        resolve_train_config(FAMILY, [*tune_from_arguments, *flags])


def test_fine_tuning_rejects_a_conflicting_config_file(tune_from_arguments, tmp_path):
    (tmp_path / "config.yaml").write_text("arch: resnet18")  # the value of the preset, but set explicitly
    with pytest.raises(UserError, match="arch resnet34, not resnet18"):
        resolve_train_config(FAMILY, [*tune_from_arguments, "--config", str(tmp_path / "config.yaml")])


def test_fine_tuning_rejects_a_conflicting_sweep_grid(tune_from_arguments, tmp_path):
    (tmp_path / "sweep.yaml").write_text("job: tsm\ngrid:\n  arch: [resnet34, resnet18]")
    with pytest.raises(UserError, match="arch resnet34, not resnet18"):
        read_sweep_plan(tmp_path / "sweep.yaml", tune_from_arguments)
