"""Reference implementations of the saliency metrics, in NumPy, as their definitions read.

Fixations are boolean masks of the same shape as the maps.
"""

import numpy as np

EPSILON = 2.2e-16


def compute_metrics(prediction, target, fixations, negatives, rng):
    """Score the map `prediction` against the map `target` and the mask `fixations`, and return the metrics by name.

    `negatives` marks the fixations of other frames, for the shuffled AUC.
    """
    prediction = prediction.astype(float)
    target = target.astype(float)
    predicted_density = prediction / prediction.sum()
    target_density = target / target.sum()
    scaled_prediction = scale_to_unit_range(prediction)
    scaled_target = scale_to_unit_range(target)
    return {
        "nss": ((prediction - prediction.mean()) / prediction.std(ddof=1))[fixations].mean(),
        "cc": np.corrcoef(prediction.ravel(), target.ravel())[0, 1],
        "sim": np.minimum(scaled_prediction / scaled_prediction.sum(), scaled_target / scaled_target.sum()).sum(),
        "auc_judd": compute_auc_judd(prediction, fixations, rng),
        "auc_shuffled": compute_auc_shuffled(prediction, fixations, negatives, rng),
        "kld": (target_density * np.log(EPSILON + target_density / (predicted_density + EPSILON))).sum(),
    }


def scale_to_unit_range(saliency_map):
    """Scale `saliency_map` linearly to a minimum of 0 and a maximum of 1."""
    return (saliency_map - saliency_map.min()) / (saliency_map.max() - saliency_map.min())


def compute_auc_judd(prediction, fixations, rng):
    """Return the AUC of `fixations` against all other pixels of `prediction`. Noise from `rng` breaks ties."""
    jittered = prediction + rng.random(prediction.shape) * 1e-7
    positive_scores = jittered[fixations]
    return compute_roc_area(positive_scores, jittered[~fixations], np.sort(positive_scores)[::-1])


def compute_auc_shuffled(prediction, fixations, negatives, rng):
    """Return the mean AUC of `fixations` against 100 samples of `negatives`, at 11 thresholds."""
    scaled = scale_to_unit_range(prediction)
    positive_scores = scaled[fixations]
    negative_scores = scaled[negatives]
    thresholds = np.arange(10, -1, -1) / 10
    samples = (rng.permutation(negative_scores)[: len(positive_scores)] for _ in range(100))
    return np.mean([compute_roc_area(positive_scores, sample, thresholds) for sample in samples])


def compute_roc_area(positive_scores, negative_scores, thresholds):
    """Return the area under the ROC curve through the descending `thresholds`."""

    def compute_rates(scores):
        return [np.count_nonzero(scores >= threshold) / len(scores) for threshold in thresholds]

    return np.trapezoid([0, *compute_rates(positive_scores), 1], [0, *compute_rates(negative_scores), 1])
