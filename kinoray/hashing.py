"""Stable digests of values, for cache keys and file names."""

import hashlib
import json

DIGEST_LENGTH = 16


def compute_digest(*values: object) -> str:
    """Return a hexadecimal digest of the JSON-serializable `values`, `DIGEST_LENGTH` characters long.

    Digests are stored in datasets and directory names, so the result must be the same in every process and release.
    """
    serialized = json.dumps(values, sort_keys=True).encode()
    return hashlib.sha256(serialized).hexdigest()[:DIGEST_LENGTH]
