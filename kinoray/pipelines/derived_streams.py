"""Generators for the streams that must line up with a video's stored frames. They run in a decoder process."""

from collections.abc import Iterator

from kinoray.annotations.gaze import GazeAnnotation
from kinoray.data.dataset import iterate_images
from kinoray.data.gaze import encode_gaze
from kinoray.data.schema import GazeMetadata, ShardLocation
from kinoray.storage import StoragePath
from kinoray.video.files import DecodeError, VideoSource, list_images
from kinoray.video.flow import compute_flow_images
from kinoray.video.frame_config import EncodedImage, FrameConfig
from kinoray.video.frame_encoder import get_display_size
from kinoray.video.frames import open_decoder


def compute_flow_from_shard(
    shards_directory: StoragePath, rgb_location: ShardLocation, frame_config: FrameConfig
) -> Iterator[EncodedImage]:
    """Yield the optical flow, by the method of `frame_config`, between the frames stored at `rgb_location`."""
    return compute_flow_images(iterate_images(shards_directory, rgb_location), frame_config)


def align_gaze(
    source: VideoSource, annotation: GazeAnnotation, frame_config: FrameConfig
) -> Iterator[EncodedImage | GazeMetadata | None]:
    """Yield the gaze rows of each stored frame, from the `annotation` of the source frame that it shows.

    It decodes `source` again with the same `frame_config`, so `--fps` selects the same frames. The last item is the
    metadata, and None items are heartbeats.

    Raises:
        DecodeError: If `annotation` does not match the video, or no frame has a fixation.
    """
    decoder = open_decoder(source, frame_config)
    fixation_runs: list[int] = []
    had_fixations = False
    frame_count = 0
    for timed_frame in decoder.iter_frames():
        if timed_frame is None:
            yield None
            continue
        if frame_count == 0:
            display_size = get_display_size(decoder.load_frame(timed_frame.frame), decoder.pixel_aspect_ratio)
            read_gaze = annotation.create_reader(display_size)
            start_seconds = timed_frame.seconds or 0
        seconds = None if timed_frame.seconds is None else timed_frame.seconds - start_seconds
        fixations, saliency_map = read_gaze(timed_frame.index, seconds)
        yield from encode_gaze(frame_count, fixations, saliency_map)
        has_fixations = saliency_map is not None
        if has_fixations != had_fixations:
            fixation_runs.append(frame_count)
        had_fixations = has_fixations
        frame_count += 1
    if had_fixations:
        fixation_runs.append(frame_count)

    source_frames: list[str] | int = decoder.source_frame_count
    if source.is_image_sequence:
        source_frames = [path.name for path in list_images(source.path)]
    warning = annotation.check_alignment(source_frames, display_size, decoder.source_duration_seconds)
    if not fixation_runs:
        raise DecodeError("none of its frames has a fixation")
    yield GazeMetadata(fixation_runs, warning)
