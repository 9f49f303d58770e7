"""Times `cad` against transformers' `guidance_scale` on summaries, one request at a time.

python benchmarks/guidance.py passages.jsonl

Each line of the file is a JSON object whose `context` is a passage.
"""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM

from counterpoint import LLM

INSTRUCTION = "Summarize the document in three sentences."
ALPHA = 0.5


def main(
    data: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    passages: int = 8,
    skip: int = 0,
    tokens: int = 64,
) -> None:
    rows = map(json.loads, data.read_text(encoding="utf-8").splitlines())
    texts = [row["context"] for row in rows if 1400 <= len(row["context"]) <= 4000]
    warm_up, *timed = texts[skip : skip + passages + 1]
    llm = LLM(model, dtype="float32", device="cpu")
    peer: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def chat(content: str) -> Any:
        turn = [{"role": "user", "content": content}]
        return llm.tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")

    @torch.inference_mode()
    def transformers_run(text: str, **contrast: Any) -> list[int]:
        prompt = chat(f"Document: {text}\n{INSTRUCTION}")
        output = peer.generate(
            **prompt, max_new_tokens=tokens, do_sample=False, eos_token_id=None, **contrast
        )
        return list(output[0, prompt["input_ids"].shape[1] :].tolist())

    systems: dict[str, Callable[[str], list[int]]] = {
        "plain generate": transformers_run,
        "guidance_scale": lambda text: transformers_run(
            text, guidance_scale=1 + ALPHA, negative_prompt_ids=chat(INSTRUCTION)["input_ids"]
        ),
        "cad": lambda text: (
            llm.generate(
                context=text,
                template="summary",
                method=f"cad:alpha={ALPHA}",
                max_tokens=tokens,
                ignore_eos=True,
            ).token_ids
        ),
    }
    for run in systems.values():
        run(warm_up)
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    agreed = 0
    for index, text in enumerate(timed):
        outputs = {}
        for name in list(systems)[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            outputs[name] = systems[name](text)
            seconds[name].append(time.perf_counter() - start)
            assert len(outputs[name]) == tokens
        agreed += outputs["cad"] == outputs["guidance_scale"]

    for name, own in seconds.items():
        print(f"{name}: {tokens / statistics.fmean(own):.1f} tokens a second, prefill included")
    for name in ("guidance_scale", "plain generate"):
        ratios = [theirs / ours for theirs, ours in zip(seconds[name], seconds["cad"], strict=True)]
        overall = sum(seconds[name]) / sum(seconds["cad"])
        print(f"cad against {name}: {overall:.2f}x (by passage {min(ratios):.2f} to {max(ratios):.2f})")
    print(f"The tokens equal guidance_scale's on {agreed} of {len(timed)} passages.")


if __name__ == "__main__":
    typer.run(main)
