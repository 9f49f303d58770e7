"""Sets the time of a step beside the time that the hardware needs for the weights alone.

python benchmarks/floor.py
"""

import time
from collections.abc import Callable
from itertools import islice

import torch
import typer

from counterpoint import LLM
from counterpoint.backends.builtin import BuiltinBackend
from counterpoint.config import read_engine_config
from counterpoint.evaluation.bench.workload import random_requests
from counterpoint.runners.transformers.model import TransformersModel
from counterpoint.runners.transformers.packed import FusedRunner


def best_time(work: Callable[[], object], repeats: int) -> float:
    """Return the shortest of `repeats` runs, in milliseconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", prompt_tokens: int = 600) -> None:
    settings = read_engine_config(
        {"dtype": "float32", "device": "cpu", "speculation": False, "prefix_memory": 0}
    )
    loaded = TransformersModel.load(model, None, settings)
    llm = LLM.from_backend(BuiltinBackend(loaded, settings))
    assert isinstance(loaded.runner, FusedRunner)
    decoder, config = loaded.runner.decoder, loaded.module.config
    head = loaded.module.get_output_embeddings()

    @torch.inference_mode()
    def multiply(rows: int) -> None:
        narrow, wide = torch.randn(rows, config.hidden_size), torch.randn(rows, config.intermediate_size)
        for block in decoder.blocks:
            for projection in (block.qkv, block.output, block.up):
                projection(narrow, ())
            block.down(wide, ())
        head(narrow[:2])

    same_size = torch.ones(loaded.runner.weight_bytes // 4)
    print(f"Reading the weights' float32 size: {best_time(same_size.sum, 10):.0f} ms")
    print(f"The matrices alone, 2 rows: {best_time(lambda: multiply(2), 20):.0f} ms")
    (request,) = islice(random_requests(llm.tokenizer, prompt_tokens), 1)
    with llm.stream(request, ignore_eos=True) as stream:
        next(stream)
        print(f"An adacad step, 2 rows: {best_time(lambda: next(stream), 20):.0f} ms")
    rows = prompt_tokens + 20
    print(f"The matrices alone, {rows} rows: {best_time(lambda: multiply(rows), 2):.0f} ms")
    print(
        f"An adacad prefill, {rows} rows: {best_time(lambda: llm.generate(request, max_tokens=1), 2):.0f} ms"
    )


if __name__ == "__main__":
    typer.run(main)
