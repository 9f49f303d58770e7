"""Counterpoint and its peers, each writing a fixed number of tokens for the same prompts."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from counterpoint.errors import InputError
from counterpoint.llm import LLM
from counterpoint.methods import CAD, CD, Method, Plain, load_methods, parse_method
from counterpoint.models.hub import locate
from counterpoint.models.loading import LoadSettings, load_model, load_tokenizer
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.prompts.context import RequestContext
from counterpoint.request import Request
from counterpoint.runners.transformers.base import CACHE_ARGUMENTS

LOOKUP_TOKENS = 3


@dataclass(frozen=True)
class RuntimeConfig:
    """The model that every runtime loads, and the temperature at which all of them decode."""

    model: str
    loading: LoadSettings
    engine: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `LLM`."""
    method_files: Sequence[str] = ()
    temperature: float = 0.0


@dataclass(frozen=True)
class Timing:
    """How long one round took, and the tokens that each of its requests got."""

    seconds: float
    first_token_seconds: float
    """For the first request."""
    token_ids: list[list[int]]


class Runtime(ABC):
    """A loaded model in Counterpoint or in a peer, which can be timed."""

    @abstractmethod
    def write(
        self, system: str, method: str, requests: list[Request], tokens: int
    ) -> tuple[float, list[list[int]]]:
        """Write `tokens` tokens for all the requests at once, as the peer named `system` or by `method`.

        Returns the clock's time at the first token, and each request's tokens.
        """

    @abstractmethod
    def clear_caches(self) -> None:
        """Drop whatever an earlier round cached."""

    def time(self, system: str, method: str, requests: list[Request], tokens: int, batch: int) -> Timing:
        """Time `write` on one round's requests, `batch` at once, starting with empty caches."""
        self.clear_caches()
        first_tokens, token_ids = [], []
        start = time.perf_counter()
        for index in range(0, len(requests), batch):
            first_token, written = self.write(system, method, requests[index : index + batch], tokens)
            first_tokens.append(first_token)
            token_ids += written
        seconds = time.perf_counter() - start
        fewest = min(map(len, token_ids))
        if fewest < tokens:
            raise InputError(
                f"The model's window ended after {fewest} of {tokens} tokens. Lower --max-tokens."
            )
        return Timing(seconds, first_tokens[0] - start, token_ids)


class CounterpointRuntime(Runtime):
    """Our engine, through `LLM.stream`."""

    def __init__(self, config: RuntimeConfig) -> None:
        for path in config.method_files:
            load_methods(path)
        self._temperature = config.temperature
        self.llm = LLM(config.model, **vars(config.loading), **config.engine)

    def clear_caches(self) -> None:
        """Drop the cached prefixes."""
        self.llm.clear_prefixes()

    def write(
        self, system: str, method: str, requests: list[Request], tokens: int
    ) -> tuple[float, list[list[int]]]:
        """Stream all the requests by `method`. See `Runtime.write`."""
        streams = [
            self.llm.stream(
                request,
                method=method,
                max_tokens=tokens,
                ignore_eos=True,
                temperature=self._temperature,
                seed=seed,
            )
            for seed, request in enumerate(requests)
        ]
        next(streams[0])
        first = time.perf_counter()
        token_ids = []
        for stream in streams:
            token_ids += [piece.completion.token_ids for piece in stream if piece.completion]
        return first, token_ids


def method_of_peer(peer: str, methods: Sequence[Method]) -> Method:
    """Return what a peer computes, with the options of the first such method being timed."""
    if peer == "guidance":
        alphas = [method.alpha for method in methods if isinstance(method, CAD)]
        return CAD(alpha=alphas[0] if alphas else 0.5)
    if peer != "two-model":
        return Plain()
    for method in methods:
        if isinstance(method, CD):
            if method.beta is None:
                return method
            window, temperature = method.amateur_window or "all", method.amateur_temperature or 1.0
            return replace(method, beta=None, amateur_window=window, amateur_temperature=temperature)
    raise InputError("The two-model peer needs an amateur. Add --method cd:amateur=MODEL.")


