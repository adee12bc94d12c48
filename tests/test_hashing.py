from kinoray.hashing import compute_digest


def test_digest_matches_version_0_2_0():
    assert compute_digest("video.mp4", {"short_side": 256, "fps": None}, [1.5, "é"]) == "cab2f54743727601"


def test_digest_ignores_key_order():
    assert compute_digest({"a": 1, "b": 2}) == compute_digest({"b": 2, "a": 1})
