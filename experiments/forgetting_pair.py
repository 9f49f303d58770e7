"""Makes a pair of models of which one really forgot, with the rows on which to test what LGCD restores.

The base is trained on Indonesian at a high learning rate. Run again, the command skips its finished steps.
"""

from collections.abc import Iterable
from pathlib import Path

import typer
from continue_training import Recipe, continue_training
from forgetting_facts import candidate_facts, known_facts, split_facts
from forgetting_texts import continuation_row, split_passages
from transformers import AutoModelForCausalLM, AutoTokenizer

from counterpoint import LGCD, LLM
from counterpoint.atomic_files import replacing
from counterpoint.datasets.output import json_line, write_text

# At 1e-3 the model forgets more, and gains little in Indonesian.
LEARNING_RATE = 7.5e-4
WINDOW = 128
# Chosen on the rows in development/, where no merge recalled as many facts at as low an Indonesian loss.
SPEC = LGCD(base="./base", rank="full", threshold=1, mix=0.5)


def make_pair(data: Path, output: Path, model: str = "HuggingFaceTB/SmolLM2-135M", steps: int = 80) -> None:
    """Write base/, adapted/, facts.jsonl, new.jsonl and spec.txt into the output folder."""
    passages = split_passages(data)
    base, adapted, development = output / "base", output / "adapted", output / "development"
    if not base.exists():
        with replacing(base) as draft:
            AutoModelForCausalLM.from_pretrained(model).save_pretrained(draft)
            AutoTokenizer.from_pretrained(model).save_pretrained(draft)
    if not adapted.exists():
        continue_training(str(base), passages.training, Recipe(steps, LEARNING_RATE, WINDOW), adapted)
    _write_rows(development / "new.jsonl", map(continuation_row, passages.development))
    _write_rows(output / "new.jsonl", map(continuation_row, passages.test))
    if not (output / "facts.jsonl").exists():
        with LLM(base, dtype="float32", compact_weights=False, speculation=False) as llm:
            development_rows, test_rows = split_facts(known_facts(llm, candidate_facts()))
        _write_rows(development / "facts.jsonl", development_rows)
        _write_rows(output / "facts.jsonl", test_rows)
    write_text(output / "spec.txt", f"{SPEC}\n")
    print(f"Wrote {output}. In that folder, run adapted with the method {SPEC}")


def _write_rows(path: Path, rows: Iterable[object]) -> None:
    write_text(path, b"".join(map(json_line, rows)).decode())


if __name__ == "__main__":
    typer.run(make_pair)
