"""Reads class scores from another tool, such as an SVM on dense trajectories, as logits for an ensemble."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kinoray.annotations.delimited_table import NumberParser, get_column_role, read_table_header, read_table_rows
from kinoray.annotations.directory_index import PathSuffixIndex
from kinoray.annotations.label_file import LabelFile
from kinoray.console import print_info
from kinoray.errors import format_truncated_list, require
from kinoray.storage import StoragePath
from kinoray.tasks.classification_metrics import Logits

PROBABILITY_SUM_TOLERANCE = 0.02
MIN_PROBABILITY = 1e-8  # keeps the logarithm finite

_FORMULA_ESCAPE = "'"  # kinoray's own CSV files prefix it to cells that a spreadsheet would evaluate


@dataclass(frozen=True)
class _ScoreRow:
    line_number: int
    video_name: str
    score_texts: list[str]  # in the order of the model's classes


def read_external_logits(location: str, video_ids: Sequence[str], classes: Sequence[str]) -> Logits:
    """Return the logits (videos, classes) in the CSV file at `location`. Probabilities are converted to logarithms.

    The file has a column `video` and a column for each of `classes`. It must have a row for each of `video_ids`, and
    may have others. A row names its video by a unique suffix of its path.

    Raises:
        UserError: If a column, a row or a score is missing or ambiguous.
    """
    path = StoragePath.parse(location)
    require(path.is_file(), f"--scores {location}: there is no such file.")
    file = LabelFile(path)
    scores_by_video = _parse_scores(file, _read_rows(file, classes), video_ids, classes)
    missing_ids = [video_id for video_id in video_ids if video_id not in scores_by_video]
    require(
        not missing_ids,
        f"{location} has no scores for {len(missing_ids):,} of the {len(video_ids):,} videos: "
        f"{format_truncated_list(missing_ids)}.",
    )

    scores = np.array([scores_by_video[video_id] for video_id in video_ids], np.float32)
    are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=PROBABILITY_SUM_TOLERANCE)
    if not are_probabilities:
        return scores
    print_info(f"The rows of {location} are probabilities, so their logarithms are used as logits.")
    return np.log(np.maximum(scores, MIN_PROBABILITY))


def _read_rows(file: LabelFile, classes: Sequence[str]) -> list[_ScoreRow]:
    header = read_table_header(file, "path")
    column_names = [name.removeprefix(_FORMULA_ESCAPE) for name in header.column_names]
    video_column = next(index for index, name in enumerate(column_names) if get_column_role(name) == "path")
    columns_by_casefolded_name: dict[str, dict[int, str]] = defaultdict(dict)
    for index, name in enumerate(column_names):
        if index != video_column:
            columns_by_casefolded_name[name.casefold()][index] = name

    class_columns = []
    unmatched_classes = []
    for class_name in classes:
        column = _find_class_column(class_name, columns_by_casefolded_name[class_name.casefold()])
        if column is None:
            unmatched_classes.append(class_name)
        else:
            class_columns.append(column)
    require(
        not unmatched_classes,
        f"{file.path} must have exactly one column for each class, but has none or several for: "
        f"{format_truncated_list(unmatched_classes)}.",
    )
    return [
        _ScoreRow(
            line_number=line_number,
            video_name=cells[video_column].removeprefix(_FORMULA_ESCAPE),
            score_texts=[cells[column] for column in class_columns],
        )
        for line_number, cells in read_table_rows(file, header)
    ]


def _find_class_column(class_name: str, candidates: dict[int, str]) -> int | None:
    """Return the index of the only column with exactly this name, or else of the only one of `candidates`.

    `candidates` are the names, by column index, that equal `class_name` ignoring case.
    """
    matches = [index for index, name in candidates.items() if name == class_name] or list(candidates)
    return matches[0] if len(matches) == 1 else None


def _parse_scores(
    file: LabelFile, rows: Sequence[_ScoreRow], video_ids: Sequence[str], classes: Sequence[str]
) -> dict[str, list[float]]:
    """Return the scores by video id. Rows for other videos are skipped."""
    number_parser = NumberParser(file, (text for row in rows for text in row.score_texts))
    suffix_index = PathSuffixIndex(video_ids)
    scores_by_video: dict[str, list[float]] = {}
    for row in rows:
        matches = suffix_index.find(row.video_name)
        if not matches:
            continue
        if len(matches) > 1:
            message = f"{row.video_name} matches several videos: {format_truncated_list(matches)}. Use its full path."
            raise file.create_error(row.line_number, message)
        video_id = matches[0]
        if video_id in scores_by_video:
            raise file.create_error(row.line_number, f"{video_id} already has scores in an earlier row.")
        scores = [
            number_parser.parse(row.line_number, f"score of {class_name}", text)
            for class_name, text in zip(classes, row.score_texts, strict=True)
        ]
        if not all(map(math.isfinite, scores)):
            raise file.create_error(row.line_number, "a score is missing.")
        scores_by_video[video_id] = scores
    return scores_by_video
