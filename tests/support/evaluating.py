"""What the tests of `eval` share."""

import json

from files import read_lines

from counterpoint.evaluation import predictions


def by_system(folder, dataset=None):
    results = json.loads((folder / "results.json").read_text())["results"]
    return {entry["system"]: entry for entry in results if dataset in (None, entry["dataset"])}


def saved_predictions(folder, system):
    return read_lines(folder / by_system(folder)[system]["predictions"])


def script_answers(monkeypatch, answers):
    """Has each method write the given texts or predictions, so that measures can be worked out by hand."""

    def generate(llm, requests):
        for answer in answers[requests[0].method][: len(requests)]:
            yield {"text": answer, "tokens": 1} if isinstance(answer, str) else dict(answer)

    monkeypatch.setattr(predictions, "_generate", generate)
