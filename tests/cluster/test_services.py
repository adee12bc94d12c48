from pathlib import Path

import pytest

from kinoray.cluster.services import get_tracking_file, redact_credentials


def test_credentials_are_redacted_from_messages():
    assert redact_credentials("no http://me:p@ss/word@host:1/x here") == "no http://host:1/x here"


@pytest.mark.parametrize(
    ("uri", "expected"),
    [("sqlite:////store/mlflow.db?timeout=5", Path("/store/mlflow.db")), ("postgresql://mlflow/mlflow", None)],
)
def test_only_a_sqlite_store_has_a_tracking_file(monkeypatch, uri, expected):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert get_tracking_file() == expected
