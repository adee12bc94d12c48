from kinoray.visualization.plots import plot_classification_results
from tests.support.media import decode_rgb

DETAILS = {
    "classes": ["a", "b"],
    "confusion_counts": [
        {"true_label": "a", "predicted_label": "a", "videos": 3},
        {"true_label": "a", "predicted_label": "b", "videos": 1},
    ],
}


def test_dense_confusion_matrix_of_previous_release_gives_the_same_plots(dataset):
    dense_details = {"classes": ["a", "b"], "confusion": [[3, 1], [0, 0]]}
    assert plot_classification_results(dense_details, dataset, "") == plot_classification_results(DETAILS, dataset, "")


def test_misclassification_plot_is_omitted_without_misclassifications(dataset):
    assert list(plot_classification_results(DETAILS, dataset, "title")) == ["confusion.png", "classes.png"]


def test_misclassification_plot_shows_frames_of_video(dataset):
    misclassification = {"video": dataset[2].id, "number": 2, "label": "a", "predicted": "b", "score": 0.9}
    plots = plot_classification_results(DETAILS | {"mistakes": [misclassification]}, dataset, "title")
    thumbnails = decode_rgb(plots["mistakes.png"])[30:]
    assert thumbnails.shape == (120, 8 * 120, 3)
    (jpeg,) = dataset[2].read_images("rgb", [0])
    assert abs(thumbnails[:, :120].mean() - decode_rgb(jpeg).mean()) < 2
