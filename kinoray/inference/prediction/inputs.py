"""Expands the input arguments of `kinoray predict` to a list of videos."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kinoray.annotations.discovery import discover_videos
from kinoray.console import print_info
from kinoray.data.dataset import Dataset, StoredVideo
from kinoray.locking import OutputKind, is_output_directory
from kinoray.storage import StoragePath
from kinoray.video.files import VideoSource

type InputVideo = VideoSource | StoredVideo  # a video to decode, or one whose frames a dataset stores


@dataclass(frozen=True)
class PredictionInput:
    """A picklable reference to one input video.

    Attributes:
        name: The name of the video in results and messages.
        uri: The location of the original video, even if its frames are read from a dataset.
        origin: The file or image sequence, or the dataset that contains the video.
        video_index: The index of the video in that dataset.
    """

    name: str
    uri: str
    origin: VideoSource | Dataset
    video_index: int = 0

    def get_video(self) -> InputVideo:
        """Return the source to decode, or the video in its dataset."""
        return self.origin[self.video_index] if isinstance(self.origin, Dataset) else self.origin


def list_inputs(paths: Sequence[str], output_directory: StoragePath | None = None) -> list[PredictionInput]:
    """Return the videos at `paths`, each once and under a unique name.

    Args:
        paths: Video files, image sequences, directories that contain either, or datasets.
        output_directory: Not searched if it holds earlier predictions, whose maps and videos are not inputs.

    Raises:
        UserError: If a path does not exist or contains no video.
    """
    has_predictions = output_directory and is_output_directory(output_directory, OutputKind.PREDICTIONS)
    excluded_directory = output_directory if has_predictions else None
    inputs_by_name: dict[str, PredictionInput] = {}
    for path in dict.fromkeys(paths):
        for item in _expand_path(path, excluded_directory):
            namesake = inputs_by_name.get(item.name)
            if namesake and namesake.uri != item.uri:  # two datasets use the same video id
                item = replace(item, name=f"{path}/{item.name}")
            inputs_by_name[item.name] = item
    return list(inputs_by_name.values())


def list_datasets(inputs: Sequence[PredictionInput]) -> list[Dataset]:
    """Return the distinct datasets that `inputs` are read from."""
    return list(dict.fromkeys(item.origin for item in inputs if isinstance(item.origin, Dataset)))


def _expand_path(argument: str, excluded_directory: StoragePath | None) -> Iterator[PredictionInput]:
    path = StoragePath.parse(argument)
    if not path.is_file() and is_output_directory(path, OutputKind.DATASET):
        dataset = Dataset(path)
        for video_index, video_id in enumerate(dataset.index["id"].to_pylist()):
            yield PredictionInput(video_id, f"{dataset.manifest.source}/{video_id}", dataset, video_index)
        return

    discovered = discover_videos(path, excluded_directory)
    for note in discovered.notes:
        print_info(note)
    for relative_path, source in discovered.sources.items():
        name = f"{argument.rstrip('/')}/{relative_path}" if relative_path else argument
        yield PredictionInput(name, source.path.uri, source)
