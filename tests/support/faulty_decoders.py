"""Generators that stand in for a decoder. A decoder process imports this module, so it must import quickly."""

import ctypes
import os
import time

from pyarrow import fs

from kinoray.video.frame_config import EncodedImage


def generate_images(count=2):
    """Yield `count` images whose bytes are the process id and the frame index."""
    for frame_index in range(count):
        yield EncodedImage("rgb", frame_index, f"{os.getpid()} {frame_index}".encode())


def generate_then_crash():
    yield from generate_images(600)  # More than one record batch, so that some rows have been written.
    ctypes.string_at(0)


def generate_then_hang(marker_path=None):
    """Create the file `marker_path`, if it is given, just before hanging."""
    yield from generate_images()
    if marker_path:
        marker_path.touch()
    time.sleep(600)


def generate_after_heartbeats():
    """Yield only heartbeats for 0.8 seconds, and then images."""
    for _ in range(8):
        time.sleep(0.1)
        yield None
    yield from generate_images()


def open_unreachable_storage(port):
    """Open a file in S3, at a local `port` that rejects connections."""
    filesystem = fs.S3FileSystem(
        access_key="a",
        secret_key="b",
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{port}",
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )
    yield filesystem.open_input_file("bucket/a")
