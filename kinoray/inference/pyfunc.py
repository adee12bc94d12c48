"""The loader for `mlflow.pyfunc.load_model`. Logged models store this module's name, so it must not be renamed."""

from typing import Any

import numpy as np
import pandas as pd

from kinoray.inference.predictor import Predictor


class PyfuncModel:
    """Adapts a `Predictor` to MLflow's DataFrame interface."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, videos: pd.DataFrame, params: object = None) -> pd.DataFrame:
        """Predict the paths in the `video` column of `videos`. `params` is part of MLflow's interface, and is unused.

        Returns:
            A row for each video. A classifier gives the columns `label`, `score` and `scores`. A saliency model gives
            `maps`, an array (frames, height, width).
        """
        paths = videos["video"].explode()  # MLflow converts the input {"video": [a, b]} to a single cell
        index = videos.index if len(paths) == len(videos) else None
        if self.predictor.classes:
            rows = [self._classify_video(path) for path in paths]
            return pd.DataFrame(rows, index=index, columns=["label", "score", "scores"])
        rows = [{"maps": np.array(list(self.predictor.maps(path)))} for path in paths]
        return pd.DataFrame(rows, index=index, columns=["maps"])

    def _classify_video(self, path: str) -> dict[str, Any]:
        scores = self.predictor.scores(path)
        label = max(scores, key=lambda name: scores[name])
        return {"label": label, "score": scores[label], "scores": scores}


def _load_pyfunc(model_directory: str) -> PyfuncModel:
    """The entry point that MLflow calls, with the local directory of the logged model."""
    return PyfuncModel(Predictor(model_directory))
