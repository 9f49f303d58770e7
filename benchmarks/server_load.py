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
class StreamedReply:
    """What one client read: the ids so far, and the usage's count of tokens if it reached the end."""

    token_ids: list[int]
    tokens: int = 0
    finished: bool = False


@contextmanager
def serving(*command: str) -> Iterator[tuple[str, psutil.Process]]:
    """Runs a server command on a free port, and yields its URL and process once it answers."""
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


async def ask(client: httpx.AsyncClient, body: Body, leave_after: int | None) -> StreamedReply:
    """Streams one chat request, and disconnects after `leave_after` tokens, if that is given."""
    reply = StreamedReply([])
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with client.stream("POST", "/v1/chat/completions", json=streamed) as response:
        response.raise_for_status()
        if leave_after == 0:
            return reply
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                for choice in chunk["choices"]:
                    reply.token_ids += choice.get("token_ids", [])
                if chunk.get("usage"):
                    reply.tokens, reply.finished = chunk["usage"]["completion_tokens"], True
            if len(reply.token_ids) == leave_after:
                break
    return reply


def load(
    url: str, bodies: Sequence[Body], clients: int, leaving: dict[int, int]
) -> tuple[list[StreamedReply], float]:
    """Sends the bodies from that many clients, and returns the replies and the seconds that they took.

    `leaving` gives, for some requests, after how many tokens the client disconnects.
    """

    async def everything() -> list[StreamedReply]:
        limits = httpx.Limits(max_connections=clients)
        async with httpx.AsyncClient(base_url=url, limits=limits, timeout=None) as client:
            asking = [ask(client, body, leaving.get(index)) for index, body in enumerate(bodies)]
            return await asyncio.gather(*asking)

    start = time.perf_counter()
    return asyncio.run(everything()), time.perf_counter() - start


def held(url: str) -> float:
    """The server's cache bytes and choices in use, summed. It is 0 once the server is idle."""
    names = {f"counterpoint_{name}" for name in ("kv_cache_bytes", "running_choices", "waiting_choices")}
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name in names)


def main(
    data: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    clients: int = 64,
    max_tokens: int = 24,
    rounds: int = 3,
) -> None:
    """Prints one line for each round of requests."""
    rows = (json.loads(line) for line in data.read_text(encoding="utf-8").splitlines())
    texts = [f"<context>{row['context'][:400]}</context>\n{row['question']}" for row in rows]
    if len(texts) <= clients * rounds:
        raise SystemExit(
            f"{data} needs more than {clients * rounds} rows, so that no round repeats a prompt."
        )
    common = {"model": model, "max_tokens": max_tokens, "temperature": 0}
    plain = [{"messages": [{"role": "user", "content": text}], **common} for text in texts]
    mixed = [
        body | {"method": method, "return_token_ids": True} for body, method in zip(plain, cycle(METHODS))
    ]
    llm, generator, faults = LLM(model, dtype="float32", device="cpu"), random.Random(0), 0

    def library(bodies: Sequence[Body]) -> tuple[list[list[int]], float]:
        requests = [Request(messages=body["messages"], method=body["method"]) for body in bodies]
        start = time.perf_counter()
        results = llm.generate(requests, context_between=[("<context>", "</context>")], max_tokens=max_tokens)
        return [result.token_ids for result in results], time.perf_counter() - start

    with ExitStack() as stack:
        # With --share-prefixes, as the library shares them too.
        ours, process = stack.enter_context(
            serving("counterpoint", "serve", "--model", model, "--share-prefixes")
        )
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
            stayed = [(reply, wanted[index]) for index, reply in enumerate(stormy) if index not in leaving]
            pairs = [*zip(steady, wanted, strict=True), *stayed]
            lost = sum(not reply.finished for reply, _ in pairs)
            changed = sum(reply.token_ids != tokens for reply, tokens in pairs)
            time.sleep(1)
            left = held(ours)
            faults += lost + changed + bool(left)
            speed = sum(reply.tokens for reply in steady) / seconds
            peer_speed = sum(reply.tokens for reply in peer) / peer_seconds
            print(
                f"Round {number + 1}: {speed:.1f} tokens/s, {library_seconds / seconds:.2f}x the library, "
                f"{speed / peer_speed:.2f}x transformers serve; {len(leaving)} left, {lost} lost, {changed} "
                f"changed, {left:.0f} bytes held, {process.memory_info().rss / 1e6:.0f} MB resident",
                flush=True,
            )
    raise typer.Exit(bool(faults))


if __name__ == "__main__":
    typer.run(main)
