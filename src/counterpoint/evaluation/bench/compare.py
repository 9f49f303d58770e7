"""Times each system on each round in turns, and works out the ratios."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain, product
from operator import eq, truediv

from counterpoint.errors import InputError
from counterpoint.evaluation.bench import worker
from counterpoint.evaluation.bench.systems import (
    CounterpointRuntime,
    Runtime,
    RuntimeConfig,
    Timing,
    TransformersRuntime,
    method_of_peer,
    prompt_tokens,
)
from counterpoint.methods import parse_method
from counterpoint.models.gguf import is_gguf
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.prompts.context import RequestContext
from counterpoint.request import Request, TokenPrompt

WARM_UP_TOKENS = 8
UNBATCHED_PEERS = ("guidance", "two-model", "prompt-lookup", "llamacpp")
UNTUNED = {"runner": "stock", "speculation": False, "quantization": None}


@dataclass(frozen=True)
class BenchPlan:
    """What to time. Every method and peer writes `tokens` tokens for each request of each round.

    We run `batch` requests at once, and the peers `peer_batch`. `warm_up` is run first, and is not timed.
    """

    methods: Sequence[str]
    peers: Sequence[str]
    warm_up: Request
    rounds: Sequence[list[Request]]
    tokens: int
    batch: int
    peer_batch: int
    builder: PromptBuilder | None = None
    """Writes the prompts of the llamacpp peer, which has no tokenizer of its own."""


@dataclass(frozen=True)
class SystemResult:
    """The speed of one method or peer, over all rounds and with the prefill included."""

    name: str
    method: str
    tokens_per_second: float
    first_token_seconds: float
    peak_memory_bytes: int
    """Of the runtime's process, over all the systems that ran in it."""
    import_memory_bytes: int | None
    """For a GGUF model: how much of that the process had after its imports, before it loaded the model."""


@dataclass(frozen=True)
class SpeedComparison:
    """One of our methods against one peer."""

    method: str
    peer: str
    ratio: float
    """The peer's total time over ours."""
    lowest: float
    highest: float
    """With `lowest`, the range of that ratio over the rounds."""
    same_tokens: int | None
    """How many requests got the peer's tokens, if the two compute the same thing."""
    requests: int


@dataclass(frozen=True)
class BenchReport:
    """The result of a benchmark. Its fields are those that `bench --json` prints."""

    model: str
    runner: str | None
    hardware: str
    rounds: int
    batch: int
    peer_batch: int
    tokens: int
    systems: list[SystemResult]
    comparisons: list[SpeedComparison]
    format_version: int = 1


@dataclass
class _TimedSystem:
    """A method or a peer, with its timing in each round so far."""

    name: str
    method: str
    runtime: str
    batch: int
    timings: list[Timing] = field(default_factory=list)

    @property
    def seconds(self) -> list[float]:
        return [timing.seconds for timing in self.timings]

    @property
    def token_ids(self) -> list[list[int]]:
        return [ids for timing in self.timings for ids in timing.token_ids]


def compare(config: RuntimeConfig, plan: BenchPlan) -> BenchReport:
    """Time the plan's methods and peers in turns, on the model of `config`."""
    gguf = is_gguf(config.model)
    _check_peers_read_model(plan.peers, gguf)
    methods = [_TimedSystem("counterpoint", method, "tuned", plan.batch) for method in plan.methods]
    peers = [system for peer in plan.peers for system in _peer_systems(peer, plan)]
    systems = [*methods, *peers]
    runtimes: dict[str, tuple[Callable[[RuntimeConfig], Runtime], RuntimeConfig]] = {
        "tuned": (CounterpointRuntime, config),
        "stock": (CounterpointRuntime, replace(config, engine=config.engine | UNTUNED)),
        "transformers": (TransformersRuntime, config),
    }
    if gguf:
        from counterpoint.evaluation.bench.llamacpp_peer import LlamaCppRuntime

        runtimes["llamacpp"] = (LlamaCppRuntime, config)
    with ExitStack() as stack:
        processes, runners, imports = {}, {}, {}
        for name in dict.fromkeys(system.runtime for system in systems):
            processes[name] = stack.enter_context(closing(worker.RuntimeProcess()))
            if gguf:
                imports[name] = processes[name].call(worker.import_memory, [LlamaCppRuntime.__module__])
            runners[name] = processes[name].call(worker.load, *runtimes[name])
        _time_in_turns(systems, processes, plan)
        peaks = {name: process.call(worker.peak_memory) for name, process in processes.items()}
        hardware = processes["tuned"].call(worker.hardware)

    comparisons = []
    for ours, peer in product(methods, peers):
        if peer.runtime != "stock" or peer.method == ours.method:
            comparisons.append(_comparison(ours, peer, sampled=config.temperature > 0))
    return BenchReport(
        model=config.model,
        runner=runners["tuned"],
        hardware=hardware,
        rounds=len(plan.rounds),
        batch=plan.batch,
        peer_batch=plan.peer_batch,
        tokens=plan.tokens,
        systems=[_result(system, peaks[system.runtime], imports.get(system.runtime)) for system in systems],
        comparisons=comparisons,
    )


