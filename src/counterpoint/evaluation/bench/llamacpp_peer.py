"""The peer of a GGUF model: llama.cpp's own plain decoding, with its default settings and its own sampler."""

import time
from typing import Any

import llama_cpp
import torch

from counterpoint.config import read_engine_config
from counterpoint.errors import GenerationError, InputError
from counterpoint.evaluation.bench.systems import Runtime, RuntimeConfig, Timing
from counterpoint.models.gguf import gguf_files
from counterpoint.request import Request, TokenPrompt
from counterpoint.runners.llamacpp.model import choose_gpu_layers
from counterpoint.runners.llamacpp.weights import Weights, take_error
from counterpoint.sequences import common_length


class LlamaCppRuntime(Runtime):
    """Answers one request at a time, and keeps the start that a prompt shares with the last one.

    Each request's prompt is a `TokenPrompt`, so that none of our code is in this runtime's time or memory.
    """

    def __init__(self, config: RuntimeConfig) -> None:
        gpu_layers = choose_gpu_layers(read_engine_config(vars(config.loading) | config.engine))
        self._weights = Weights(gguf_files(config.model, config.loading.revision), gpu_layers)
        self._sampler = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        steps = [llama_cpp.llama_sampler_init_greedy()]
        if config.temperature:
            steps = [
                llama_cpp.llama_sampler_init_temp(config.temperature),
                llama_cpp.llama_sampler_init_dist(0),
            ]
        for step in steps:
            llama_cpp.llama_sampler_chain_add(self._sampler, step)
        self._context: Any = None
        self._cached: list[int] = []

    def time(self, system: str, method: str, requests: list[Request], tokens: int, batch: int) -> Timing:
        """Make the context just large enough for the round, outside the timing, and time the round."""
        length = max(len(_tokens(request)) for request in requests) + tokens
        if length > self._weights.window:
            raise InputError("A prompt and its answer exceed the model's window. Lower --max-tokens.")
        if self._context is None or llama_cpp.llama_n_ctx(self._context) < length:
            self._open(length)
        return super().time(system, method, requests, tokens, batch)

    def clear_caches(self) -> None:
        """Forget the last prompt."""
        self._cached = []

    def write(
        self, system: str, method: str, requests: list[Request], tokens: int
    ) -> tuple[float, list[list[int]]]:
        """Decode one request. See `Runtime.write`."""
        (prompt,) = map(_tokens, requests)
        memory = llama_cpp.llama_get_memory(self._context)
        kept = min(common_length(self._cached, prompt), len(prompt) - 1)
        if not llama_cpp.llama_memory_seq_rm(memory, 0, kept, -1):  # a recurrent state
            llama_cpp.llama_memory_seq_rm(memory, 0, 0, -1)
            kept = 0
        self._cached = prompt
        written = [self._next_token(prompt[kept:])]
        first = time.perf_counter()
        while len(written) < tokens:
            written.append(self._next_token(written[-1:]))
        return first, [written]

    def _next_token(self, tokens: list[int]) -> int:
        most = llama_cpp.llama_n_batch(self._context)
        for start in range(0, len(tokens), most):
            part = tokens[start : start + most]
            array = (llama_cpp.llama_token * len(part))(*part)
            if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(array, len(part))):
                raise GenerationError(f"llama.cpp refused a pass: {take_error()}.")
        return int(llama_cpp.llama_sampler_sample(self._sampler, self._context, -1))

    def _open(self, length: int) -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(self._weights.pointer, settings)
        if not self._context:
            raise GenerationError(f"llama.cpp cannot make a context: {take_error()}.")


def _tokens(request: Request) -> list[int]:
    assert isinstance(request.prompt, TokenPrompt)
    return list(request.prompt.tokens)
