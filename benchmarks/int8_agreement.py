"""Measures how far int8 weights are from float32.

python benchmarks/int8_agreement.py passages.jsonl

Each line of the file is a JSON object whose `context` is a passage.
"""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
import typer
from torch import Tensor

from counterpoint import LLM, AdaCAD, Request
from counterpoint.methods import Ruling, Step

Seen = list[tuple[Tensor, Tensor]]
seen: Seen = []


@dataclass(frozen=True)
class Recorded(AdaCAD):
    """Notes the main branch's distribution and AdaCAD's, and writes `forced` if that is given."""

    forced: tuple[int, ...] = ()

    def rule(self, step: Step) -> Ruling:
        scores = super().rule(step).scores
        seen.append((step.logprobs[0][0], scores[0].log_softmax(-1)))
        if self.forced:
            scores = torch.zeros_like(scores).index_fill(1, torch.tensor(self.forced[len(seen) - 1]), 1)
        return Ruling(scores)


def run(llm: LLM, request: Request, forced: tuple[int, ...]) -> tuple[tuple[int, ...], Seen]:
    """Return the tokens that were written, and both distributions at each step."""
    seen.clear()
    return tuple(llm.generate(request, method=Recorded(forced=forced)).token_ids), list(seen)


def main(data: Path, model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", passages: int = 12) -> None:
    texts = [json.loads(line)["context"] for line in data.read_text(encoding="utf-8").splitlines()]
    exact, rounded = (
        LLM(model, dtype="float32", device="cpu", quantization=quantization, speculation=False)
        for quantization in (None, "int8")
    )
    pairs: dict[str, Seen] = {"plain": [], "adacad": []}
    same_texts = 0
    for text in [text for text in texts if 1400 <= len(text) <= 2000][:passages]:
        request = Request(context=text, template="summary", max_tokens=64)
        tokens, theirs = run(exact, request, ())
        _, ours = run(rounded, request, tokens)
        for index, found in enumerate(pairs.values()):
            found += [(first[index], second[index]) for first, second in zip(theirs, ours, strict=True)]
        same_texts += tokens == tuple(int(contrasted.argmax()) for _, contrasted in ours)
    for name, found in pairs.items():
        same = statistics.fmean(bool(first.argmax() == second.argmax()) for first, second in found)
        kl = statistics.fmean(float((first.exp() * (first - second)).sum()) for first, second in found)
        print(f"{name}: the same best token at {same:.1%} of {len(found)} positions, mean KL {kl:.4f} nats")
    print(f"adacad writes the same summary for {same_texts} of {passages} passages")


if __name__ == "__main__":
    typer.run(main)
