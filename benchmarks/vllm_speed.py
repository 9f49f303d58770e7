"""Times our methods on vLLM beside vLLM's own plain decoding, in one engine and in turns.

python benchmarks/vllm_speed.py MODEL
"""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import typer

from counterpoint import LLM, Request
from counterpoint.backends.vllm.backend import VllmBackend
from counterpoint.config import EngineConfig
from counterpoint.evaluation.bench.workload import random_requests

PEER = "vLLM's own plain"


def main(
    model: str,
    requests: int = 64,
    prompt_tokens: int = 512,
    max_tokens: int = 128,
    rounds: int = 3,
    engine_args: str = "{}",
) -> None:
    window = 2 * (prompt_tokens + max_tokens)
    backend = VllmBackend.start(
        model, None, EngineConfig(max_model_len=window, engine_args=json.loads(engine_args))
    )
    llm = LLM.from_backend(backend)
    from vllm import SamplingParams

    stock, prompts = backend.engine.link.engine, random_requests(llm.tokenizer, prompt_tokens)

    def theirs(batch: Sequence[Request]) -> None:
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, detokenize=False)
        for index, request in enumerate(batch):
            stock.add_request(str(index), {"prompt_token_ids": llm.tokenizer.encode(request.prompt)}, params)
        while stock.has_unfinished_requests():
            stock.step()

    def ours(method: str, batch: Sequence[Request]) -> None:
        for result in llm.generate(batch, method=method, max_tokens=max_tokens, ignore_eos=True):
            if result.error:
                raise SystemExit(result.error)

    systems: dict[str, Callable[[Sequence[Request]], None]] = {PEER: theirs}
    systems |= {method: partial(ours, method) for method in ("plain", "adacad")}
    speeds: dict[str, list[float]] = {name: [] for name in systems}
    for number in range(1 + rounds):  # the first is a warm-up
        for name in list(systems)[:: -1 if number % 2 else 1]:
            batch = list(islice(prompts, requests))  # new ones, so that the prefix cache helps nobody
            start = time.perf_counter()
            systems[name](batch)
            if number:
                speeds[name].append(requests * max_tokens / (time.perf_counter() - start))
    for name, by_round in speeds.items():
        ratios = [speed / peer for speed, peer in zip(by_round, speeds[PEER], strict=True)]
        print(
            f"{name}: {statistics.median(by_round):.1f} tokens/s, {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    typer.run(main)
