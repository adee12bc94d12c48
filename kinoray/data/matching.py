"""Finds the videos that show the same scene, and those that are copies of each other.

Time and memory stay nearly linear in the number of videos, even if all of them match. The descriptors are sorted
before they are searched, so no result depends on the order of the videos.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from kinoray.data.descriptors import VideoDescriptors
from kinoray.data.sampling import Indices
from kinoray.video.descriptors import FINGERPRINT_BYTES, FIRST_VIEW, LAST_VIEW, MEDIAN_VIEW, SCENE_NORM

# The similarity that links two scenes. It rises with the number of videos, so that the expected number of false
# links per video stays small, and they do not chain unrelated scenes into one group.
BASE_SCENE_THRESHOLD = 0.35
BASE_VIDEO_COUNT = 100
THRESHOLD_INCREASE_PER_DECADE = 0.06

MAX_FINGERPRINT_DISTANCE = 64  # differing bits, of 512

MAX_EXHAUSTIVE_VIDEO_COUNT = 25_000  # for more videos, only those in the same cell of a partition are compared
MEDIAN_PARTITION_COUNT = 8
CONTINUATION_PARTITION_COUNT = 4  # consecutive frames are more similar than medians, and so easier to find
CELL_SIZE = 512  # on average
MAX_BLOCK_SIDE = 2048  # of a similarity matrix
MAX_PENDING_LINKS = 2_000_000
FINGERPRINT_WINDOW = 4  # neighbors on each side, in each sort order

_Views = NDArray[np.int8]  # one row of `VideoDescriptor.scene` per video
_IndexPair = tuple[Indices, Indices]  # into the queries and into the references


def find_scene_links(descriptors: VideoDescriptors, threshold: float | None = None) -> NDArray[np.int64]:
    """Return pairs of video indices, of shape (links, 2), whose connected components are the scenes.

    Two videos are connected if their temporal medians are similar, or if one starts with the frame that the other
    ends with, as do consecutive clips from a moving camera. Each link joins a video to the first of its component.

    Args:
        descriptors: The videos.
        threshold: The similarity that links two videos. The default is `get_scene_threshold` for their number.
    """
    scenes = descriptors.scenes
    order = _argsort_rows(scenes)
    threshold = threshold or get_scene_threshold(len(scenes))
    components = _Components(len(scenes))
    medians, firsts, lasts = scenes[:, MEDIAN_VIEW], scenes[:, FIRST_VIEW], scenes[:, LAST_VIEW]
    blocks = _iterate_candidate_blocks(medians, medians, order, MEDIAN_PARTITION_COUNT)
    _link_similar_views(components, medians, medians, blocks, threshold)
    blocks = _iterate_candidate_blocks(lasts, firsts, order, CONTINUATION_PARTITION_COUNT)
    _link_similar_views(components, lasts, firsts, blocks, threshold)
    return components.get_links()


def get_scene_threshold(video_count: int) -> float:
    """Return the similarity above which two of `video_count` videos show the same scene."""
    return BASE_SCENE_THRESHOLD + THRESHOLD_INCREASE_PER_DECADE * math.log10(max(1, video_count / BASE_VIDEO_COUNT))


def find_duplicate_links(descriptors: VideoDescriptors) -> NDArray[np.int64]:
    """Return pairs of video indices, of shape (links, 2), whose connected components are the copies of one video."""
    components = _Components(len(descriptors.fingerprints))
    for queries, references in _iterate_fingerprint_matches(descriptors.fingerprints, descriptors.fingerprints):
        components.add_links(queries, references)
    return components.get_links()


def match_fingerprints(queries: NDArray[np.uint8], references: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return whether each of the fingerprints `queries` is that of the same video as any of `references`."""
    is_matched = np.zeros(len(queries), bool)
    for query_indices, _ in _iterate_fingerprint_matches(queries, references):
        is_matched[query_indices] = True
    return is_matched


