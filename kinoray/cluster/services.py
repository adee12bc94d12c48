"""The location of the MLflow tracking store, and redaction of credentials in service URIs."""

import os
import re
from pathlib import Path

DEFAULT_TRACKING_STORE = Path("runs/mlflow.db")


def get_tracking_uri() -> str:
    """Return MLFLOW_TRACKING_URI, or the URI of the default SQLite store under the working directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{DEFAULT_TRACKING_STORE.resolve()}"


def get_tracking_file() -> Path | None:
    """Return the absolute path of the tracking store if it is a SQLite file, and otherwise None."""
    scheme, _, path = get_tracking_uri().partition(":///")
    if scheme != "sqlite":
        return None
    return Path(path.partition("?")[0]).resolve()


def redact_credentials(text: object) -> str:
    """Return `str(text)` without the user name and password of any URI in it."""
    return re.sub(r"(?<=://)\S*@", "", str(text))
