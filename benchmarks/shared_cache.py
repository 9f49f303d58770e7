"""Measures how far LGCD's `cache=shared` is from the exact form.

python benchmarks/shared_cache.py questions.jsonl

Each line of the file is a JSON object with a `question`.
"""

import json
import operator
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
            equal = list(map(operator.eq, theirs.token_ids, ours.token_ids))
            compared = equal if all(equal) else equal[: equal.index(False) + 1]
            same_answers += all(equal)
            same_steps += sum(compared)
            steps += len(compared)
        print(
            f"{method}: {same_steps / steps:.1%} of {steps} choices, {same_answers} of {len(exact)} answers"
        )


if __name__ == "__main__":
    typer.run(main)