def prompt_tokens(builder: PromptBuilder, request: Request, *, with_context: bool) -> list[int]:
    """Return the tokens of a request's prompt, as a peer reads it."""
    if request.prompt is not None:
        text = request.prompt if with_context else request.contrast_prompt or ""
    else:
        source = RequestContext(request)
        text = builder.write(
            source, source.text() if with_context else "", request.chat_template_kwargs or {}
        )
    return builder.tokens(request, text)


class TransformersRuntime(Runtime):
    """transformers' `generate`, with the settings that each peer adds to it."""

    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config
        name = locate(config.model)
        self._model: Any = load_model(name, config.loading)
        tokenizer = load_tokenizer(name, config.loading)
        self._builder = PromptBuilder(tokenizer, name, self._model.config.is_encoder_decoder)
        self._amateur: Any = None

    def clear_caches(self) -> None:
        """Do nothing, as `generate` keeps no cache between calls."""

    @torch.inference_mode()
    def write(
        self, system: str, method: str, requests: list[Request], tokens: int
    ) -> tuple[float, list[list[int]]]:
        """Call `generate` on one left-padded batch. See `Runtime.write`."""
        prompts = [prompt_tokens(self._builder, request, with_context=True) for request in requests]
        longest = max(map(len, prompts))
        ids = self._tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        mask = self._tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        clock = _FirstTokenClock()
        output = self._model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=tokens,
            eos_token_id=None,
            pad_token_id=0,
            stopping_criteria=StoppingCriteriaList([clock]),
            **self._settings(system, parse_method(method), requests[0]),
        )
        start = 1 if self._model.config.is_encoder_decoder else longest
        return clock.time, output[:, start : start + tokens].tolist()

    def _settings(self, peer: str, method: Method, request: Request) -> dict[str, Any]:
        """The arguments that make `generate` that peer. A peer that contrasts has only one request."""
        settings: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
        if self._config.temperature:
            settings |= {"do_sample": True, "temperature": self._config.temperature, "top_k": 0, "top_p": 1.0}
        if peer == "prompt-lookup":
            settings["prompt_lookup_num_tokens"] = LOOKUP_TOKENS
        if isinstance(method, CAD):
            bare = self._tensor([prompt_tokens(self._builder, request, with_context=False)])
            settings |= {"guidance_scale": 1 + method.alpha, "negative_prompt_ids": bare}
        if isinstance(method, CD):
            if self._amateur is None:
                self._amateur = load_model(
                    locate(method.amateur), replace(self._config.loading, revision=None)
                )
            settings["logits_processor"] = LogitsProcessorList([_AmateurContrast(self._amateur, method)])
        return settings

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, device=self._model.device)


class _FirstTokenClock(StoppingCriteria):
    """Notes when the first token is written, and never stops the text."""

    time = 0.0

    def __call__(self, input_ids: Tensor, scores: Any, **unused: Any) -> Any:
        if not self.time:
            input_ids[0, -1].item()  # waits for an accelerator
            self.time = time.perf_counter()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class _AmateurContrast(LogitsProcessor):
    """Contrastive Decoding as people write it: one cached step of the amateur after each of the expert's."""

    def __init__(self, amateur: Any, method: CD) -> None:
        self._amateur, self._plausibility = amateur, method.plausibility or 0
        self._temperature = method.amateur_temperature or 0.5
        self._window = method.branches()[1].window or 0
        self._cache: dict[str, Any] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        new = input_ids[:, -1:] if self._cache else input_ids[:, -self._window :]
        output = self._amateur(input_ids=new, use_cache=True, logits_to_keep=1, **self._cache)
        self._cache = next({name: output[name]} for name in CACHE_ARGUMENTS if name in output)
        expert = scores.log_softmax(-1)
        amateur = (output.logits[:, -1].float() / self._temperature).log_softmax(-1)
        unlikely = expert.exp() < self._plausibility * expert.exp().amax(-1, keepdim=True)
        shared = min(expert.shape[1], amateur.shape[1])
        return (expert[:, :shared] - amateur[:, :shared]).masked_fill(unlikely[:, :shared], -torch.inf)
