"""The options of `kinoray train`: presets, config files, published command lines and errors."""

import shlex

import pytest

from kinoray.cli.main import main
from kinoray.tasks.metric_formats import UNSHARED_NOTE
from kinoray.training.run import TrainSummary
from tests.support.network import is_loopback_only
from tests.support.shell import wait_until
from tests.support.training import TINY_TSM_ARGUMENTS


@pytest.fixture
def build_arguments(tmp_path):
    """Return the arguments of a dry run for a command line and, optionally, the text of a config file."""

    def build(line, config_text=None):
        arguments = [*shlex.split(line), "--dry-run"]
        if config_text is not None:
            config_path = tmp_path / "config.yaml"
            config_path.write_bytes(config_text.encode())
            arguments += ["--config", config_path]
        return arguments

    return build


@pytest.fixture
def resolve_options(run_json, build_arguments):
    return lambda line, config_text=None: run_json("train tsm", *build_arguments(line, config_text))


def test_flags_override_the_config_file_which_overrides_the_preset(resolve_options):
    options = resolve_options("--epochs 9", "preset: ucf101\nlr: 0.5\nepochs: 7")
    assert options.items() >= {"preset": "ucf101", "dropout": 0.8, "lr": 0.5, "epochs": 9}.items()


def test_preset_flag_overrides_the_preset_in_the_config_file(resolve_options):
    options = resolve_options("--preset ssv2", "preset: ucf101")
    assert options.items() >= {"preset": "ssv2", "dropout": 0.5}.items()


def test_config_file_values_are_parsed_like_flags(resolve_options):
    config_text = "\ufeffpreset: ucf101\r\nlr: 2e-3\r\nlr-steps: [3, 5]\r\nflip: No\r\nclip_gradient: null\r\n"
    expected = {"lr": 0.002, "lr_steps": [3, 5], "flip": False, "clip_gradient": None}
    assert resolve_options("", config_text).items() >= expected.items()


def test_published_command_line_equals_the_kinetics_preset(resolve_options):
    options = resolve_options(
        "--preset published --data D --modality RGB --arch resnet50 --num_segments 8 --gd 20 --lr 0.02 --wd 1e-4 "
        "--lr_steps 20 40 --epochs 50 --batch-size 128 -j 16 --dropout 0.5 --consensus_type=avg --eval-freq=1 "
        "--shift --shift_div=8 --shift_place=blockres --npb"
    )
    assert options == resolve_options("--preset kinetics400 --data D --loader-threads 16") | {"preset": "published"}


def test_published_values_are_translated(resolve_options):
    options = resolve_options("--preset published --arch mobilenetv2 -j 0")
    assert options.items() >= {"arch": "mobilenetv2_100", "loader_threads": 1}.items()


def test_published_preset_has_the_published_defaults(resolve_options):
    expected = {"shift": False, "batch_norm": "partial", "flip": True, "clip_gradient": None}
    assert resolve_options("--preset published").items() >= expected.items()


def test_published_flags_change_only_their_options(resolve_options):
    options = resolve_options(
        "--preset published --dense_sample --non_local --temporal_pool --lr_type cos --wd=2e-4 --momentum .8"
    )
    assert options == resolve_options("--preset published") | {
        "sampling": "dense",
        "non_local": True,
        "temporal_pool": True,
        "lr_type": "cos",
        "weight_decay": 2e-4,
        "momentum": 0.8,
    }


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("kinetics400", [0.02, 128, 1e-4, [20, 40], 50, 0.5, "train", True]),
        ("ssv2", [0.01, 64, 5e-4, [20, 40], 50, 0.5, "train", False]),
        ("ucf101", [0.001, 64, 5e-4, [10, 20], 25, 0.8, "partial", True]),
        ("hmdb51", [0.001, 64, 5e-4, [10, 20], 25, 0.8, "partial", True]),
    ],
)
def test_presets_have_the_published_hyperparameters(resolve_options, preset, expected):
    options = resolve_options(f"--preset {preset}")
    names = ["lr", "batch_size", "weight_decay", "lr_steps", "epochs", "dropout", "batch_norm", "flip"]
    assert [options[name] for name in names] == expected


