"""Measures how often rounded weights choose float32's token, with and without a contrast.

python benchmarks/rounding.py passages.jsonl int8 model-Q8_0.gguf model-Q4_0.gguf

Each line of the file is a JSON object whose `context` is a passage. Float32 summarises each with AdaCAD.
Each rounded model is then led along that summary, so that all are compared at the same positions.
"""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
import typer
from torch import Tensor

from counterpoint import CAD, LLM, AdaCAD, Request
from counterpoint.methods import Ruling, Step

Positions = list[dict[str, Tensor]]
"""For each position, each method's log-probabilities."""
_seen: Positions = []


@dataclass(frozen=True)
class Recorded(AdaCAD):
    """Notes each method's distribution, and writes `forced` if that is given."""

    forced: tuple[int, ...] = ()

    def rule(self, step: Step) -> Ruling:
        scores = super().rule(step).scores
        by_method = {
            "plain": step.logprobs[0],
            "adacad": scores,
            "cad:alpha=1": CAD(alpha=1).rule(step).scores,
        }
        _seen.append({name: rows[0].log_softmax(-1) for name, rows in by_method.items()})
        if self.forced:
            scores = torch.zeros_like(scores).index_fill(1, torch.tensor(self.forced[len(_seen) - 1]), 1)
        return Ruling(scores)


def run(llm: LLM, passage: str, forced: tuple[int, ...] = ()) -> tuple[tuple[int, ...], Positions]:
    """Return the tokens that were written, and the distributions at each."""
    _seen.clear()
    request = Request(context=passage, template="summary", max_tokens=64, method=Recorded(forced=forced))
    return tuple(llm.generate(request).token_ids), list(_seen)


def load_rounded(model: str, name: str) -> LLM:
    """Load the GGUF file `name`, or for `int8` round the model as it loads."""
    if name == "int8":
        return LLM(model, device="cpu", quantization="int8", speculation=False)
    return LLM(name, speculation=False)


def main(
    data: Path, rounded: list[str], model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", passages: int = 12
) -> None:
    texts = [json.loads(line)["context"] for line in data.read_text(encoding="utf-8").splitlines()]
    texts = [text for text in texts if 1400 <= len(text) <= 2000][:passages]
    with LLM(model, dtype="float32", device="cpu", speculation=False) as llm:
        exact = [run(llm, text) for text in texts]
    for name in rounded:
        same, divergences = defaultdict(list), defaultdict(list)
        with load_rounded(model, name) as llm:
            for text, (tokens, positions) in zip(texts, exact, strict=True):
                for theirs, ours in zip(positions, run(llm, text, tokens)[1], strict=True):
                    for method, right in theirs.items():
                        same[method].append(bool(right.argmax() == ours[method].argmax()))
                        divergences[method].append(float((right.exp() * (right - ours[method])).sum()))
        for method, found in same.items():
            print(
                f"{Path(name).name}, {method}: the same best token at {statistics.fmean(found):.1%} of "
                f"{len(found)} positions, mean KL {statistics.fmean(divergences[method]):.4f} nats",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
