import pytest

from kinoray.cluster.session import open_ray_session
from kinoray.errors import UserError


def test_job_server_url_is_rejected_as_a_driver_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with pytest.raises(UserError, match="ray job submit"), open_ray_session():
        pass


def test_nested_session_leaves_the_outer_session_open(ray_cluster):
    import ray

    with open_ray_session():
        pass
    assert ray.is_initialized()
