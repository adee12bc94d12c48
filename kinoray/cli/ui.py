"""`kinoray ui`: serve the MLflow UI on the loopback interface."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import psutil

from kinoray.cluster.environment import NO_TELEMETRY_ENVIRONMENT
from kinoray.cluster.processes import check_port_available, is_port_open, terminate_process_tree
from kinoray.cluster.services import DEFAULT_TRACKING_STORE, get_tracking_uri
from kinoray.config.options import CommandConfig, option
from kinoray.config.parser import parse_options
from kinoray.console import print_text
from kinoray.errors import UserError, require
from kinoray.tracking.store import get_latest_runs_path

MAX_LOG_CHARACTERS = 2000  # The length of the server log's tail in an error message.


@dataclass(frozen=True, kw_only=True)
class UIConfig(CommandConfig):
    """Serve the MLflow UI for the runs in runs/mlflow.db, or in MLFLOW_TRACKING_URI, until Ctrl-C."""

    port: int = option(5000, "Port to listen on, at 127.0.0.1.", metavar="PORT")


def run_ui(arguments: list[str]) -> None:
    """Run `kinoray ui` with `arguments`."""
    config = parse_options(UIConfig, "ui", arguments)
    tracking_uri = get_tracking_uri()
    if tracking_uri.startswith(("http://", "https://")):
        print_text("MLFLOW_TRACKING_URI is an MLflow server, which already serves the UI. Open that address.")
        return
    require(
        "MLFLOW_TRACKING_URI" in os.environ or DEFAULT_TRACKING_STORE.exists(),
        f"There is no {DEFAULT_TRACKING_STORE} in the working directory. Run this command in the directory where "
        "you ran `kinoray train`, or set MLFLOW_TRACKING_URI.",
    )
    check_port_available(config.port, "--port")

    with tempfile.TemporaryFile("w+") as log_file:
        server = _start_server(tracking_uri, config.port, log_file)
        try:
            with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop this command.
                _print_address_when_ready(server, config.port)
                server.wait()
                log_file.seek(0)
                raise UserError(f"The MLflow server exited:\n{log_file.read()[-MAX_LOG_CHARACTERS:]}")
        finally:
            terminate_process_tree(server, grace_period_seconds=3)


def _start_server(tracking_uri: str, port: int, log_file: IO[str]) -> psutil.Popen:
    artifact_root = DEFAULT_TRACKING_STORE.resolve().parent / "artifacts"
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--no-serve-artifacts",
        f"--default-artifact-root={artifact_root}",
    ]
    # The URI may contain a password, so it is not passed as an argument, which other users could read.
    environment = os.environ | NO_TELEMETRY_ENVIRONMENT | {"MLFLOW_BACKEND_STORE_URI": tracking_uri}
    return psutil.Popen(command, env=environment, stdout=log_file, stderr=log_file, start_new_session=True)


def _print_address_when_ready(server: psutil.Popen, port: int) -> None:
    url_path = get_latest_runs_path()
    while server.poll() is None and not is_port_open(port):
        time.sleep(0.1)
    if server.poll() is None:
        print_text(f"MLflow is at http://127.0.0.1:{port}{url_path} (press Ctrl-C to stop it).")
