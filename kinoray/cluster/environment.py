"""Process-wide settings. This is the only module that writes to `os.environ`, and importing it changes nothing.

By default Ray, MLflow and torch send telemetry, query cloud metadata services or listen on external interfaces.
The variables here disable all of that.
"""

import gc
import os
import secrets
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

# `kinoray cluster up` sets these two for submitted jobs. Such a job may start in a temporary copy of the working
# directory, where its output would be lost, and it inherits Ray's substitute HOME, which `~` must not expand to.
WORKING_DIRECTORY_VARIABLE = "KINORAY_FOLDER"
USER_HOME_VARIABLE = "KINORAY_USER_HOME"

RAY_BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
GC_THRESHOLDS = (10_000, 20, 100)

# Applies to every job, on any cluster.
NO_TELEMETRY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # After `ray start`, Ray sends one report even when usage statistics are disabled. Port 9 is the discard port.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

_HEALTH_CHECK_TIMEOUT_VARIABLE = "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

# Applies to a single-node Ray instance.
_LOOPBACK_ENVIRONMENT = {
    # Ray reads this on import, and despite the name it also applies on Linux. With 1, Ray determines its address
    # from the route to a public DNS server, and listens on that address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}

# Defaults for a single-node Ray instance, which the user's environment overrides.
_PERFORMANCE_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any busy process starves the workers.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # Saves starting a process that only spot instances need.
}

_AWS_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_AWS_ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
)


def configure_process() -> None:
    """Prepare this process to run a command: tune the garbage collector, and restore the user's directories."""
    set_gc_thresholds()
    if WORKING_DIRECTORY_VARIABLE in os.environ:
        os.chdir(os.environ[WORKING_DIRECTORY_VARIABLE])
    if USER_HOME_VARIABLE in os.environ:
        os.environ["HOME"] = os.environ[USER_HOME_VARIABLE]


def set_gc_thresholds() -> None:
    """Make garbage collection less frequent. Call this before importing torch or Ray.

    Those imports allocate millions of long-lived objects, which the default thresholds would traverse repeatedly.
    """
    gc.set_threshold(*GC_THRESHOLDS)


def disable_telemetry() -> None:
    """Disable the telemetry of Ray, MLflow and the Hugging Face Hub. Call this before importing them."""
    os.environ.update(NO_TELEMETRY_ENVIRONMENT)


def configure_mlflow_environment() -> None:
    """Disable telemetry and set the MLflow client's defaults. Call this before importing MLflow."""
    disable_telemetry()
    # With the default of 7 retries, a wrong tracking URI takes minutes to fail.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    # The URL may contain a password.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")


def configure_ray_driver(*, loopback_only: bool) -> None:
    """Prepare this process to be a Ray driver, on loopback if `loopback_only`. Call this before importing Ray.

    It also creates the variables that the driver sets later. Adding a variable reallocates the C environment, which
    crashes any thread that is reading it, as Ray's threads do just after `ray.init`. Changing a value is safe.
    """
    configure_mlflow_environment()
    os.environ.setdefault(_HEALTH_CHECK_TIMEOUT_VARIABLE, "600")  # Ray's default
    # Ray Train notices that a job has finished only at its next health check.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    if loopback_only:
        os.environ.update(_LOOPBACK_ENVIRONMENT)


def configure_ray_job_client() -> None:
    """Prepare this process to query Ray's job server, with token authentication unless RAY_AUTH_MODE is set."""
    disable_telemetry()
    os.environ.setdefault("RAY_AUTH_MODE", "token")


def set_worker_health_check_timeout(seconds: float) -> None:
    """Make Ray Train fail a worker whose process is unresponsive for `seconds`."""
    os.environ[_HEALTH_CHECK_TIMEOUT_VARIABLE] = str(seconds)


def set_gloo_interface(name: str) -> None:
    """Make Gloo use the network interface `name`, unless GLOO_SOCKET_IFNAME is already set."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def get_storage_variables() -> dict[str, str]:
    """Return the S3 credential and endpoint variables that are set in this process."""
    names = (*_AWS_CREDENTIAL_VARIABLES, *_AWS_ENDPOINT_VARIABLES)
    return {name: os.environ[name] for name in names if name in os.environ}


def set_storage_variables(variables: Mapping[str, str]) -> None:
    """Apply `variables`, which `get_storage_variables` returned in another process."""
    if "AWS_ACCESS_KEY_ID" in variables:
        # The driver's access key must not be combined with this node's session token.
        for name in _AWS_CREDENTIAL_VARIABLES:
            os.environ.pop(name, None)
    os.environ.update(variables)


def build_subprocess_environment(overrides: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return this process's environment and `overrides`, with a PYTHONPATH that gives a child the same imports.

    Start the child with `python -P`, so that files in the working directory cannot shadow any module.
    """
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(overrides or {})}


def build_local_ray_environment(user_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a single-node Ray instance: `user_environment` with network access restricted.

    This also creates the substitute home directory that the result's HOME names.
    """
    user_home = Path(user_environment.get("HOME") or Path.home())
    return {
        **_PERFORMANCE_ENVIRONMENT,
        **user_environment,
        **NO_TELEMETRY_ENVIRONMENT,
        **_LOOPBACK_ENVIRONMENT,
        "HOME": str(_create_ray_home(user_home)),
    }


@contextmanager
def use_private_ray_environment() -> Iterator[None]:
    """Set the environment and `sys.executable` that the processes of a private Ray inherit from `ray.init`.

    On exit, overwritten values are restored. Added variables stay, because the driver also reads them.
    """
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Only this process and its children need it.
    original_environment = dict(os.environ)
    original_executable = sys.executable
    sys.executable = get_shell_safe_interpreter()
    os.environ.update(build_local_ray_environment(os.environ))
    try:
        yield
    finally:
        os.environ.update(original_environment)
        sys.executable = original_executable


def get_state_directory(user_home: Path) -> Path:
    """Return the directory under `user_home` for kinoray's cluster record, logs and substitute home directory."""
    return user_home / ".kinoray"


def get_shell_safe_interpreter() -> str:
    """Return a path to this Python interpreter that needs no shell quoting, creating a symbolic link if necessary.

    Ray starts workers through a shell and does not quote the path.
    """
    if shlex.quote(sys.executable) == sys.executable:
        return sys.executable
    link = Path(tempfile.mkdtemp(prefix="kinoray-"), "python")
    link.symlink_to(sys.prefix)
    return str(link / "bin" / Path(sys.executable).name)


def _create_ray_home(user_home: Path) -> Path:
    """Create and return a substitute for `user_home` that contains a Ray bootstrap file.

    Without that file in its HOME, Ray's head node queries the cloud metadata services, even with usage statistics
    disabled. Links to the user's dotfiles keep Ray's token, weight caches, cloud credentials and `pip --user`
    packages accessible.
    """
    state_directory = get_state_directory(user_home)
    ray_home = state_directory / "home"
    for directory in (ray_home, user_home / ".ray", user_home / ".cache"):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (ray_home / RAY_BOOTSTRAP_FILE).write_text("{}\n")
    for dotfile in user_home.glob(".*"):
        if dotfile != state_directory:
            with suppress(FileExistsError):
                (ray_home / dotfile.name).symlink_to(dotfile)
    return ray_home
