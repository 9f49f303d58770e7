"""Measures how far LGCD's `cache=shared` is from the exact form.

python benchmarks/shared_cache.py questions.jsonl

Each line of the file is a JSON object with a `question`.
"""

import json
import os
from pathlib import Path

import typer

from counterpoint import LLM


def main(
    data: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    base: str = "HuggingFaceTB/SmolLM2-135M",
    rows: int = 100,
    tokens: int = 32,
) -> None:
    questions = [
        json.loads(line)["question"] for line in data.read_text(encoding="utf-8").splitlines()[:rows]
    ]
    llm = LLM(model, dtype="float32")
    exact = llm.generate(questions, method=f"lgcd:base={base}", max_tokens=tokens)
    for method in (f"lgcd:base={base},cache=shared", "lgcd:base=self"):
        same_answers = same_steps = steps = 0
        for theirs, ours in zip(
            exact, llm.generate(questions, method=method, max_tokens=tokens), strict=True
        ):
            # Choices are comparable only while both have written the same text.
            common = len(os.path.commonprefix([theirs.token_ids, ours.token_ids]))  # type: ignore[list-item]
            same = theirs.token_ids == ours.token_ids
            same_answers, same_steps, steps = (
                same_answers + same,
                same_steps + common,
                steps + common + (not same),
            )
        print(
            f"{method}: {same_steps / steps:.1%} of {steps} choices, {same_answers} of {len(exact)} answers"
        )


if __name__ == "__main__":
    typer.run(main)
