"""Names each video's files in the output directory, so that no video overwrites the files of another."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kinoray.errors import format_truncated_list, require
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.storage import StoragePath
from kinoray.video.files import strip_video_extension

SOURCES_FILENAME = ".sources.json"  # maps each output name to the URI of its video


@dataclass(frozen=True)
class OutputPaths:
    """The paths of the files that can be written for one video. They all start with `prefix`."""

    prefix: str

    @property
    def map_directory(self) -> StoragePath:
        """The directory of saliency maps."""
        return StoragePath(self.prefix)

    @property
    def overlay(self) -> StoragePath:
        """The video with its saliency maps overlaid."""
        return StoragePath(f"{self.prefix}-overlay.mp4")

    @property
    def explanation(self) -> StoragePath:
        """The Grad-CAM image."""
        return StoragePath(f"{self.prefix}-explain.png")

    @property
    def timeline_plot(self) -> StoragePath:
        """The plot of the timeline."""
        return StoragePath(f"{self.prefix}-timeline.png")

    @property
    def captions(self) -> StoragePath:
        """The video with its timeline as captions."""
        return StoragePath(f"{self.prefix}-captions.mp4")

    def has_files(self) -> bool:
        """Return whether any file has been written to these paths."""
        files = (self.overlay, self.explanation, self.timeline_plot, self.captions)
        return bool(self.map_directory.list_names()) or any(path.is_file() for path in files)


@contextmanager
def open_output_directory(
    directory: StoragePath, video_uris: Sequence[str], *, has_per_video_files: bool
) -> Iterator[list[OutputPaths]]:
    """Lock `directory`, and reserve a name in it for each of `video_uris`.

    Yields:
        The paths for each video, or an empty list unless `has_per_video_files` is set.

    Raises:
        UserError: If `directory` contains an input, cannot be locked, or has another video's files under a name.
    """
    contained_uris = [uri for uri in video_uris if directory.contains(uri)]
    require(
        not contained_uris,
        f"--out {directory} contains the input {format_truncated_list(contained_uris)}. "
        "Set --out to a separate directory.",
    )
    uris_by_name: dict[str, str] = {}
    if has_per_video_files:
        uris_by_name = dict(zip(get_output_names(video_uris), video_uris, strict=True))
    paths_by_name = {name: OutputPaths((directory / name).uri) for name in uris_by_name}

    with lock_output_directory(directory, OutputKind.PREDICTIONS):
        sources_path = directory / SOURCES_FILENAME
        previous_uris = sources_path.read_json() if sources_path.is_file() else {}
        for name, uri in uris_by_name.items():
            previous_uri = previous_uris.get(name, uri)
            require(
                previous_uri == uri or not paths_by_name[name].has_files(),
                f"{directory / name} contains the predictions for {previous_uri}. "
                "Delete them, or set --out to a different directory.",
            )
        sources_path.write_json(previous_uris | uris_by_name)
        yield list(paths_by_name.values())


def get_output_names(video_uris: Sequence[str]) -> list[str]:
    """Return a name for each of `video_uris` that is unique even on a case-insensitive file system.

    The name is the video's stem. Where stems collide, it includes as many parent directories as necessary, or else
    the extension.
    """
    candidate_lists = [_list_candidate_names(uri) for uri in video_uris]
    video_counts: Counter[str] = Counter()
    for candidates in candidate_lists:
        video_counts.update({name.casefold() for name in candidates})

    names = []
    colliding_uris = []
    for uri, candidates in zip(video_uris, candidate_lists, strict=True):
        unique_names = [name for name in candidates if video_counts[name.casefold()] == 1]
        if unique_names:
            names.append(unique_names[0])
        else:
            colliding_uris.append(uri)
    require(
        not colliding_uris,
        f"These videos would have the same output files: {format_truncated_list(colliding_uris)}. "
        "Predict each with a different --out.",
    )
    return names


def _list_candidate_names(uri: str) -> list[str]:
    """Return the suffixes of the path in order of preference: short before long, and first without the extension."""
    parts = [part for part in uri.split("/") if part]
    if len(parts) > 1 and parts[-1].lower() == "images":  # saliency benchmarks store frames in <clip>/images
        parts.pop()
    stem_parts = [*parts[:-1], strip_video_extension(parts[-1])]
    depths = range(1, len(parts) + 1)
    return ["/".join(variant[-depth:]) for variant in (stem_parts, parts) for depth in depths]
