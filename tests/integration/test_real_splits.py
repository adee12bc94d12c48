"""The automatic split of real videos that were cut into pieces, whose names say nothing about their recording."""

import random
from itertools import batched, islice

import av
import pytest

from tests.support.datasets import get_splits, preprocess
from tests.support.media import encode_video

CLASS_COUNT = 2
PIECES_PER_VIDEO = 3
MAX_FRAME_COUNT = 150


def cut_videos(paths, directory):
    """Write the pieces of `paths` to class directories under `directory`, and return each piece's source by id."""
    rng = random.Random(0)
    sources = {}
    for index, path in enumerate(paths):
        with av.open(path) as container:
            frames = islice(container.decode(video=0), MAX_FRAME_COUNT)
            images = [frame.to_ndarray(width=160, height=120, format="rgb24") for frame in frames]
        for piece in islice(batched(images, len(images) // PIECES_PER_VIDEO, strict=False), PIECES_PER_VIDEO):
            video_id = f"class{index % CLASS_COUNT}/{rng.getrandbits(64):x}.mp4"
            encode_video(directory / video_id, piece, crf="23", preset="ultrafast")
            sources[video_id] = path
    return sources


@pytest.fixture(scope="module")
def sources_by_split(real_data_directory, tmp_path_factory):
    """The source video of each piece in train and in val."""
    directory = tmp_path_factory.mktemp("pieces")
    patterns = ["ucf101/videos/*/*.avi", "gaze/train/*.mp4", "kinetics/*.mp4"]
    paths = [path for pattern in patterns for path in sorted(real_data_directory.glob(pattern))]
    sources = cut_videos(paths, directory / "videos")
    splits = get_splits(preprocess(directory / "videos", directory / "out"))
    return {split: [sources[key] for key in splits if splits[key] == split] for split in ("train", "val")}


def test_val_pieces_have_no_sibling_in_training(sources_by_split):
    is_unseen = [source not in sources_by_split["train"] for source in sources_by_split["val"]]
    assert sum(is_unseen) >= 0.9 * len(is_unseen)


def test_val_has_about_one_fifth_of_the_pieces(sources_by_split):
    val_count = len(sources_by_split["val"])
    assert 0.15 <= val_count / (val_count + len(sources_by_split["train"])) <= 0.25
