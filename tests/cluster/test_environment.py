"""The environments that kinoray builds. No test here starts Ray or MLflow."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from unittest import mock

import pytest

from kinoray.cluster.environment import (
    GC_THRESHOLDS,
    build_local_ray_environment,
    configure_mlflow_environment,
    configure_ray_driver,
    get_shell_safe_interpreter,
    set_storage_variables,
    set_worker_health_check_timeout,
)

# Prints the settings as the libraries themselves read them. Any network access ends the script.
PRINT_LIBRARY_SETTINGS = """
import json, os, socket

def reject_network_access(*arguments):
    raise SystemExit(f"Attempted network access: {arguments}")

socket.socket.connect = reject_network_access
socket.getaddrinfo = reject_network_access
from huggingface_hub import constants
from mlflow import environment_variables as mlflow
from ray._common.usage import usage_lib
from ray._private import ray_constants

cluster_config = usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
print(json.dumps({
    "ray_cloud_provider": cluster_config.cloud_provider,
    "ray_usage_stats": usage_lib.usage_stats_enabled(),
    "ray_report_url": usage_lib._usage_stats_report_url(),
    "ray_external_interface": ray_constants.ENABLE_RAY_CLUSTER,
    "mlflow_telemetry": not mlflow.MLFLOW_DISABLE_TELEMETRY.get(),
    "mlflow_model_catalog": mlflow.MLFLOW_MODEL_CATALOG_URI.get(),
    "mlflow_job_execution": mlflow.MLFLOW_SERVER_ENABLE_JOB_EXECUTION.get(),
    "hub_telemetry": not constants.HF_HUB_DISABLE_TELEMETRY,
}))
"""


def run_python(script, environment):
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))


def create_ray_home(user_home):
    return Path(build_local_ray_environment({"HOME": str(user_home)})["HOME"])


@pytest.fixture(scope="module")
def local_environment(tmp_path_factory):
    return build_local_ray_environment({"HOME": str(tmp_path_factory.mktemp("home"))})


@pytest.fixture(scope="module")
def library_settings(local_environment):
    return run_python(PRINT_LIBRARY_SETTINGS, local_environment)


@pytest.mark.parametrize(
    "setting",
    [
        "ray_cloud_provider",
        "ray_usage_stats",
        "ray_external_interface",
        "mlflow_telemetry",
        "mlflow_model_catalog",
        "mlflow_job_execution",
        "hub_telemetry",
    ],
)
def test_local_environment_disables_telemetry(library_settings, setting):
    assert not library_settings[setting]


def test_usage_report_goes_to_loopback(library_settings):
    assert library_settings["ray_report_url"].startswith("http://127.0.0.1:")


@pytest.mark.parametrize("variable", ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"])
def test_collective_backends_use_loopback(local_environment, variable):
    assert local_environment[variable] in ("lo", "lo0")


def test_bootstrap_file_is_only_in_the_ray_home(tmp_path):
    ray_home = create_ray_home(tmp_path)
    assert (ray_home / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert not (tmp_path / "ray_bootstrap_config.yaml").exists()


def test_ray_home_links_to_existing_credentials(tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text("keys")
    assert (create_ray_home(tmp_path) / ".aws/credentials").read_text() == "keys"


def test_ray_home_links_to_a_token_created_later(tmp_path):
    ray_home = create_ray_home(tmp_path)
    (tmp_path / ".ray/auth_token").write_text("token")
    assert (ray_home / ".ray/auth_token").read_text() == "token"


def test_ray_home_writes_to_the_user_cache(tmp_path):
    (create_ray_home(tmp_path) / ".cache/weights").write_text("weights")
    assert (tmp_path / ".cache/weights").read_text() == "weights"


def test_user_variables_are_inherited(tmp_path):
    environment = build_local_ray_environment({"HOME": str(tmp_path), "HF_HOME": "/weights"})
    assert environment["HF_HOME"] == "/weights"


def test_user_variables_cannot_enable_external_interfaces(tmp_path):
    environment = build_local_ray_environment({"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
    assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def test_building_the_environment_is_repeatable(tmp_path):
    user_environment = {"HOME": str(tmp_path)}
    assert build_local_ray_environment(user_environment) == build_local_ray_environment(user_environment)


def test_interpreter_path_with_special_characters_works_unquoted(tmp_path, monkeypatch):
    prefix = tmp_path / "my project's/.venv"
    venv.create(prefix, symlinks=True)
    monkeypatch.setenv("HOME", str(prefix.parent))
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr(sys, "executable", str(prefix / "bin/python"))
    # Ray builds a worker's command line in the same way.
    command = f"exec {get_shell_safe_interpreter()} -c 'import os, sys; print(os.path.realpath(sys.prefix))'"
    assert subprocess.check_output(["bash", "-c", command], text=True).strip() == str(prefix.resolve())


def test_driver_credentials_replace_the_node_session_token():
    driver_variables = {"AWS_ACCESS_KEY_ID": "driver", "AWS_SECRET_ACCESS_KEY": "secret"}
    with mock.patch.dict(os.environ, {"AWS_ACCESS_KEY_ID": "node", "AWS_SESSION_TOKEN": "node"}, clear=True):
        set_storage_variables(driver_variables)
        assert dict(os.environ) == driver_variables


def test_configure_process_restores_the_user_directories(tmp_path):
    script = """
import json, os
from kinoray.cluster.environment import configure_process
configure_process()
print(json.dumps([os.getcwd(), os.path.expanduser("~")]))
"""
    environment = {"HOME": "/ray-home", "KINORAY_FOLDER": str(tmp_path), "KINORAY_USER_HOME": "/user-home"}
    assert run_python(script, environment) == [str(tmp_path.resolve()), "/user-home"]


def test_gc_thresholds_change_on_configure_process_and_not_on_import():
    script = """
import gc, json
default = gc.get_threshold()
from kinoray.cluster.environment import configure_process
after_import = gc.get_threshold()
configure_process()
print(json.dumps([default, after_import, gc.get_threshold()]))
"""
    default, after_import, after_call = run_python(script, {})
    assert after_import == default
    assert after_call[0] == GC_THRESHOLDS[0]


def test_driver_adds_no_variable_after_ray_starts():
    with mock.patch.dict(os.environ, clear=True):
        configure_ray_driver(loopback_only=True)
        names = set(os.environ)
        set_worker_health_check_timeout(5)
        configure_mlflow_environment()
        assert set(os.environ) == names
