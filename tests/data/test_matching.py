"""The search for matching descriptors, on random vectors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kinoray.data import matching
from kinoray.data.descriptors import VideoDescriptors
from kinoray.data.matching import (
    MAX_FINGERPRINT_DISTANCE,
    find_duplicate_links,
    find_scene_links,
    get_scene_threshold,
    match_fingerprints,
)
from kinoray.video.descriptors import FINGERPRINT_BYTES, MEDIAN_VIEW, SCENE_NORM, SCENE_SHAPE


def create_fingerprints(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, FINGERPRINT_BYTES), dtype=np.uint8)


def flip_bits(fingerprints, bit_count, seed=0):
    is_flipped = np.tile(np.arange(8 * FINGERPRINT_BYTES) < bit_count, (len(fingerprints), 1))
    return fingerprints ^ np.packbits(np.random.default_rng(seed).permuted(is_flipped, axis=1), axis=1)


def create_descriptors(scene_ids, similarity, seed=0):
    """Return descriptors whose medians have about `similarity` where `scene_ids` are equal. Other views are zero."""
    scene_vectors, noise = np.random.default_rng(seed).standard_normal((2, len(scene_ids), SCENE_SHAPE[1]))
    medians = np.sqrt(similarity) * scene_vectors[scene_ids] + np.sqrt(1 - similarity) * noise
    scenes = np.zeros((len(scene_ids), *SCENE_SHAPE), np.int8)
    scenes[:, MEDIAN_VIEW] = np.rint(medians * SCENE_NORM / np.sqrt(SCENE_SHAPE[1]))
    return VideoDescriptors(scenes, create_fingerprints(len(scene_ids)))


def get_components(links, video_count):
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(video_count, video_count))
    return connected_components(graph, directed=False)[1]


@pytest.fixture
def partitioned_search(monkeypatch):
    """Search a few thousand videos in the same way as a large dataset."""
    monkeypatch.setattr(matching, "MAX_EXHAUSTIVE_VIDEO_COUNT", 0)
    monkeypatch.setattr(matching, "MAX_BLOCK_SIDE", 128)
    monkeypatch.setattr(matching, "CELL_SIZE", 32)
    monkeypatch.setattr(matching, "MAX_PENDING_LINKS", 1000)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3), min_size=4, max_size=40), st.integers(0, 1000))
def test_scene_components_equal_those_of_all_similar_pairs(scene_ids, seed):
    threshold = get_scene_threshold(len(scene_ids))
    descriptors = create_descriptors(scene_ids, similarity=threshold - 0.05, seed=seed)
    medians = descriptors.scenes[:, MEDIAN_VIEW].astype(int)
    all_links = np.argwhere(medians @ medians.T > threshold * SCENE_NORM**2)
    components = get_components(find_scene_links(descriptors), len(scene_ids))
    assert np.array_equal(components, get_components(all_links, len(scene_ids)))


def test_weak_similarity_links_only_in_small_dataset():
    small = create_descriptors([0, 0], similarity=1)
    small.scenes[1] = small.scenes[1] * 0.42
    large = create_descriptors(np.arange(5000), similarity=1)
    large.scenes[:2] = small.scenes
    assert find_scene_links(small).tolist() == [[0, 1]]
    assert find_scene_links(large).tolist() == []
    assert find_scene_links(small, get_scene_threshold(5000)).tolist() == []


@pytest.mark.usefixtures("partitioned_search")
class TestPartitionedSearch:
    def test_finds_nearly_all_pairs(self):
        links = find_scene_links(create_descriptors(np.arange(2000) // 2, similarity=0.8))
        assert np.array_equal(links[:, 0] // 2, links[:, 1] // 2)
        assert len(links) >= 980

    def test_result_does_not_depend_on_video_order(self):
        descriptors = create_descriptors(np.arange(1000) // 2, similarity=0.45)  # so low that many pairs are missed
        order = np.random.default_rng(0).permutation(1000)
        shuffled_links = find_scene_links(VideoDescriptors(descriptors.scenes[order], descriptors.fingerprints[order]))
        expected = get_components(find_scene_links(descriptors), 1000)
        assert np.array_equal(get_components(order[shuffled_links], 1000), expected)

    @pytest.mark.parametrize("similarity", [0.8, 1])
    def test_single_scene_is_connected_without_comparing_all_pairs(self, similarity, monkeypatch):
        pair_counts = []
        add_links = matching._Components.add_links

        def count_links(components, first_indices, second_indices):
            pair_counts.append(len(first_indices))
            add_links(components, first_indices, second_indices)

        monkeypatch.setattr(matching._Components, "add_links", count_links)
        assert len(find_scene_links(create_descriptors([0] * 3000, similarity))) == 2999
        assert sum(pair_counts) < 3000**2 / 20


@pytest.mark.parametrize(
    ("bit_count", "expected"), [(0, True), (MAX_FINGERPRINT_DISTANCE, True), (MAX_FINGERPRINT_DISTANCE + 1, False)]
)
def test_fingerprints_match_up_to_maximum_distance(bit_count, expected):
    references = create_fingerprints(100)
    assert set(match_fingerprints(flip_bits(references, bit_count), references)) == {expected}


def test_copies_are_found_among_many_references():
    references = create_fingerprints(50_000)
    queries = np.concatenate([flip_bits(references[:500], 40), create_fingerprints(500, seed=1)])
    assert match_fingerprints(queries, references).tolist() == [True] * 500 + [False] * 500


def test_many_copies_of_one_video_form_one_component():
    original = create_fingerprints(1).repeat(1000, axis=0)
    fingerprints = np.concatenate([create_fingerprints(5, seed=1), original, flip_bits(original, 20)])
    links = find_duplicate_links(VideoDescriptors(np.zeros((len(fingerprints), *SCENE_SHAPE), np.int8), fingerprints))
    assert links.tolist() == [[5, index] for index in range(6, len(fingerprints))]


def test_no_videos_give_no_matches():
    empty = VideoDescriptors.from_videos([])
    assert find_scene_links(empty).shape == find_duplicate_links(empty).shape == (0, 2)
    assert match_fingerprints(empty.fingerprints, create_fingerprints(2)).tolist() == []
    assert match_fingerprints(create_fingerprints(2), empty.fingerprints).tolist() == [False, False]
