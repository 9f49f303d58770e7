"""How the client talks to vLLM: an engine that it steps itself, or the one inside `vllm serve`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from counterpoint.scale.vllm.messages import Lora, PairSpec

# So that a request that arrives during a long prefill is not held up by it.
POLL_SECONDS = 0.02


class Link(ABC):
    """The calls that the client makes on a vLLM engine."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.config = engine.vllm_config

    @abstractmethod
    def _wait(self, call: Any) -> Any:
        """The result of a call on the engine."""

    @abstractmethod
    def _add(self, name: str, prompt: Any, params: SamplingParams) -> None: ...

    @abstractmethod
    def abort(self, names: Sequence[str]) -> None:
        """Ends these requests."""

    @abstractmethod
    def close(self) -> None:
        """Stops the engine, if this link started it."""

    @abstractmethod
    def receive(self) -> list[Any]:
        """The outputs so far, in order, each with one token."""

    def send(
        self,
        name: str,
        prompt: Sequence[int],
        pair: PairSpec,
        max_tokens: int,
        stops: Sequence[int],
        cache_salt: str | None,
    ) -> None:
        """Sends the main branch as one request. Our scheduler makes the second from `pair`."""
        params = SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            stop_token_ids=list(stops),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args=pair.as_extra_args(),
        )
        self._add(name, tokens_input(list(prompt), cache_salt=cache_salt), params)

    def call_workers(self, method: str, argument: object) -> Any:
        """Calls a method of our worker on every rank, and returns the first rank's result."""
        return self._wait(self.engine.collective_rpc(method, args=(argument,)))[0]

    def load(self, lora: Lora) -> None:
        """Loads an adapter."""
        self._wait(self.engine.add_lora(LoRARequest(lora.name, lora.number, lora.path)))

    def clear_prefixes(self) -> None:
        """Empties vLLM's prefix cache."""
        self._wait(self.engine.reset_prefix_cache())


class SteppedLink(Link):
    """Leads to an engine that `LLM` started, and steps it."""

    def _wait(self, call: Any) -> Any:
        return call

    def _add(self, name: str, prompt: Any, params: SamplingParams) -> None:
        self.engine.add_request(name, prompt, params)

    def abort(self, names: Sequence[str]) -> None:
        """Ends these requests."""
        self.engine.abort_request(list(names))

    def receive(self) -> list[Any]:
        """Runs one step of vLLM, and returns its outputs."""
        return list(self.engine.step())

    def close(self) -> None:
        """Stops vLLM's engine and its processes."""
        self.engine.engine_core.shutdown()


class ServedLink(Link):
    """Leads to the engine inside `vllm serve`. Use it from any thread but that of the server's event loop."""

    def __init__(self, engine: Any, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(engine)
        self._loop = loop
        self._outputs: SimpleQueue[Any] = SimpleQueue()

    def _wait(self, call: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def _add(self, name: str, prompt: Any, params: SamplingParams) -> None:
        async def add(engine: Any) -> None:
            tasks = await engine.get_supported_tasks()
            request = engine.input_processor.process_inputs(name, prompt, params, supported_tasks=tasks)
            engine.input_processor.assign_request_id(request)
            engine._run_output_handler()
            # Our own queue, because vLLM's merges outputs that wait, and would lose their reports.
            await engine._add_request(request, None, None, 0, self._outputs)

        self._wait(add(self.engine))

    def abort(self, names: Sequence[str]) -> None:
        """Ends these requests, on the server's event loop."""
        self._wait(self.engine.abort(names))

    def close(self) -> None:
        """The engine is the server's, and runs on."""

    def receive(self) -> list[Any]:
        """Waits briefly for an output, and returns all that have come."""
        outputs = []
        with suppress(Empty):
            outputs.append(self._outputs.get(timeout=POLL_SECONDS))
            while True:
                outputs.append(self._outputs.get_nowait())
        if self.engine.errored:
            raise self.engine.dead_error
        return [output for output in outputs if not isinstance(output, BaseException)]
