"""Decoding a directory of images as a video."""

import cv2
import pytest

from kinoray.video.files import DecodeError, TimeSpan
from tests.support.media import decode_video, get_frame_indices, make_indexed_frames


@pytest.fixture
def sequence_directory(tmp_path):
    """12 frames with mixed formats and unpadded numbers, and a macOS resource fork."""
    for index, frame in enumerate(make_indexed_frames(12)):
        extension = "JPG" if index % 2 else "png"
        cv2.imwrite(str(tmp_path / f"{index}.{extension}"), frame)
    (tmp_path / "._3.JPG").write_bytes(b"resource fork")
    return tmp_path


def test_images_are_read_in_natural_order(sequence_directory):
    frames, _ = decode_video(sequence_directory)
    assert get_frame_indices(frames) == list(range(12))


def test_corrupt_image_is_named_in_the_error(sequence_directory):
    (sequence_directory / "4.png").write_bytes(b"corrupt")
    with pytest.raises(DecodeError, match=r"4\.png is not a readable image"):
        decode_video(sequence_directory)


def test_fps_is_ignored_with_a_warning(sequence_directory):
    _, metadata = decode_video(sequence_directory, fps=2)
    assert metadata.frame_count == 12
    assert "--fps was not applied" in metadata.warning


def test_time_span_is_rejected(sequence_directory):
    with pytest.raises(DecodeError, match="no timestamps"):
        decode_video(sequence_directory, TimeSpan(0, 1))