def _check_peers_read_model(peers: Sequence[str], gguf: bool) -> None:
    for peer in peers:
        if gguf and peer != "llamacpp":
            raise InputError(f"The {peer} peer cannot read a GGUF model. Use --peer llamacpp.")
        if peer == "llamacpp" and not gguf:
            raise InputError("The llamacpp peer needs a GGUF model.")


def _peer_systems(peer: str, plan: BenchPlan) -> list[_TimedSystem]:
    if peer == "stock":
        return [_TimedSystem(peer, method, "stock", plan.peer_batch) for method in plan.methods]
    if peer in UNBATCHED_PEERS and plan.peer_batch > 1:
        raise InputError(f"The {peer} peer takes one request at a time. Add --peer-batch 1.")
    contexts = map(RequestContext, chain(*plan.rounds))
    if peer == "guidance" and not all(context.has_context for context in contexts):
        raise InputError("The guidance peer needs a context or a contrast_prompt in every row.")
    method = method_of_peer(peer, [parse_method(spec) for spec in plan.methods])
    return [
        _TimedSystem(peer, str(method), "llamacpp" if peer == "llamacpp" else "transformers", plan.peer_batch)
    ]


def _time_in_turns(
    systems: Sequence[_TimedSystem], processes: Mapping[str, worker.RuntimeProcess], plan: BenchPlan
) -> None:
    def time(system: _TimedSystem, requests: list[Request], tokens: int) -> Timing:
        process = processes[system.runtime]
        if system.runtime == "llamacpp":
            requests = [_tokenised(request, plan) for request in requests]
        return process.call(worker.time, system.name, system.method, requests, tokens, system.batch)

    for system in systems:
        time(system, [plan.warm_up], min(WARM_UP_TOKENS, plan.tokens))
    for number, requests in enumerate(plan.rounds):
        print(f"Round {number + 1} of {len(plan.rounds)}", file=sys.stderr)
        # The order flips, so that a machine that drifts favours nobody.
        for system in reversed(systems) if number % 2 else systems:
            system.timings.append(time(system, requests, plan.tokens))


def _tokenised(request: Request, plan: BenchPlan) -> Request:
    assert plan.builder is not None
    prompt = TokenPrompt()
    prompt.tokens = prompt_tokens(plan.builder, request, with_context=True)
    return Request(prompt=prompt)


def _result(system: _TimedSystem, peak_memory: int, import_memory: int | None) -> SystemResult:
    speed = sum(map(len, system.token_ids)) / sum(system.seconds)
    first_token = statistics.fmean(timing.first_token_seconds for timing in system.timings)
    return SystemResult(system.name, system.method, speed, first_token, peak_memory, import_memory)


def _comparison(ours: _TimedSystem, peer: _TimedSystem, *, sampled: bool) -> SpeedComparison:
    ratios = list(map(truediv, peer.seconds, ours.seconds))
    # A peer draws with other noise than ours.
    alike = parse_method(ours.method) == parse_method(peer.method) and (
        peer.runtime == "stock" or not sampled
    )
    return SpeedComparison(
        method=ours.method,
        peer=peer.name,
        ratio=sum(peer.seconds) / sum(ours.seconds),
        lowest=min(ratios),
        highest=max(ratios),
        same_tokens=sum(map(eq, ours.token_ids, peer.token_ids)) if alike else None,
        requests=len(ours.token_ids),
    )
