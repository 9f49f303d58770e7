"""Makes Indonesian passages from three question sets, and splits them for training, development and test."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import typer

SETS = ("mmlu-id", "truthfulqa-id", "xstorycloze-id")
TEST_ROWS = 120
DEVELOPMENT_ROWS = 60
PROMPT_WORDS = 6
CONTINUATION_WORDS = 12


@dataclass(frozen=True)
class Passages:
    """Three lists of passages, of which no two share a question."""

    training: list[str]
    development: list[str]
    test: list[str]


def split_passages(data: Path) -> Passages:
    """Read the sets in the data folder. A passage is a question or story, then its right answer or ending."""
    by_opening = {}
    for name in SETS:
        path = data / f"{name}.jsonl"
        if not path.is_file():
            raise typer.BadParameter(f"{path} is missing. Its rows need question, choices and answer.")
        for row in map(json.loads, path.read_bytes().splitlines()):
            words = f"{row['question']} {row['choices'][row['answer']]}".split()
            # Several questions can follow one text, and that text must not be on both sides of the split.
            by_opening[tuple(words[:PROMPT_WORDS])] = " ".join(words)
    passages = random.Random(0).sample(list(by_opening.values()), len(by_opening))
    long_enough = [text for text in passages if len(text.split()) >= PROMPT_WORDS + CONTINUATION_WORDS]
    held_out = long_enough[: TEST_ROWS + DEVELOPMENT_ROWS]
    training = [text for text in passages if text not in held_out]
    return Passages(training, held_out[TEST_ROWS:], held_out[:TEST_ROWS])


def continuation_row(passage: str) -> dict[str, str]:
    """Cut a passage into a `prompt` and the `continuation` that is scored after it."""
    words = passage.split()[: PROMPT_WORDS + CONTINUATION_WORDS]
    return {"prompt": " ".join(words[:PROMPT_WORDS]), "continuation": " " + " ".join(words[PROMPT_WORDS:])}
