"""Times each system on each round in turns, and works out the ratios."""

import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from counterpoint.errors import InputError
from counterpoint.evaluation.bench import worker
from counterpoint.evaluation.bench.systems import Ours, Setup, Side, Timing, Transformers, method_of_peer
from counterpoint.methods import parse_method
from counterpoint.request import Request

WARM_UP_TOKENS = 8
UNBATCHED_PEERS = ("guidance", "two-model", "prompt-lookup")
UNTUNED = {"runner": "stock", "speculation": False, "quantization": None}


@dataclass(frozen=True)
class Plan:
    methods: Sequence[str]
    peers: Sequence[str]
    warm_up: Request
    rounds: Sequence[list[Request]]
    tokens: int
    batch: int
    peer_batch: int


@dataclass(frozen=True)
class SystemResult:
    name: str
    method: str
    tokens_per_second: float
    first_token_seconds: float
    peak_memory_bytes: int
    """Of the side's process, over all of its systems."""


@dataclass(frozen=True)
class Comparison:
    method: str
    peer: str
    ratio: float
    """The peer's total time over ours."""
    lowest: float
    highest: float
    same_tokens: int | None
    """How many requests got the peer's tokens, if the two compute the same thing."""
    requests: int


@dataclass(frozen=True)
class Report:
    model: str
    runner: str | None
    hardware: str
    rounds: int
    batch: int
    peer_batch: int
    tokens: int
    systems: list[SystemResult]
    comparisons: list[Comparison]
    format_version: int = 1


@dataclass
class _System:
    name: str
    method: str
    side: str
    batch: int
    timings: list[Timing] = field(default_factory=list)

    @property
    def seconds(self) -> list[float]:
        return [timing.seconds for timing in self.timings]

    @property
    def token_ids(self) -> list[list[int]]:
        return [ids for timing in self.timings for ids in timing.token_ids]


def compare(setup: Setup, plan: Plan) -> Report:
    ours = [_System("counterpoint", method, "ours", plan.batch) for method in plan.methods]
    peers = [system for peer in plan.peers for system in _peer_systems(peer, plan)]
    systems = [*ours, *peers]
    sides: dict[str, tuple[Callable[[Setup], Side], Setup]] = {
        "ours": (Ours, setup),
        "stock": (Ours, replace(setup, engine=setup.engine | UNTUNED)),
        "transformers": (Transformers, setup),
    }
    with ExitStack() as stack:
        used = dict.fromkeys(system.side for system in systems)
        workers = {side: stack.enter_context(closing(worker.Worker())) for side in used}
        runners = {side: workers[side].call(worker.load, *sides[side]) for side in used}

        def time(system: _System, requests: list[Request], tokens: int) -> Timing:
            return workers[system.side].call(
                worker.time, system.name, system.method, requests, tokens, system.batch
            )

        for system in systems:
            time(system, [plan.warm_up], min(WARM_UP_TOKENS, plan.tokens))
        for number, requests in enumerate(plan.rounds):
            print(f"Round {number + 1} of {len(plan.rounds)}", file=sys.stderr)
            # The order flips, so that a machine that drifts favours nobody.
            for system in systems[:: -1 if number % 2 else 1]:
                system.timings.append(time(system, requests, plan.tokens))
        peaks = {side: workers[side].call(worker.peak_memory) for side in used}
        hardware = workers["ours"].call(worker.hardware)

    results = [
        SystemResult(
            system.name,
            system.method,
            sum(map(len, system.token_ids)) / sum(system.seconds),
            statistics.fmean(timing.first_token_seconds for timing in system.timings),
            peaks[system.side],
        )
        for system in systems
    ]
    comparisons = [
        _comparison(own, peer, sampled=setup.temperature > 0)
        for own in ours
        for peer in peers
        if peer.side != "stock" or peer.method == own.method
    ]
    sizes = len(plan.rounds), plan.batch, plan.peer_batch, plan.tokens
    return Report(setup.model, runners["ours"], hardware, *sizes, results, comparisons)


def _peer_systems(peer: str, plan: Plan) -> list[_System]:
    if peer == "stock":
        return [_System(peer, method, "stock", plan.peer_batch) for method in plan.methods]
    if peer in UNBATCHED_PEERS and plan.peer_batch > 1:
        raise InputError(f"The {peer} peer takes one request at a time. Add --peer-batch 1.")
    if peer == "guidance" and not all(request.has_context for own in plan.rounds for request in own):
        raise InputError("The guidance peer needs a context or a contrast_prompt in every row.")
    method = method_of_peer(peer, [parse_method(spec) for spec in plan.methods])
    return [_System(peer, str(method), "transformers", plan.peer_batch)]


def _comparison(own: _System, peer: _System, *, sampled: bool) -> Comparison:
    ratios = [theirs / ours for theirs, ours in zip(peer.seconds, own.seconds, strict=True)]
    # transformers draws with other noise than ours.
    alike = parse_method(own.method) == parse_method(peer.method) and (peer.side == "stock" or not sampled)
    same = sum(ours == theirs for ours, theirs in zip(own.token_ids, peer.token_ids, strict=True))
    ratio = sum(peer.seconds) / sum(own.seconds)
    return Comparison(
        own.method, peer.name, ratio, min(ratios), max(ratios), same if alike else None, len(own.token_ids)
    )