def find_components(video_count: int, *link_arrays: NDArray[np.int64]) -> Indices:
    """Return the connected component of each of `video_count` videos under `link_arrays`, each (links, 2)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = np.concatenate(link_arrays)
    adjacency = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(video_count, video_count))
    return np.asarray(connected_components(adjacency, directed=False)[1], np.int64)


class _Components:
    """The connected components of `video_count` videos, in memory that does not grow with the number of links.

    Attributes:
        labels: The component of each video. It may not reflect the latest links yet.
    """

    def __init__(self, video_count: int) -> None:
        self.labels = np.arange(video_count)
        self._pending_links: list[NDArray] = []  # between labels
        self._pending_count = 0

    def add_links(self, first_indices: Indices, second_indices: Indices) -> None:
        """Link each video of `first_indices` to the corresponding video of `second_indices`."""
        first_labels = self.labels[first_indices]
        second_labels = self.labels[second_indices]
        is_new = first_labels != second_labels
        self._pending_links.append(np.column_stack([first_labels[is_new], second_labels[is_new]]))
        self._pending_count += int(is_new.sum())
        if self._pending_count > MAX_PENDING_LINKS:
            self._merge_pending_links()

    def get_links(self) -> NDArray[np.int64]:
        """Return a link from the first video of each component to each of its other videos."""
        self._merge_pending_links()
        _, first_indices, inverse = np.unique(self.labels, return_index=True, return_inverse=True)
        links = np.column_stack([first_indices[inverse], np.arange(len(self.labels))])
        return links[links[:, 0] != links[:, 1]]

    def _merge_pending_links(self) -> None:
        if not self._pending_count:
            return
        self.labels = find_components(len(self.labels), *self._pending_links)[self.labels]
        self._pending_links = []
        self._pending_count = 0


def _argsort_rows(array: NDArray) -> Indices:
    """Return the indices that sort the rows of `array` by their bytes."""
    row_type = np.dtype((np.void, math.prod(array.shape[1:]) * array.itemsize))
    return np.argsort(np.frombuffer(np.ascontiguousarray(array), row_type), kind="stable")


def _link_similar_views(
    components: _Components, queries: _Views, references: _Views, blocks: Iterator[_IndexPair], threshold: float
) -> None:
    """Link videos i and j in `components` if the similarity of `queries[i]` and `references[j]` exceeds `threshold`.

    Only the pairs within `blocks` are compared, and a block that is already connected is skipped.
    """
    for query_indices, reference_indices in blocks:
        if np.ptp(components.labels[np.concatenate([query_indices, reference_indices])]) == 0:
            continue
        # These sums of integers are exact in float32, so the result is the same with every BLAS.
        products = queries[query_indices].astype(np.float32) @ references[reference_indices].astype(np.float32).T
        rows, columns = np.divmod(np.flatnonzero(products > threshold * SCENE_NORM**2), len(reference_indices))
        components.add_links(query_indices[rows], reference_indices[columns])


def _iterate_candidate_blocks(
    queries: _Views, references: _Views, order: Indices, partition_count: int
) -> Iterator[_IndexPair]:
    """Yield blocks of (query indices, reference indices) that together contain most similar pairs.

    Args:
        queries: One view of each video.
        references: The view to compare it with, which may be the same array.
        order: The indices of all videos, sorted by content.
        partition_count: The number of random partitions, if there are too many videos to compare all pairs.
    """
    query_indices = order[queries.any(axis=1)[order]]
    reference_indices = query_indices if references is queries else order[references.any(axis=1)[order]]
    if len(order) <= MAX_EXHAUSTIVE_VIDEO_COUNT:
        yield from product(_split_into_chunks(query_indices), _split_into_chunks(reference_indices))
        return
    rng = np.random.default_rng(0)
    for _ in range(partition_count):
        yield from _partition_views(queries, references, query_indices, reference_indices, rng)


def _split_into_chunks(indices: Indices) -> list[Indices]:
    return [indices[start : start + MAX_BLOCK_SIDE] for start in range(0, len(indices), MAX_BLOCK_SIDE)]


def _partition_views(
    queries: _Views, references: _Views, query_indices: Indices, reference_indices: Indices, rng: np.random.Generator
) -> Iterator[_IndexPair]:
    """Divide the indices into cells, by the most similar of some random references, until every cell is small."""
    if len(query_indices) * len(reference_indices) <= MAX_BLOCK_SIDE**2 // 2:
        yield from product(_split_into_chunks(query_indices), _split_into_chunks(reference_indices))
        return
    cell_count = max(2, math.isqrt(len(query_indices) * len(reference_indices)) // CELL_SIZE)
    pivots = references[rng.choice(reference_indices, cell_count)].astype(np.float32)
    is_symmetric = query_indices is reference_indices
    reference_cells = _assign_cells(references, reference_indices, pivots)
    query_cells = reference_cells if is_symmetric else _assign_cells(queries, query_indices, pivots)
    if np.ptp(reference_cells) == 0:  # The references are nearly all equal, so any division will do.
        reference_cells = rng.integers(cell_count, size=len(reference_indices))
        query_cells = reference_cells if is_symmetric else rng.integers(cell_count, size=len(query_indices))

    reference_groups = _group_by_cell(reference_indices, reference_cells, cell_count)
    query_groups = reference_groups if is_symmetric else _group_by_cell(query_indices, query_cells, cell_count)
    for query_group, reference_group in zip(query_groups, reference_groups, strict=True):
        yield from _partition_views(queries, references, query_group, reference_group, rng)


def _assign_cells(views: _Views, indices: Indices, pivots: NDArray[np.float32]) -> Indices:
    """Return the most similar of `pivots` for each of `views[indices]`, as seen from the pivots' mean."""
    center = pivots.mean(axis=0)
    directions = pivots - center
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-6
    chunks = _split_into_chunks(indices)
    return np.concatenate([((views[chunk] - center) @ directions.T).argmax(axis=1) for chunk in chunks])


