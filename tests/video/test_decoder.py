"""Decoding video files: containers, timestamps, time spans and invalid files."""

import socket
import wave

import cv2
import numpy as np
import pytest

from kinoray.storage import StoragePath
from kinoray.video import decoder
from kinoray.video.files import DecodeError, TimeSpan, VideoSource
from kinoray.video.frame_config import FrameConfig
from tests.support.media import decode_video, encode_video, get_frame_indices, make_indexed_frames, make_texture

# File name, codec and pixel format.
CONTAINERS = [
    ("a.avi", "mpeg4", "yuv420p"),
    ("a.avi", "mjpeg", "yuvj422p"),
    ("a.avi", "rawvideo", "bgr24"),
    ("a.flv", "flv", "yuv420p"),
    ("a.gif", "gif", "gray"),
    ("a.h264", "libx264", "yuv420p"),
    ("a.mjpeg", "mjpeg", "yuvj420p"),
    ("a.mov", "png", "rgba"),
    ("a.ts", "libx264", "yuv420p"),
    ("a.webm", "libvpx-vp9", "yuv420p"),
    ("a.wmv", "wmv2", "yuv420p"),
    ("a.y4m", "wrapped_avframe", "yuv420p"),
]
B_FRAME_OPTIONS = {"libx264": {"crf": "5"}, "mpeg4": {"bf": "2", "qmax": "2"}}
HLS_PLAYLIST = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
PLAIN_TEXT = b"This file contains text and no video.\n" * 200


def decode_indices(path, span=None, **options):
    frames, _ = decode_video(path, span, **options)
    return get_frame_indices(frames)


@pytest.fixture(scope="module", params=CONTAINERS, ids="-".join)
def container_video(request, tmp_path_factory):
    """20 frames at 25 fps."""
    name, codec, pixel_format = request.param
    quality_options = {"crf": "2"} if codec.startswith("lib") else {"qmax": "2"}
    path = tmp_path_factory.mktemp("container") / name
    return encode_video(path, make_indexed_frames(20), codec, pixel_format, fps=25, **quality_options)


@pytest.fixture(scope="module", params=B_FRAME_OPTIONS)
def b_frame_avi(request, tmp_path_factory):
    """60 frames at 10 fps, with a keyframe every 12."""
    path = tmp_path_factory.mktemp("b_frames") / "a.avi"
    return encode_video(path, make_indexed_frames(60), request.param, g="12", **B_FRAME_OPTIONS[request.param])


@pytest.fixture(scope="module")
def six_second_video(tmp_path_factory):
    """60 frames at 10 fps, with a keyframe every 12."""
    return encode_video(tmp_path_factory.mktemp("span") / "a.mp4", make_indexed_frames(60), g="12", crf="5")


@pytest.fixture(scope="module", params=[("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")], ids="-".join)
def truncated_video(request, tmp_path_factory):
    """The first 60% of the bytes of a video with 40 frames."""
    name, codec = request.param
    frames = [make_texture(64, 64, seed) for seed in range(40)]
    container_options = {"movflags": "faststart"} if name.endswith(".mp4") else None
    path = encode_video(tmp_path_factory.mktemp("truncated") / name, frames, codec, container_options=container_options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    return path


def test_container_decodes_every_frame_in_order(container_video):
    frames, metadata = decode_video(container_video)
    assert get_frame_indices(frames) == list(range(20))
    assert metadata.warning is None


def test_container_supports_frame_selection(container_video):
    assert decode_indices(container_video, select_frames=lambda frame_count: [0, frame_count - 1]) == [0, 19]


def test_container_supports_time_spans(container_video):
    assert decode_indices(container_video, TimeSpan(0.2, 0.4)) == [5, 6, 7, 8, 9]


def test_resampling_follows_variable_timestamps(tmp_path):
    path = encode_video(tmp_path / "a.mkv", make_indexed_frames(6), "ffv1", timestamps=[0, 0.1, 0.2, 0.9, 1.0, 1.1])
    frames, metadata = decode_video(path, fps=5)
    assert get_frame_indices(frames) == [0, 2, 2, 2, 2, 4]
    assert (metadata.frame_count, metadata.fps) == (6, 5)


def test_raw_stream_is_resampled_from_its_encoded_frame_rate(tmp_path):
    path = encode_video(tmp_path / "a.h264", make_indexed_frames(30), fps=10)
    assert decode_indices(path, fps=2) == [0, 5, 10, 15, 20, 25]


def test_avi_with_b_frames_is_resampled_in_presentation_order(b_frame_avi):
    assert decode_indices(b_frame_avi, fps=2) == list(range(0, 60, 5))


@pytest.mark.parametrize("start_seconds", [1, 4], ids=["without_seeking", "with_seeking"])
def test_avi_with_b_frames_is_trimmed_in_presentation_order(b_frame_avi, start_seconds):
    first_index = 10 * start_seconds
    span = TimeSpan(start_seconds, start_seconds + 0.4)
    assert decode_indices(b_frame_avi, span) == list(range(first_index, first_index + 4))


def test_seeking_in_an_avi_with_b_frames_drops_no_frames(tmp_path):
    path = encode_video(tmp_path / "a.avi", make_indexed_frames(60), "mpeg4", g="12", **B_FRAME_OPTIONS["mpeg4"])
    for start_index in range(30, 48):
        first_index, *_, last_index = decode_indices(path, TimeSpan(start_index / 10, start_index / 10 + 0.7))
        assert abs(first_index - start_index) <= 1  # AVI timestamps are one frame late
        assert last_index - first_index == 6


def test_span_between_keyframes_is_frame_accurate(six_second_video):
    assert decode_indices(six_second_video, TimeSpan(3.1, 3.6)) == [31, 32, 33, 34, 35]


def test_span_without_an_end_runs_to_the_last_frame(six_second_video):
    assert decode_indices(six_second_video, TimeSpan(5.8)) == [58, 59]


def test_optional_span_is_ignored_for_a_trimmed_file(six_second_video):
    assert decode_indices(six_second_video, TimeSpan(100, 106, ignore_if_trimmed=True)) == list(range(60))


def test_optional_span_is_applied_to_a_longer_file(six_second_video):
    assert decode_indices(six_second_video, TimeSpan(1, 3, ignore_if_trimmed=True)) == list(range(10, 30))


def test_span_after_the_last_frame_is_rejected(six_second_video):
    with pytest.raises(DecodeError, match="none between its start and end"):
        decode_video(six_second_video, TimeSpan(100, 106))


def test_truncated_file_gives_its_remaining_frames_and_a_warning(truncated_video):
    frames, metadata = decode_video(truncated_video)
    assert 10 < len(frames) == metadata.frame_count < 35
    assert metadata.warning.startswith("truncated")


def test_selection_in_a_truncated_file_uses_the_decoded_frame_count(truncated_video):
    all_frames, _ = decode_video(truncated_video)
    selected_frames, _ = decode_video(truncated_video, select_frames=lambda frame_count: [frame_count - 1])
    assert np.array_equal(selected_frames, all_frames[-1:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.mp4", b"", "is empty"),
        ("text.mp4", PLAIN_TEXT, "not a video"),
        ("notes.txt", PLAIN_TEXT, "not a video"),
        ("still.mp4", cv2.imencode(".png", make_texture(32, 32))[1].tobytes(), "not a video"),
    ],
    ids=["empty", "text_as_mp4", "text", "png_as_mp4"],
)
def test_non_video_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DecodeError, match=message):
        decode_video(tmp_path / name)


