"""The metrics of the DHF1K benchmark, for one predicted saliency map and the gaze of one frame.

Where the benchmark breaks ties with noise or averages over random samples, these functions return the expected value.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from kinoray.data.gaze import Fixations

METRIC_NAMES = ("nss", "cc", "sim", "auc_judd", "auc_shuffled", "kld")
EPSILON = 2.2e-16
CENTER_PRIOR_SIGMA = 0.25  # as a fraction of each side

Points = NDArray[np.int32]  # (points, 2): x and y


class SaliencyMap:
    """A saliency map with the statistics that the metrics need, each computed once.

    `image` has the shape (height, width). If `size` (width, height) is given, the image is resized to it.
    """

    def __init__(self, image: NDArray, size: tuple[int, int] | None = None) -> None:
        if size and size != image.shape[::-1]:  # Pillow's bicubic filter matches MATLAB's; OpenCV's is sharper.
            resized = PIL.Image.fromarray(image.astype(np.float32)).resize(size, PIL.Image.Resampling.BICUBIC)
            image = np.maximum(np.asarray(resized), 0)
        self.image = image
        self.values = image.astype(np.float32, copy=False)
        self.minimum = float(image.min())
        self.maximum = float(image.max())
        mean, std = cv2.meanStdDev(image)
        self.mean = mean.item()
        self.std = std.item()

    @property
    def has_contrast(self) -> bool:
        """False for a constant map, on which most metrics are undefined."""
        return self.maximum > self.minimum

    @cached_property
    def centered(self) -> NDArray[np.float32]:
        """The values minus their mean."""
        return self.values - np.float32(self.mean)

    @cached_property
    def distribution(self) -> NDArray[np.float32]:
        """The values after min-max normalization, scaled to a sum of 1."""
        return (self.values - np.float32(self.minimum)) / np.float32((self.mean - self.minimum) * self.values.size)

    def get_values_at(self, points: Points) -> NDArray[np.float32]:
        """Return the value of the map at each (x, y) in `points`."""
        return self.values[points[:, 1], points[:, 0]]

    def count_pixels(self, thresholds: NDArray[np.float32]) -> tuple[NDArray, NDArray]:
        """Return, for each of `thresholds`, the number of pixels above it and the number equal to it."""
        levels, cumulative_counts = self._sorted_levels
        below_counts = np.searchsorted(levels, thresholds, "left")
        at_most_counts = np.searchsorted(levels, thresholds, "right")
        if cumulative_counts is not None:
            below_counts = cumulative_counts[below_counts]
            at_most_counts = cumulative_counts[at_most_counts]
        return self.values.size - at_most_counts, at_most_counts - below_counts

    @cached_property
    def _sorted_levels(self) -> tuple[NDArray, NDArray | None]:
        """All pixel values, sorted; or for uint8, which is faster, the 256 levels and their cumulative histogram."""
        if self.image.dtype != np.uint8:
            return np.sort(self.values, axis=None), None
        histogram = cv2.calcHist([self.image], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        return np.arange(256), np.concatenate([[0], histogram.cumsum()])


def compute_metrics(
    prediction: SaliencyMap, target: SaliencyMap, fixations: Points | None, negatives: Points | None
) -> NDArray[np.float64]:
    """Compute all metrics for one frame.

    Args:
        prediction: The predicted map.
        target: The ground-truth map, of the same size.
        fixations: The fixated pixels of this frame, or None if they were not recorded.
        negatives: Fixated pixels of other frames, for the shuffled AUC.

    Returns:
        One value for each of `METRIC_NAMES`. It is NaN if the metric is undefined for a constant map, or needs
        points that are None.
    """
    metrics = dict.fromkeys(METRIC_NAMES, math.nan)
    metrics["kld"] = compute_kld(prediction, target)
    if prediction.has_contrast and target.has_contrast:
        metrics["cc"] = compute_cc(prediction, target)
        metrics["sim"] = compute_sim(prediction, target)
    if fixations is not None:
        if prediction.has_contrast:
            metrics["nss"] = compute_nss(prediction, fixations)
        if prediction.has_contrast and negatives is not None and len(negatives):
            metrics["auc_shuffled"] = compute_auc_shuffled(prediction, fixations, negatives)
        if len(fixations) < prediction.values.size:
            metrics["auc_judd"] = compute_auc_judd(prediction, fixations)
    return np.array(list(metrics.values()))


def compute_nss(prediction: SaliencyMap, fixations: Points) -> float:
    """Return the normalized scanpath saliency: the mean z-score of `prediction` at `fixations`."""
    pixel_count = prediction.values.size
    sample_std = prediction.std * math.sqrt(pixel_count / (pixel_count - 1))
    return (prediction.get_values_at(fixations).mean(dtype=np.float64) - prediction.mean) / sample_std


def compute_cc(prediction: SaliencyMap, target: SaliencyMap) -> float:
    """Return the Pearson correlation coefficient of `prediction` and `target`."""
    covariance = cv2.mean(prediction.centered * target.centered)[0]
    return covariance / (prediction.std * target.std)


def compute_sim(prediction: SaliencyMap, target: SaliencyMap) -> float:
    """Return the similarity of `prediction` and `target`: the intersection of the two distributions."""
    return cv2.sumElems(np.minimum(prediction.distribution, target.distribution))[0]


def compute_kld(prediction: SaliencyMap, target: SaliencyMap) -> float:
    """Return the Kullback-Leibler divergence KL(`target` || `prediction`), with both scaled to a sum of 1."""
    support = target.image > 0  # All other pixels contribute zero.
    expected = target.values[support] / np.float32(target.mean * support.size)
    predicted = prediction.values[support] / np.float32(prediction.mean * support.size or 1)
    return float((expected * np.log(EPSILON + expected / (predicted + EPSILON))).sum(dtype=np.float64))


def compute_auc_judd(prediction: SaliencyMap, fixations: Points) -> float:
    """Return the area under the ROC curve of `prediction`, with `fixations` as positives and all else as negatives."""
    thresholds, tie_counts = np.unique(prediction.get_values_at(fixations), return_counts=True)
    thresholds = thresholds[::-1]
    tie_counts = tie_counts[::-1]
    above_counts, equal_counts = prediction.count_pixels(thresholds)
    fixations_above = tie_counts.cumsum() - tie_counts

    # With ties in random order, the fixated pixels at one threshold split the other pixels at that threshold into
    # runs of equal expected length.
    rank_in_tie = np.arange(1, len(fixations) + 1) - fixations_above.repeat(tie_counts)
    run_lengths = ((equal_counts - tie_counts) / (tie_counts + 1)).repeat(tie_counts)
    false_positives = (above_counts - fixations_above).repeat(tie_counts) + rank_in_tie * run_lengths
    false_positive_rates = false_positives / (prediction.values.size - len(fixations))
    true_positive_rates = np.linspace(0, 1, len(fixations) + 1)
    return float(np.trapezoid([*true_positive_rates, 1], [0, *false_positive_rates, 1]))


def compute_auc_shuffled(prediction: SaliencyMap, fixations: Points, negatives: Points) -> float:
    """Return the area under the ROC curve of `prediction` for `fixations` against `negatives`, at steps of 0.1.

    The benchmark averages over random subsets of the negatives. The area is linear in the false-positive rates, so
    that average equals the area against all negatives.
    """

    def compute_positive_rates(points: Points) -> NDArray[np.float64]:
        values = prediction.get_values_at(points).astype(np.float64)
        bins = 10 * (values - prediction.minimum) / (prediction.maximum - prediction.minimum)
        return np.bincount(bins.astype(np.int64), minlength=12)[::-1].cumsum() / len(points)

    return float(np.trapezoid(compute_positive_rates(fixations), compute_positive_rates(negatives)))


def merge_fixations(frames: Sequence[Fixations], size: tuple[int, int]) -> Points:
    """Return the distinct fixated pixels of all `frames`, after scaling each to `size` (width, height)."""
    width = size[0]
    points = np.concatenate([fixations.scale_points(size) for fixations in frames]).astype(np.int64)
    y, x = np.divmod(np.unique(points[:, 1] * width + points[:, 0]), width)
    return np.stack([x, y], axis=1).astype(np.int32)


@lru_cache(4)
def create_center_prior(size: tuple[int, int]) -> SaliencyMap:
    """Return a centered Gaussian of `size` (width, height): the baseline that ignores the video."""

    def create_profile(length: int) -> NDArray[np.float64]:
        offsets = (np.arange(length) + 0.5) / length - 0.5
        return np.exp(-(offsets**2) / (2 * CENTER_PRIOR_SIGMA**2))

    width, height = size
    return SaliencyMap(np.rint(255 * np.outer(create_profile(height), create_profile(width))).astype(np.uint8))
