"""Keeps the two halves of a pair in step: both sample in the same step, or neither keeps a sample."""

import time
from copy import copy
from dataclasses import astuple
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import Request, RequestStatus

from counterpoint.scale.vllm.messages import KEY, OUT_OF_STEP, TWIN, PairSpec, SchedulerCounts, TokenReport
from counterpoint.scale.vllm.support import check_config


class Scheduler(StockScheduler):
    """vLLM's scheduler, with a hidden twin for each request of ours. Users name it in `--scheduler-cls`."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "Scheduler":
        """Checks the configuration, and picks the subclass for vLLM's async scheduling if that is on."""
        check_config(vllm_config)
        return object.__new__(_Overlapping if vllm_config.scheduler_config.async_scheduling else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._mates: dict[Request, Request] = {}
        self._may_sample: set[Request] = set()
        self._counts = SchedulerCounts()

    def add_request(self, request: Request) -> None:
        """Queues a request, and a twin for its second branch if it has one."""
        super().add_request(request)
        pair = PairSpec.among(request.sampling_params)
        if pair is None or pair.twin_prompt is None:
            return
        params, lora = copy(request.sampling_params), pair.twin_adapter
        params.extra_args = None
        twin = Request(
            request.request_id + TWIN,
            pair.twin_prompt,
            params,
            None,
            client_index=request.client_index,
            arrival_time=request.arrival_time,
            lora_request=lora and LoRARequest(lora.name, lora.number, lora.path),
            cache_salt=request.cache_salt,
            priority=request.priority,
            block_hasher=request._block_hasher,
        )
        self._mates |= {request: twin, twin: request}
        super().add_request(twin)

    def finish_requests(self, request_ids: Any, finished_status: RequestStatus) -> list[Request]:
        """Ends these requests and their mates. The client never hears of twins."""
        if request_ids is not None:
            named = [request_ids] if isinstance(request_ids, str) else list(request_ids)
            mates = (self._mates.get(self.requests.get(name)) for name in named)
            request_ids = [*named, *(mate.request_id for mate in mates if mate)]
        twins = {half for half in self._mates if half.request_id.endswith(TWIN)}
        finished = super().finish_requests(request_ids, finished_status)
        for request in finished:
            self._mates.pop(request, None)
        return [request for request in finished if request not in twins]

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """Schedules as vLLM does, and then preempts any half that would sample without its mate."""
        self._may_sample = {half for half, mate in self._mates.items() if self._due(half) and self._due(mate)}
        # Decoding goes first and mates stand together, so neither tokens nor blocks run out between them.
        places = {request: place for place, request in enumerate(self.running)}

        def turn(request: Request) -> tuple[bool, int]:
            mate = self._mates.get(request)
            is_prefilling = request not in self._may_sample if mate else _tokens_left(request) > 1
            return is_prefilling, min(places[request], places.get(mate, places[request]))

        self.running.sort(key=turn)
        output = super().schedule(*args, **kwargs)

        def samples(request: Request) -> bool:
            return request.request_id in output.num_scheduled_tokens and not request.is_prefill_chunk

        for half in [request for request in self.running if request in self._mates]:
            mate = self._mates[half]
            preempted = mate in places and mate.status == RequestStatus.PREEMPTED
            if preempted or samples(half) != samples(mate):
                self.running.remove(half)
                self._preempt_request(half, time.monotonic())
        self._counts.passes += output.total_num_scheduled_tokens > 0
        self._counts.tokens_fed += output.total_num_scheduled_tokens
        self._counts.tokens_reused += sum(new.num_computed_tokens for new in output.scheduled_new_reqs)
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Hides the twins' outputs, attaches the workers' reports, and ends a twin with its mate."""
        scheduled = (self.requests.get(name) for name in scheduler_output.num_scheduled_tokens)
        halves = {half.request_id: half for half in scheduled if half in self._mates}
        twins = {name for name in halves if name.endswith(TWIN)}
        reports: dict[str, str] = model_runner_output.ec_connector_output or {}
        model_runner_output.ec_connector_output = None
        results = super().update_from_output(scheduler_output, model_runner_output)
        self._counts.kv_share = self.get_kv_cache_usage()
        for result in results.values():
            result.outputs = [output for output in result.outputs if output.request_id not in twins]
            for output in result.outputs:
                if output.request_id not in reports:
                    continue
                report, lead = reports[output.request_id], halves.get(output.request_id)
                if lead and _progress(lead) != _progress(self._mates[lead]):
                    report = TokenReport(error=OUT_OF_STEP).model_dump_json()
                # The one field of an output that carries free data. No KV connector can be using it.
                output.kv_transfer_params = {KEY: [report, astuple(self._counts)]}
        for name, half in halves.items():
            mate = self._mates.pop(half, None) if half.is_finished() else None
            if mate and name not in twins:
                self.finish_requests(mate.request_id, RequestStatus.FINISHED_ABORTED)
        return results

    def _due(self, half: Request) -> bool:
        """Whether its next token would be sampled. A prompt of one token is so before it has a place."""
        has_place = half.status == RequestStatus.RUNNING or len(self.running) < self.max_num_active_reqs
        return has_place and _tokens_left(half) == 1

    def _reserve_prefill_lookahead(self, request: Request, computed: int, new: int) -> int:
        """A half waits one token short until both are due."""
        if request in self._mates and request not in self._may_sample:
            new = min(new, request.num_tokens + request.num_output_placeholders - computed - 1)
        return int(super()._reserve_prefill_lookahead(request, computed, new))

    def _get_local_prefix_cache_hit(self, request: Request, max_cache_hit_length: int | None = None) -> Any:
        """A half must have a token to compute before it waits, or it would never be let in."""
        if request in self._mates:
            limits = (max_cache_hit_length, max(request.num_tokens - 2, 0))
            max_cache_hit_length = min(limit for limit in limits if limit is not None)
        return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """One half at a time waits for its mate. More could take the places or blocks that the mates need."""
        mate = self._mates.get(request)
        if mate and mate.status != RequestStatus.RUNNING:
            awaited = [self._mates[half] for half in self.running if half in self._mates]
            if any(half.status != RequestStatus.RUNNING for half in awaited):
                return False
        return bool(super()._handle_blocked_waiting_request(request))

    def _preempt_request(self, request: Request, timestamp: float, drop_stale_output: bool = False) -> None:
        """Both halves drop the samples that are still in flight, so they resume from the same token."""
        self._counts.preemptions += 1
        super()._preempt_request(request, timestamp, drop_stale_output or request in self._mates)


class _Overlapping(Scheduler, AsyncScheduler):
    pass


def _tokens_left(request: Request) -> int:
    return int(request.num_tokens + request.num_output_placeholders - request.num_computed_tokens)


def _progress(request: Request) -> tuple[object, ...]:
    return request.num_output_tokens, request.output_token_ids[-1:], request.is_finished()
