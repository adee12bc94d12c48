"""Predicts a saliency map for every frame of a video, and writes the maps as PNG files and as an overlay video."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from kinoray.device import WorkerContext
from kinoray.inference.prediction.inputs import InputVideo
from kinoray.inference.prediction.output_directory import OutputPaths
from kinoray.inference.prediction.results import SaliencyOutput
from kinoray.inference.prediction.video_io import AnnotatedVideoWriter, FrameStream, open_annotated_video
from kinoray.models.base import SaliencyModel
from kinoray.tasks.saliency import RawMap, interpolate_maps, postprocess_map, predict_raw_maps
from kinoray.video.files import get_image_kind
from kinoray.video.jpeg import encode_png
from kinoray.visualization.overlay import overlay_heatmap


def predict_saliency_maps(
    model: SaliencyModel, frame_stream: FrameStream, worker: WorkerContext, stride: int = 1
) -> Iterator[NDArray[np.uint8]]:
    """Yield a map for every frame of the source video, at its display size.

    The model runs on every `stride`-th frame of `frame_stream`, which may be resampled to another frame rate. The
    maps of all other source frames are interpolated.
    """
    source_indices: deque[int] = deque()  # of the frames that have been read, but whose maps are still pending

    def read_jpegs() -> Iterator[bytes]:
        for timed_frame in frame_stream:
            source_indices.append(timed_frame.index)
            yield timed_frame.frame

    def predict_indexed_maps() -> Iterator[tuple[int, RawMap]]:
        raw_maps = predict_raw_maps(
            predictor=model.create_window_predictor(),
            spec=model.get_input_spec(),
            jpegs=read_jpegs(),
            stored_size=frame_stream.info.size,
            video_id=frame_stream.video_id,
            worker=worker,
            stride=stride,
        )
        for raw_map in raw_maps:
            yield source_indices.popleft(), raw_map
        # Resampling may drop the last source frames, which then repeat the last map.
        yield frame_stream.info.source_frame_count - 1, raw_map

    for raw_map in interpolate_maps(predict_indexed_maps()):
        yield postprocess_map(raw_map, frame_stream.info.display_size)


def write_saliency_maps(
    saliency_maps: Iterable[NDArray[np.uint8]], video: InputVideo, paths: OutputPaths, *, write_overlay: bool
) -> SaliencyOutput:
    """Write `saliency_maps` as 0001.png, 0002.png and so on, replacing any earlier maps and overlay at `paths`.

    With `write_overlay`, also write a copy of `video` with the maps drawn over its frames.
    """
    _delete_previous_files(paths)
    frame_count = 0
    with ExitStack() as stack:
        overlay_writer = stack.enter_context(open_annotated_video(video, paths.overlay)) if write_overlay else None
        for saliency_map in saliency_maps:
            frame_count += 1
            (paths.map_directory / f"{frame_count:04}.png").write_bytes(encode_png(saliency_map))
            if overlay_writer:
                _write_overlay_frame(overlay_writer, saliency_map)
    return SaliencyOutput(frame_count, paths.map_directory, paths.overlay if write_overlay else None)


def _write_overlay_frame(writer: AnnotatedVideoWriter, saliency_map: NDArray[np.uint8]) -> None:
    source_frame = next(writer.source_frames, None)
    if source_frame is not None:
        image, seconds = source_frame
        writer.write_frame(overlay_heatmap(image, saliency_map), seconds)


def _delete_previous_files(paths: OutputPaths) -> None:
    for name in paths.map_directory.list_names():
        if get_image_kind(name):
            (paths.map_directory / name).delete()
    if paths.overlay.is_file():
        paths.overlay.delete()
