"""Loads the server with concurrent clients, and sets it beside the library and `transformers serve`.

python benchmarks/server_load.py questions.jsonl

Each line of the file is a JSON object with a `question` and a `context`. It exits with 1 if a request is
lost, an answer changes, or a cache is still held at the end.
"""

import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import httpx
import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from counterpoint import LLM, Request

METHODS = ("adacad", "plain", "cad", "coiecd", "dola", "arr")
Body = dict[str, Any]


@dataclass
class Reply:
    token_ids: list[int]
    tokens: int = 0
    finished: bool = False


@contextmanager
def serving(*command: str) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, url = Path(sys.executable).with_name(command[0]), f"http://127.0.0.1:{port}"
    flags = ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--device", "cpu"]
    process = subprocess.Popen(
        [program, *command[1:], *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(f"{url}/health")
                break
            time.sleep(0.5)
        else:
            raise SystemExit(f"{' '.join(command)} did not start. Run it to see why.")
        yield url, psutil.Process(process.pid)
    finally:
        process.kill()


async def ask(client: httpx.AsyncClient, body: Body, leave_after: int | None) -> Reply:
    reply = Reply([])
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with client.stream("POST", "/v1/chat/completions", json=streamed) as response:
        response.raise_for_status()
        lines = response.aiter_lines()
        while len(reply.token_ids) != leave_after and (line := await anext(lines, None)) is not None:
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                reply.token_ids += [token for own in chunk["choices"] for token in own.get("token_ids", [])]
                if chunk.get("usage"):
                    reply.tokens, reply.finished = chunk["usage"]["completion_tokens"], True
    return reply


def load(
    url: str, bodies: Sequence[Body], clients: int, leaving: dict[int, int]
) -> tuple[list[Reply], float]:
    """`leaving` gives, for some requests, after how many tokens the client disconnects."""

    async def everything() -> list[Reply]:
        limits = httpx.Limits(max_connections=clients)
        async with httpx.AsyncClient(base_url=url, limits=limits, timeout=None) as client:
            return await asyncio.gather(*(ask(client, own, leaving.get(i)) for i, own in enumerate(bodies)))

    start = time.perf_counter()
    return asyncio.run(everything()), time.perf_counter() - start


def held(url: str) -> float:
    names = {f"counterpoint_{name}" for name in ("kv_cache_bytes", "running_choices", "waiting_choices")}
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return sum(own.value for family in families for own in family.samples if own.name in names)


def main(
    data: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    clients: int = 64,
    max_tokens: int = 24,
    rounds: int = 3,
) -> None:
    rows = (json.loads(line) for line in data.read_text(encoding="utf-8").splitlines())
    texts = [f"<context>{row['context'][:400]}</context>\n{row['question']}" for row in rows]
    if len(texts) <= clients * rounds:
        raise SystemExit(
            f"{data} needs more than {clients * rounds} rows, so that no round repeats a prompt."
        )
    common = {"model": model, "max_tokens": max_tokens, "temperature": 0}
    plain = [{"messages": [{"role": "user", "content": text}], **common} for text in texts]
    mixed = [own | {"method": method, "return_token_ids": True} for own, method in zip(plain, cycle(METHODS))]
    llm, generator, faults = LLM(model, dtype="float32", device="cpu"), random.Random(0), 0

    def library(bodies: Sequence[Body]) -> tuple[list[list[int]], float]:
        requests = [Request(messages=own["messages"], method=own["method"]) for own in bodies]
        start = time.perf_counter()
        results = llm.generate(requests, context_between=[("<context>", "</context>")], max_tokens=max_tokens)
        return [own.token_ids for own in results], time.perf_counter() - start

    with ExitStack() as stack:
        ours, process = stack.enter_context(serving("counterpoint", "serve", "--model", model))
        theirs, _ = stack.enter_context(serving("transformers", "serve", model, "--continuous-batching"))
        library(mixed[-1:]), load(ours, mixed[-1:], 1, {}), load(theirs, plain[-1:], 1, {})
        for number in range(rounds):
            part = slice(number * clients, (number + 1) * clients)
            wanted, library_seconds = library(mixed[part])
            steady, seconds = load(ours, mixed[part], clients, {})
            peer, peer_seconds = load(theirs, plain[part], clients, {})
            leaving = {
                index: generator.randrange(8) for index in generator.sample(range(clients), clients // 3)
            }
            stormy, _ = load(ours, mixed[part], clients, leaving)
            stayed = [(own, wanted[index]) for index, own in enumerate(stormy) if index not in leaving]
            pairs = [*zip(steady, wanted, strict=True), *stayed]
            lost = sum(not own.finished for own, _ in pairs)
            changed = sum(own.token_ids != tokens for own, tokens in pairs)
            time.sleep(1)
            faults += lost + changed + bool(left := held(ours))
            speed = sum(own.tokens for own in steady) / seconds
            peer_speed = sum(own.tokens for own in peer) / peer_seconds
            print(
                f"Round {number + 1}: {speed:.1f} tokens/s, {library_seconds / seconds:.2f}x the library, "
                f"{speed / peer_speed:.2f}x transformers serve; {len(leaving)} left, {lost} lost, {changed} "
                f"changed, {left:.0f} bytes held, {process.memory_info().rss / 1e6:.0f} MB resident",
                flush=True,
            )
    raise typer.Exit(bool(faults))


if __name__ == "__main__":
    typer.run(main)
