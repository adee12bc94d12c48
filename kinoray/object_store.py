"""Clients for S3 and Google Cloud Storage (GCS), and detection of their outages."""

import functools
import io
import os
from datetime import timedelta
from typing import Any

import pyarrow as pa
from pyarrow import fs

from kinoray.errors import UserError

# For each supported URI scheme, the environment variables that error messages tell the user to check.
ENVIRONMENT_VARIABLES_BY_SCHEME = {
    "s3": "AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}
S3_MAX_ATTEMPTS = 11  # The backoff doubles from 50 ms, so the attempts take about one minute.
GCS_RETRY_TIMEOUT = timedelta(minutes=1)  # The default is 15 minutes, during which Ctrl-C has no effect.

_S3_OUTAGE_PATTERNS = ("NETWORK_CONNECTION", "curlCode", "SLOW_DOWN", "SERVICE_UNAVAILABLE", "ExpiredToken")
_GCS_OUTAGE_PATTERNS = ("Retry policy exhausted", "OAuth2 access token")


@functools.cache
def get_filesystem(scheme: str, bucket: str) -> fs.FileSystem:
    """Return the file system for `bucket` under `scheme` ("s3" or "gs"). Its requests retry for about one minute."""
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=GCS_RETRY_TIMEOUT)
    default_filesystem, _ = fs.FileSystem.from_uri(f"s3://{bucket}")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    # The "standard" strategy has a retry quota, which many concurrent requests exhaust.
    retry_strategy = fs.AwsDefaultS3RetryStrategy(max_attempts=S3_MAX_ATTEMPTS)
    return fs.S3FileSystem(region=default_filesystem.region, endpoint_override=endpoint, retry_strategy=retry_strategy)


@functools.cache
def check_reachable(scheme: str, bucket: str) -> None:
    """Raise `UserError` if the service that hosts `bucket` under `scheme` is unreachable.

    The check skips the long retries of `get_filesystem`, so that a wrong endpoint is reported immediately.
    It ignores other errors, because credentials may grant access to only a prefix of the bucket.
    """
    query = "?retry_limit_seconds=1" if scheme == "gs" else ""
    try:
        filesystem, _ = fs.FileSystem.from_uri(f"{scheme}://{bucket}{query}")
        filesystem.get_file_info(bucket or fs.FileSelector(""))
    except (OSError, pa.ArrowException) as error:
        if is_storage_outage(error):
            cause = str(error).partition(" error_info=")[0]
            raise UserError(
                f"The object storage for {scheme}://{bucket} is unreachable. "
                f"Check {ENVIRONMENT_VARIABLES_BY_SCHEME[scheme]}. ({cause})"
            ) from error


def is_storage_outage(error: Exception) -> bool:
    """Return whether `error` means that the storage service is unavailable, rather than that one file is faulty.

    pyarrow exposes this distinction only in the error message.
    """
    if not isinstance(error, OSError | pa.ArrowException):
        return False
    return any(pattern in str(error) for pattern in (*_S3_OUTAGE_PATTERNS, *_GCS_OUTAGE_PATTERNS))


class LazySeekReader(io.RawIOBase):
    """A raw stream over the pyarrow `file` that defers each seek until the next read.

    FFmpeg determines a file's size by seeking to its end, which GCS rejects.
    """

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._file.size()
        self._position = offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size():
            return 0
        if self._file.tell() != self._position:
            self._file.seek(self._position)
        byte_count = self._file.readinto(buffer)
        self._position += byte_count
        return byte_count

    def close(self) -> None:
        self._file.close()
        super().close()
