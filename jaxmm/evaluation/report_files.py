"""The files of a report: answers.jsonl, scores.json and the page."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from jaxmm.data.writers.files import replacing
from jaxmm.data.writers.json_lines import encode_line
from jaxmm.evaluation.comparison import ScoredRow
from jaxmm.evaluation.conditions import described
from jaxmm.evaluation.judge import DEFAULT_RUBRIC
from jaxmm.evaluation.options import EvaluationOptions
from jaxmm.evaluation.page import Page
from jaxmm.evaluation.report import Report
from jaxmm.evaluation.row_sets import RowSet
from jaxmm.evaluation.store import ANSWERS, PAGE, SCORES

_WRITTEN = ("answer", "cut_off", "tokens", "samples", "judge_reason")


class ReportFiles(ExitStack):
    """Give it each set's rows, then `write`. On exit without an error, they replace the old files."""

    def __init__(self, folder: Path, options: EvaluationOptions, sets: list[RowSet]) -> None:
        super().__init__()
        self.folder = folder
        self._options = options
        self._num_sets = len(sets)

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            self._answers = opened.enter_context(replacing(self.folder / ANSWERS))
            self._page = opened.enter_context(closing(Page(self._options, self._num_sets)))
            self.push(opened.pop_all())
        return self

    def begin_set(self, rows: RowSet, names: list[str], metrics: list[str]) -> Callable[[ScoredRow], None]:
        """Returns what writes one of the set's rows. `names` are the candidates'."""
        set_name = rows.name if self._num_sets > 1 else None
        add_to_page = self._page.begin_set(rows, metrics)

        def write_row(row: ScoredRow) -> None:
            self._answers.writelines(_answer_lines(row, names, set_name))
            add_to_page(row)

        return write_row

    def write(self, report: Report, by_set: dict[str, Report]) -> None:
        scores = self.enter_context(replacing(self.folder / SCORES))
        scores.write(f"{report.as_json()}\n".encode())
        page = self.enter_context(replacing(self.folder / PAGE))
        self._page.write(page, report, by_set)


def _answer_lines(row: ScoredRow, names: list[str], set_name: str | None) -> Iterator[bytes]:
    """For answers.jsonl: one for each candidate, or one with the row's error."""
    example = row.example
    start = {"id": example.id} | ({"set": set_name} if set_name else {})
    if row.error:
        yield encode_line(start | {"error": row.error}) + b"\n"
    for index, outcome in enumerate(row.outcomes):
        reference = outcome.get("reference", example.references[0] if example.references else None)
        line = start | {"checkpoint": names[index], "reference": reference}
        line |= {name: outcome[name] for name in _WRITTEN if name in outcome}
        for metric, scores in row.scores.items():
            line[f"{metric}_score" if metric in line else metric] = scores[index]
        taken = {*line, "error"}
        own = {
            f"input_{name}" if name in taken else name: value for name, value in example.extra_columns.items()
        }
        yield encode_line(line | own) + b"\n"


def about(options: EvaluationOptions, sets: list[RowSet]) -> dict[str, Any]:
    """What a reader of the report needs to know to make it again."""
    settings = described(options.params) | described(options.columns)
    if options.chat_template_kwargs:
        settings["chat_template_kwargs"] = dict(options.chat_template_kwargs)
    if options.judge is not None:
        settings["rubric"] = options.rubric or DEFAULT_RUBRIC
    try:
        own_version = version("jaxmm")
    except PackageNotFoundError:  # It runs from a clone.
        own_version = None
    return {
        "date": datetime.datetime.now().astimezone().isoformat(timespec="minutes"),
        "jaxmm": own_version,
        "command": options.command,
        "data": {each.name: each.records.name for each in sets},
        "settings": settings,
    }
