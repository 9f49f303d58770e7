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
from counterpoint.request import Request
from counterpoint.runners.transformers.stock import CACHE_ARGUMENTS

LOOKUP_TOKENS = 3


@dataclass(frozen=True)
class Setup:
    model: str
    loading: LoadSettings
    engine: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `LLM`."""
    method_files: Sequence[str] = ()
    temperature: float = 0.0


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_token_seconds: float
    """For the first request."""
    token_ids: list[list[int]]


class Side(ABC):
    @abstractmethod
    def write(
        self, system: str, method: str, requests: list[Request], tokens: int
    ) -> tuple[float, list[list[int]]]:
        """Runs the requests at once. Returns when the first token came, and all the tokens."""

    @abstractmethod
    def forget(self) -> None:
        """Drops whatever an earlier round cached."""

    def time(self, system: str, method: str, requests: list[Request], tokens: int, batch: int) -> Timing:
        self.forget()
        start = time.perf_counter()
        batches = [requests[index : index + batch] for index in range(0, len(requests), batch)]
        results = [self.write(system, method, own, tokens) for own in batches]
        seconds = time.perf_counter() - start
        token_ids = [ids for _, own in results for ids in own]
        if (written := min(map(len, token_ids))) < tokens:
            raise InputError(
                f"The model's window ended after {written} of {tokens} tokens. Lower --max-tokens."
            )
        return Timing(seconds, results[0][0] - start, token_ids)


class Ours(Side):
    def __init__(self, setup: Setup) -> None:
        for path in setup.method_files:
            load_methods(path)
        self._temperature = setup.temperature
        self.llm = LLM(setup.model, **vars(setup.loading), **setup.engine)

    def forget(self) -> None:
        self.llm.clear_prefixes()

    def write(
        self, system: str, method: str, requests: list[Request], tokens: int
    ) -> tuple[float, list[list[int]]]:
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
        return first, [
            piece.completion.token_ids for stream in streams for piece in stream if piece.completion
        ]


def method_of_peer(peer: str, methods: Sequence[Method]) -> Method:
    """What a transformers peer computes. It takes its options from the first such method being timed."""
    if peer == "guidance":
        return CAD(alpha=next((method.alpha for method in methods if isinstance(method, CAD)), 0.5))
    if peer != "two-model":
        return Plain()
    for method in methods:
        if isinstance(method, CD):
            return replace(method, amateur_window=None, beta=None)
    raise InputError("The two-model peer needs an amateur. Add --method cd:amateur=MODEL.")


class Transformers(Side):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        name = locate(setup.model)
        self._model: Any = load_model(name, setup.loading)
        self._builder = PromptBuilder(load_tokenizer(name, setup.loading), name)
        self._amateur: Any = None

    def forget(self) -> None:
        """It keeps nothing."""

    @torch.inference_mode()
    def write(
        self, system: str, method: str, requests: list[Request], tokens: int
    ) -> tuple[float, list[list[int]]]:
        prompts = [self._prompt(request, with_context=True) for request in requests]
        longest = max(map(len, prompts))
        ids, mask = (
            torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=self._model.device)
            for rows in (prompts, [[1] * len(prompt) for prompt in prompts])
        )
        clock = FirstToken()
        settings: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
        if self._setup.temperature:
            settings |= {"do_sample": True, "temperature": self._setup.temperature, "top_k": 0, "top_p": 1.0}
        chosen = parse_method(method)
        if system == "prompt-lookup":
            settings["prompt_lookup_num_tokens"] = LOOKUP_TOKENS
        if isinstance(chosen, CAD):
            bare = ids.new_tensor([self._prompt(requests[0], with_context=False)])
            settings |= {"guidance_scale": 1 + chosen.alpha, "negative_prompt_ids": bare}
        if isinstance(chosen, CD):
            if self._amateur is None:
                self._amateur = load_model(
                    locate(chosen.amateur), replace(self._setup.loading, revision=None)
                )
            settings["logits_processor"] = LogitsProcessorList([AmateurContrast(self._amateur, chosen)])
        output = self._model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=tokens,
            eos_token_id=None,
            pad_token_id=0,
            stopping_criteria=StoppingCriteriaList([clock]),
            **settings,
        )
        start = 1 if self._model.config.is_encoder_decoder else longest
        return clock.time, output[:, start : start + tokens].tolist()

    def _prompt(self, request: Request, *, with_context: bool) -> list[int]:
        if request.prompt is not None:
            text = request.prompt if with_context else request.contrast_prompt or ""
        else:
            context = request.context_text if with_context else ""
            text = self._builder.text(request, context, request.chat_template_kwargs or {})
        return self._builder.tokens(request, text)


class FirstToken(StoppingCriteria):
    time = 0.0

    def __call__(self, input_ids: Tensor, scores: Any, **unused: Any) -> Any:
        if not self.time:
            input_ids[0, -1].item()  # waits for an accelerator
            self.time = time.perf_counter()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class AmateurContrast(LogitsProcessor):
    """Contrastive Decoding as people write it: one cached step of the amateur after each of the expert's."""

    def __init__(self, amateur: Any, method: CD) -> None:
        self._amateur, self._method = amateur, method
        self._cache: dict[str, Any] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        new = input_ids[:, -1:] if self._cache else input_ids
        output = self._amateur(input_ids=new, use_cache=True, logits_to_keep=1, **self._cache)
        self._cache = next({name: output[name]} for name in CACHE_ARGUMENTS if name in output)
        expert = scores.log_softmax(-1)
        amateur = (output.logits[:, -1].float() / self._method.amateur_temperature).log_softmax(-1)
        unlikely = expert.exp() < self._method.plausibility * expert.exp().amax(-1, keepdim=True)
        shared = min(expert.shape[1], amateur.shape[1])
        return (expert[:, :shared] - amateur[:, :shared]).masked_fill(unlikely[:, :shared], -torch.inf)
