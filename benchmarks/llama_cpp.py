"""Times plain decoding, with no drafts, beside llama.cpp's `llama-bench` on a GGUF file of the same model.

python benchmarks/llama_cpp.py model-Q8_0.gguf
"""

import json
import statistics
import subprocess
import time
from itertools import islice
from pathlib import Path

import torch
import typer

from counterpoint import LLM
from counterpoint.evaluation.bench.workload import random_requests

PROMPT_TOKENS, NEW_TOKENS = 512, 64


def ours(llm: LLM) -> tuple[float, float]:
    """Return Counterpoint's tokens a second, in prefill and in decoding."""
    (request,) = islice(random_requests(llm.tokenizer, PROMPT_TOKENS), 1)
    start = time.perf_counter()
    llm.generate(request, method="plain", max_tokens=1)
    middle = time.perf_counter()
    llm.generate(prompt="The", max_tokens=NEW_TOKENS, ignore_eos=True)
    return PROMPT_TOKENS / (middle - start), NEW_TOKENS / (time.perf_counter() - middle)


def theirs(gguf: Path) -> tuple[float, float]:
    """Return the same two speeds from `llama-bench`."""
    flags = {
        "-m": gguf,
        "-t": torch.get_num_threads(),
        "-p": PROMPT_TOKENS,
        "-n": NEW_TOKENS,
        "-r": 1,
        "-o": "json",
    }
    command = ["llama-bench", *(str(part) for flag in flags.items() for part in flag)]
    prefill, decode = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return prefill["avg_ts"], decode["avg_ts"]


def main(gguf: Path, model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", rounds: int = 3) -> None:
    engines = {
        name or "float32": LLM(model, device="cpu", quantization=name, speculation=False, prefix_memory=0)
        for name in (None, "int8")
    }
    for llm in engines.values():
        ours(llm)
    speeds = [
        {"llama.cpp": theirs(gguf)} | {name: ours(llm) for name, llm in engines.items()}
        for _ in range(rounds)
    ]
    for name in speeds[0]:
        prefill, decode = (statistics.median(measured[name][part] for measured in speeds) for part in (0, 1))
        print(f"{name}: prefill {prefill:.0f} and decoding {decode:.1f} tokens a second")


if __name__ == "__main__":
    typer.run(main)
