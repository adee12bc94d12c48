import pytest

from kinoray.cluster.session import StorageAccess, share_storage_access
from kinoray.errors import UserError
from kinoray.storage import StoragePath


def test_missing_probe_reports_the_inaccessible_path(tmp_path):
    directory = StoragePath.parse(tmp_path)
    access = StorageAccess({directory: directory / "manifest.json"}, variables={})
    with pytest.raises(UserError, match=f"cannot access {tmp_path}"):
        access.activate()


def test_repr_omits_credentials():
    assert "hunter2" not in repr(StorageAccess({}, {"AWS_SECRET_ACCESS_KEY": "hunter2"}))


def test_output_probe_exists_only_inside_the_block(ray_cluster, tmp_path):
    directory = StoragePath.parse(tmp_path)
    with share_storage_access({}, directory) as access:
        assert access.probes[directory].is_file()
    assert directory.list_names() == []