def test_audio_only_file_is_rejected(tmp_path):
    path = tmp_path / "audio.avi"
    with wave.open(str(path), "wb") as audio:
        audio.setparams((1, 2, 8000, 0, "NONE", ""))
        audio.writeframes(bytes(8000))
    with pytest.raises(DecodeError, match="only audio"):
        decode_video(path)


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize("playlist", [HLS_PLAYLIST, "ffconcat version 1.0\nfile target.ts\n"], ids=["hls", "concat"])
def test_playlist_of_local_files_is_rejected(tmp_path, playlist, name):
    target = encode_video(tmp_path / "target.ts", make_indexed_frames(3))
    (tmp_path / name).write_text(playlist.format(target))
    with pytest.raises(DecodeError, match="not a video"):
        decode_video(tmp_path / name)


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
def test_playlist_of_urls_opens_no_connection(tmp_path, name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
        (tmp_path / name).write_text(HLS_PLAYLIST.format(f"http://127.0.0.1:{port}/a.ts"))
        with pytest.raises(DecodeError, match="not a video"):
            decode_video(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_excessive_duration_is_rejected(tmp_path):
    path = encode_video(tmp_path / "a.mkv", make_indexed_frames(2), "ffv1", timestamps=[0, 50 * 3600])
    with pytest.raises(DecodeError, match="50 hours exceeds the limit of 48 hours"):
        decode_video(path)


def test_unrequired_non_reference_frames_are_not_decoded(tmp_path):
    frames = [np.roll(make_texture(64, 96), offset, 1) for offset in range(50)]
    path = encode_video(tmp_path / "a.mp4", frames, bf="3", b_strategy="0")
    file_decoder = decoder.VideoFileDecoder(VideoSource(StoragePath.parse(path)), FrameConfig())
    assert file_decoder.count_frames() == 50
    decoded_timestamps = {timed_frame.frame.pts for timed_frame in file_decoder.iter_frames(required_indices={0})}
    assert len(decoded_timestamps) < 40


def test_skipping_deblocking_changes_a_downscaled_frame_less_than_jpeg_compression(tmp_path, monkeypatch):
    texture = cv2.resize(make_texture(48, 64), (640, 480))
    path = encode_video(tmp_path / "a.mp4", [np.roll(texture, 3 * index, 1) for index in range(12)], crf="35")
    without_deblocking, _ = decode_video(path, short_side=192, jpeg_quality=100)
    monkeypatch.setattr(decoder, "SKIP_DEBLOCKING_MIN_DOWNSCALE", 100)
    reference, _ = decode_video(path, short_side=192, jpeg_quality=100)
    compressed, _ = decode_video(path, short_side=192, jpeg_quality=85)

    assert not np.array_equal(without_deblocking, reference)
    worst_deblocking_psnr = min(map(cv2.PSNR, without_deblocking, reference, strict=True))
    best_compression_psnr = max(map(cv2.PSNR, compressed, reference, strict=True))
    assert worst_deblocking_psnr > best_compression_psnr + 3
