"""Creates and reads the small videos and images that tests use."""

from pathlib import Path

import av
import cv2
import numpy as np

from kinoray.annotations.gaze import render_saliency_map
from kinoray.storage import StoragePath
from kinoray.video.files import VideoSource
from kinoray.video.frame_config import FrameConfig
from kinoray.video.frames import decode_frames

FIXATION_TABLE_HEADER = "video,viewer,start_s,duration_s,x,y"

_FIRST_GRAY_LEVEL = 8
_GRAY_LEVELS_PER_FRAME = 4


def encode_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    fps=10,
    timestamps=None,
    configure_stream=None,
    container_options=None,
    **codec_options,
):
    """Write a video and return `path`, whose extension selects the container.

    Args:
        frames: RGB arrays or PyAV frames.
        timestamps: The presentation time of each frame in seconds, for a variable frame rate.
        configure_stream: Called with the PyAV stream before the first frame is encoded.
        codec_options: FFmpeg encoder options, as strings. Without any, H.264 is nearly lossless.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [
        av.VideoFrame.from_ndarray(frame, "rgb24") if isinstance(frame, np.ndarray) else frame for frame in frames
    ]
    if codec == "libx264" and not codec_options:
        codec_options = {"crf": "5"}
    milliseconds = av.AVRational(1, 1000)
    with av.open(path, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, fps, codec_options)
        stream.cctx.width = frames[0].width
        stream.cctx.height = frames[0].height
        stream.cctx.pix_fmt = pixel_format
        if timestamps:
            stream.cctx.time_base = milliseconds
        if configure_stream:
            configure_stream(stream)
        for index, frame in enumerate(frames):
            if timestamps:
                frame.pts = round(timestamps[index] * 1000)
                frame.time_base = milliseconds
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_video(path, span=None, select_frames=None, **frame_config):
    """Return the RGB frames that a dataset would store for `path`, and the `VideoMetadata`."""
    source = VideoSource(StoragePath.parse(path), Path(path).is_dir(), span)
    *images, metadata = filter(None, decode_frames(source, FrameConfig(**frame_config), select_frames))
    return [decode_rgb(image.data) for image in images], metadata


def decode_rgb(jpeg):
    """Return `jpeg` as an RGB array."""
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)


def make_indexed_frames(count, height=32, width=48):
    """Return `count` uniform frames whose gray level encodes their index, for `get_frame_indices`."""
    gray_levels = (_FIRST_GRAY_LEVEL + _GRAY_LEVELS_PER_FRAME * index for index in range(count))
    return [np.full((height, width, 3), gray_level, np.uint8) for gray_level in gray_levels]


def get_frame_indices(frames):
    """Return the indices encoded in `frames`, which originate from `make_indexed_frames`."""
    return [round((frame.mean() - _FIRST_GRAY_LEVEL) / _GRAY_LEVELS_PER_FRAME) for frame in frames]


def make_texture(height, width, seed=0):
    """Return an RGB image of smooth noise."""
    noise = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)


def render_moving_spot(count, seed=0, height=48, width=80):
    """Return `count` dark frames with one moving white spot, and the spot's [x, y] in each."""
    phase, speed = np.random.default_rng(seed).uniform(0, 6, (2, 2))
    angles = phase + np.arange(count)[:, None] * (0.1 + speed / 20)
    positions = ((0.5 + 0.35 * np.sin(angles)) * (width, height)).astype(int).tolist()
    background = make_texture(height, width, seed) // 4
    frames = [cv2.circle(background.copy(), position, 4, (255, 255, 255), -1) for position in positions]
    return frames, positions


def render_scene(scene, take=0, count=20, height=72, width=96):
    """Return `count` frames in which a spot crosses the background of `scene`, on another path for each `take`."""
    _, positions = render_moving_spot(count, 1000 * scene + take, height, width)
    background = make_texture(height, width, scene)
    return [cv2.circle(background.copy(), position, 8, (255, 255, 255), -1) for position in positions]


def render_gaze_videos(directory, lengths):
    """Write 10 fps videos of a moving spot and the fixation table of one viewer who follows it.

    `lengths` maps each video's relative path to its frame count. Return `directory`.
    """
    lines = [FIXATION_TABLE_HEADER]
    for seed, (name, frame_count) in enumerate(lengths.items()):
        frames, positions = render_moving_spot(frame_count, seed)
        encode_video(directory / name, frames)
        lines += [f"{name},1,{index / 10},0.1,{x},{y}" for index, (x, y) in enumerate(positions)]
    (directory / "fixations.csv").write_text("\n".join(lines))
    return directory


def read_image_file(path):
    """Return the image at `path` with its channels unchanged, so a grayscale file gives a 2-D array."""
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def write_images(directory, images, first_index=1):
    """Write `images` to `directory` as 0001.png, 0002.png and so on, counting from `first_index`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images, first_index):
        cv2.imwrite(str(directory / f"{index:04}.png"), image)


def write_gaze_images(directory, positions, height=48, width=80):
    """Write `fixation/` and `maps/` in `directory` for one (x, y) per frame. None is a frame without a fixation."""
    fixation_images = []
    saliency_maps = []
    for position in positions:
        fixation_image = np.zeros((height, width), np.uint8)
        saliency_map = np.zeros((height, width), np.uint8)
        if position is not None:
            x, y = position
            fixation_image[y, x] = 255
            saliency_map = render_saliency_map(np.array([position]), (width, height), 3)
        fixation_images.append(fixation_image)
        saliency_maps.append(saliency_map)
    write_images(directory / "fixation", fixation_images)
    write_images(directory / "maps", saliency_maps)
