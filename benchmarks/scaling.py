"""Shows how `adacad`'s time and memory grow at ten times the requests, the context and the output.

python benchmarks/scaling.py
"""

import time
from itertools import islice

import psutil
import typer

from counterpoint import LLM
from counterpoint.evaluation.bench.workload import random_requests

# Requests, prompt tokens and new tokens. The first is the baseline, and each of the others grows one of them.
SIZES = [(2, 400, 48), (20, 400, 48), (2, 4000, 48), (2, 400, 480)]
MEGABYTE = 10**6


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    # No drafts, because a model loops after random words and would flatter them.
    llm = LLM(model, dtype="float32", speculation=False, prefix_memory=0)
    llm.generate("Hello", max_tokens=4)
    process = psutil.Process()
    for count, prompt_tokens, new_tokens in SIZES:
        requests = list(islice(random_requests(llm.tokenizer, prompt_tokens), count))
        start = time.perf_counter()
        streams = [llm.stream(request, max_tokens=new_tokens, ignore_eos=True) for request in requests]
        sizes = [(llm.stats.kv_bytes, process.memory_info().rss) for stream in streams for _ in stream]
        seconds = time.perf_counter() - start
        cache, resident = (max(column) / MEGABYTE for column in zip(*sizes, strict=True))
        print(
            f"{count} requests, {prompt_tokens} + {new_tokens} tokens: {seconds:.1f} s, "
            f"{cache:.0f} MB of cache, {resident:.0f} MB resident"
        )


if __name__ == "__main__":
    typer.run(main)