def _group_by_cell(indices: Indices, cells: Indices, cell_count: int) -> list[Indices]:
    boundaries = np.bincount(cells, minlength=cell_count).cumsum()[:-1]
    return np.split(indices[np.argsort(cells, kind="stable")], boundaries)


def _iterate_fingerprint_matches(queries: NDArray[np.uint8], references: NDArray[np.uint8]) -> Iterator[_IndexPair]:
    """Yield batches of (query indices, reference indices) whose fingerprints are within the maximum distance.

    The references are sorted once per byte offset, by the bits from that offset on, and each query is compared with
    its neighbors in each order. Copies have long runs of equal bits, so they are neighbors in some of the orders.
    Of several equal references, only one is reported. Blank videos match nothing.
    """
    query_indices = np.flatnonzero(queries.any(axis=1))
    reference_indices = _argsort_rows(references)
    sorted_references = references[reference_indices]
    is_distinct = np.diff(sorted_references, axis=0, prepend=np.uint8(0)).any(axis=1)  # blank ones sort first
    reference_indices = reference_indices[is_distinct]
    if not len(query_indices) or not len(reference_indices):
        return
    queries = queries[query_indices]
    references = references[reference_indices]

    for offset in range(0, FINGERPRINT_BYTES, 2):
        reference_keys = _get_sort_keys(references, offset)
        order = np.argsort(reference_keys, kind="stable")
        positions = np.searchsorted(reference_keys[order], _get_sort_keys(queries, offset))
        for step in range(-FINGERPRINT_WINDOW, FINGERPRINT_WINDOW + 1):
            neighbors = order.take(positions + step, mode="clip")
            differences = queries.view(np.uint64) ^ references.view(np.uint64).take(neighbors, axis=0)
            is_match = np.bitwise_count(differences).sum(axis=1) <= MAX_FINGERPRINT_DISTANCE
            yield query_indices[is_match], reference_indices[neighbors[is_match]]


def _get_sort_keys(fingerprints: NDArray[np.uint8], offset: int) -> NDArray[np.uint64]:
    """Return the 8 bytes at `offset` in each of `fingerprints`, wrapping around, as a big-endian integer."""
    key_bytes = fingerprints.take(range(offset, offset + 8), axis=1, mode="wrap")
    return key_bytes.view(">u8").ravel().astype(np.uint64)