def test_help_shows_the_defaults_of_the_selected_preset(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", "tsm", "--preset", "published", "--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    assert "--preset {small,kinetics400,ssv2,ucf101,hmdb51,published}" in help_text
    assert "(default: 50 100)" in help_text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--preset tiny", "Choose one of: small"),
        ("--epoch 3", "Did you mean --epochs?"),
        ("--epochs 0", "--epochs must be at least 1"),
        ("--lr nan", "--lr must be at least 0"),
        ("--dropout 1", "less than 1"),
        ("--num-workers 3 --accumulate 3", "--batch-size 8 is too small"),
        ("--arch resnet5O", "Did you mean resnet50"),
        ("--arch resnet18.best", "no weights of that name"),
        ("--arch vgg16", "Add --no-shift"),
        ("--arch mobilenetv2_100 --non-local", "need a ResNet"),
        ("--arch vit_tiny_patch16_224 --no-shift", "cannot take --crop-size 112"),
        ("--online --temporal-pool", "later frames"),
        ("--online --no-shift", "needs the shift"),
        ("--shift-div 100", "would shift none"),
        ("--weights none --batch-norm partial", "untrained"),
        ("--consensus_type identity", "--consensus-type"),
    ],
)
def test_invalid_flag_is_a_user_error(run_user_error, build_arguments, line, message):
    assert message in run_user_error("train tsm", *build_arguments(line))


@pytest.mark.parametrize(
    ("config_text", "message"),
    [
        ("epoch: 3", "unknown option epoch. Did you mean epochs?"),
        ("lr: 1\nlr: 2", "line 2: lr is set twice"),
        ("clip_gradient:", "clip_gradient has no value"),
        ("flip: maybe", "flip must be true or false"),
        ("model:\n  arch: resnet18", "cannot be nested"),
        ("- lr", "expected lines of the form `name: value`"),
        ("lr: [1", "not valid YAML"),
    ],
)
def test_invalid_config_file_is_a_user_error(run_user_error, build_arguments, config_text, message):
    assert message in run_user_error("train tsm", *build_arguments("", config_text))


def test_unavailable_pretrained_weights_error_names_the_alternative(shell, dataset):
    shell.environment |= {"HF_HOME": str(shell.scratch_directory), "HF_HUB_OFFLINE": "1"}
    result = shell.run("kinoray", "train", "tsm", "--data", dataset.directory.uri, exit_code=2)
    assert "--weights none" in result.stderr


@pytest.mark.faults
def test_ctrl_c_stops_training_cleanly(shell, dataset):
    options = ["--epochs", 12, "--num-workers", 2, "--log-every", 1, "--checkpoint-minutes", 0]
    process = shell.start(
        "kinoray", "train", "tsm", "--data", dataset.directory.uri, "--out", "run", *TINY_TSM_ARGUMENTS, *options
    )

    def get_checkpoint_step():
        checkpoints = shell.directory.glob("run/checkpoints/*.safetensors")
        return max((int(path.stem.removeprefix("step-")) for path in checkpoints), default=0)

    wait_until(lambda: get_checkpoint_step() >= 2)
    assert is_loopback_only(shell)
    stderr = shell.interrupt(process)
    assert ".cc:" not in stderr, stderr  # Log lines from Ray's C++ core name their source file.


def test_summary_qualifies_the_validation_scores(monkeypatch, capsys):
    validation = {
        "videos": 40,
        "groups": 12,
        "headline_metric": "macro_f1",
        "top1_ci": [0.5, 0.9],
        "majority_baseline": 0.3,
        "unshared": {"videos": 9, "top1": 0.4},
        "notes": ["A note on the predictions."],
    }
    summary = TrainSummary(
        run="/run",
        mlflow_run="",
        stopped_early=False,
        best={"epoch": 3, "top1": 0.8, "macro_f1": 0.7},
        last={"epoch": 5, "top1": 0.75, "macro_f1": 0.6},
        validation={"best": validation, "last": validation | {"unshared": None}},
        excluded_train_videos=0,
        notes=["A note on the split."],
        parameters=1,
        clips_per_second=None,
    )
    monkeypatch.setattr("kinoray.training.run.train_model", lambda *arguments: summary)
    main(["train", "tsm"])
    assert capsys.readouterr().out.splitlines()[:10] == [
        "Validation macro F1 on 40 videos in 12 groups:",
        "  70.0% for the best model, selected on these videos (epoch 3)",
        "  60.0% for the last model (epoch 5)",
        "Validation top-1 on 40 videos in 12 groups (majority-class baseline 30.0%):",
        "  80.0% (95% interval 50.0% to 90.0%) for the best model, selected on these videos (epoch 3)",
        "    40.0% on 9 unshared videos",
        "  75.0% (95% interval 50.0% to 90.0%) for the last model (epoch 5)",
        UNSHARED_NOTE,
        "A note on the predictions.",
        "A note on the split.",
    ]
