import pytest

from kinoray.data.byte_ranges import ByteRangeReader, DiskCache
from kinoray.errors import UserError
from kinoray.storage import StoragePath

MAX_CACHE_BYTES = 100_000


@pytest.fixture
def overfilled_caches(tmp_path):
    """Two connections to one cache, which have together put five times its capacity."""
    caches = [DiskCache(tmp_path / "cache", MAX_CACHE_BYTES) for _ in range(2)]
    for index in range(50):
        caches[index % 2].put(str(index), bytes([index]) * 10_000)
    return caches


def test_full_cache_keeps_earliest_entries(overfilled_caches):
    assert overfilled_caches[1].get("0") == bytes(10_000)
    assert overfilled_caches[0].get("49") is None


def test_cache_stays_within_size_limit(overfilled_caches, tmp_path):
    assert MAX_CACHE_BYTES / 2 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= MAX_CACHE_BYTES


def test_missing_shard_is_user_error(tmp_path):
    with pytest.raises(UserError, match=r"a\.arrow is missing"):
        ByteRangeReader(StoragePath.parse(tmp_path)).read("a.arrow", [(0, 1)])


def test_truncated_shard_is_user_error(tmp_path):
    (tmp_path / "a.arrow").write_bytes(bytes(10))
    with pytest.raises(UserError, match=r"a\.arrow is corrupt"):
        ByteRangeReader(StoragePath.parse(tmp_path)).read("a.arrow", [(0, 4), (8, 12)])
