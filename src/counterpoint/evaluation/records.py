"""The lines of `rows.jsonl`: each row of a data set, with every system's answer and scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.tools import conversation_text, reference, source
from counterpoint.evaluation.runs import Prediction, SystemRun
from counterpoint.evaluation.tasks import given_text

ROWS_FILE = "rows.jsonl"
RowRecord = dict[str, Any]


def row_records(runs: Sequence[SystemRun]) -> list[RowRecord]:
    """One record for each row of the data set that `runs` share."""
    dataset, records = runs[0].dataset, []
    for index, row in enumerate(dataset.rows):
        systems = {
            run.system.name: {
                "answer": shown_answer(row, run.predictions[index]),
                "error": run.predictions[index].get("error"),
                "scores": run.row_scores(index),
                "key": run.predictions[index].get("key"),
            }
            for run in runs
        }
        # A row that no system could run may be too malformed to show.
        usable = not all(outcome["error"] for outcome in systems.values())
        records.append(
            {
                "dataset": dataset.name,
                "task": dataset.task,
                "id": row.id,
                "question": conversation_text(row) if usable else "",
                "context": source(row) if usable else "",
                "choices": list(row.choices),
                "gold": _gold(row, dataset.task),
                "systems": systems,
            }
        )
    return records


def shown_answer(row: Row, prediction: Prediction) -> str | None:
    """The text that the system wrote, or the choice that it scored highest."""
    if row.choices and "scores" in prediction:
        return row.choices[int(np.argmax(prediction["scores"]))]
    return prediction.get("text")


def _gold(row: Row, task: str) -> list[str]:
    if task == "choice" and not row.error:
        return [row.choices[int(row.answer or 0)]]
    text = given_text(row) if task == "likelihood" else reference(row)
    return list(row.answers) or ([text] if text else [])
