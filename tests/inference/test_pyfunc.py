import pandas as pd
import pytest

from kinoray import Predictor
from kinoray.inference.pyfunc import _load_pyfunc


@pytest.fixture(scope="module")
def pyfunc_model(trained_model_directory):
    return _load_pyfunc(trained_model_directory)


def test_classifier_returns_scores_under_input_index(pyfunc_model, trained_model_directory, video_path):
    scores = Predictor(trained_model_directory).scores(video_path)
    label = max(scores, key=scores.get)
    output = pyfunc_model.predict(pd.DataFrame({"video": [str(video_path)]}, index=["first"]))
    assert output.to_dict("index") == {"first": {"label": label, "score": scores[label], "scores": scores}}


def test_cell_with_several_paths_gives_row_for_each(pyfunc_model, video_path):
    output = pyfunc_model.predict(pd.DataFrame({"video": [[str(video_path), str(video_path)]]}))
    assert list(output.index) == [0, 1]


def test_loader_of_version_0_2_is_same_function():
    from training import pyfunc as legacy_loader

    assert legacy_loader._load_pyfunc is _load_pyfunc
