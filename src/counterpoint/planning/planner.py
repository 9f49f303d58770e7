"""Turns a request into a job for the engine. Everything that can be refused is refused here."""

import secrets
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic

from counterpoint.completion import Usage
from counterpoint.engine.jobs.score import Scoring
from counterpoint.errors import InputError, PromptTooLongError
from counterpoint.methods import AdaCAD, Branch, Method, Plain, Setting, parse_method
from counterpoint.methods.base import Lookahead, prepare_method
from counterpoint.options import (
    CHAT_MAX_TOKENS,
    DEFAULT_MAX_TOKENS,
    DecodingOptions,
    check_combination,
    read_options,
)
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.handle import Writing
from counterpoint.output.reasoning import THINK_START, Phase
from counterpoint.output.transcript import Brief
from counterpoint.planning.store import Library, M, V, Weights
from counterpoint.prompts.builder import check_template_fields
from counterpoint.prompts.fitting import BranchPrompter, fit_prompts
from counterpoint.prompts.omissions import check_citable, omissions
from counterpoint.prompts.templates import find_template
from counterpoint.request import PRIVATE, PrivateSalt, Request, TokenQuery
from counterpoint.runners.budget import show_size
from counterpoint.sampling.grammar import Grammars

Prompts = Sequence[list[int]]
"""One for each branch."""


@dataclass(frozen=True)
class Cast(Generic[M, V]):
    """A request's method, and the weights that play each of its branches."""

    method: Method
    branches: Sequence[Branch]
    weights: Sequence[Weights[M, V]]
    template_arguments: Mapping[str, Any]
    cache_salt: str | None

    @property
    def readers(self) -> list[BranchPrompter]:
        return [
            BranchPrompter(branch, weights.builder, weights.model.name, weights.model.window)
            for branch, weights in zip(self.branches, self.weights, strict=True)
        ]


def choose_method(request: Request) -> Method:
    """Checks all that needs no model."""
    request.check()
    if request.cite:
        check_citable(request)
    if request.prompt is None and request.messages is None:
        check_template_fields(request, find_template(request.template))
    if request.method is None:
        return AdaCAD() if request.has_context else Plain()
    return parse_method(request.method)


def outline_branches(method: Method) -> tuple[Branch, ...]:
    """A method's branches on a model that every method accepts, to see what they name before any loads."""
    return method.prepare(Setting(layers=1024, serves_adapter=True)).branches()


def needs_context(branches: Sequence[Branch]) -> bool:
    return any(branch.context is not True for branch in branches)


def check_request(request: Request) -> Method:
    """Refuses what no model could run."""
    method = choose_method(request)
    check_options(method, read_options(request.options))
    _check_has_context(method, outline_branches(method), request)
    return method


def _check_has_context(method: Method, branches: Sequence[Branch], request: Request) -> None:
    if needs_context(branches) and not request.has_context:
        raise InputError(
            f"{method.name} contrasts a prompt with and without its context, and this request has no "
            "context. Give a context or a contrast_prompt, or use plain."
        )


def check_scores(method: Method) -> None:
    if isinstance(method, Lookahead):
        raise InputError(f"{method.name} gives no scores, so it cannot score text. Use another method.")


def check_options(method: Method, options: DecodingOptions) -> None:
    check_combination(options)
    if isinstance(method, Lookahead):
        if options.temperature > 0:
            raise InputError(f"{method.name} is deterministic, so it cannot sample. Set temperature to 0.")
        if options.beams > 1 or options.logprobs is not None:
            raise InputError(f"{method.name} gives no scores, so it takes neither beams nor logprobs.")


class Planner(ABC, Generic[M, V]):
    def __init__(self, library: Library[M, V], *, speculation: bool) -> None:
        self._speculation = speculation
        self._library = library
        self._main = library.main
        self._texts = TokenTexts(library.main.tokenizer)
        self.grammars = Grammars(library.main.tokenizer, library.main.vocabulary_size, library.main.eos)

    def decoding(self, request: Request, *, streamed: bool) -> Writing:
        return self.samples(request, 1, streamed=streamed)[0]

    def samples(
        self,
        request: Request,
        count: int,
        *,
        streamed: bool,
        fill: bool = False,
        fill_up_to: int | None = None,
    ) -> list[Writing]:
        chosen = choose_method(request)
        options = read_options(request.options)
        check_options(chosen, options)
        for name in ("stop_token_ids", "logit_bias"):
            if (largest := max(getattr(options, name), default=0)) >= self._main.vocabulary_size:
                raise InputError(
                    f"{name} holds {largest}, but token ids end at {self._main.vocabulary_size - 1}."
                )
        cast = self._cast(request, chosen, options, scoring=False)
        chat = self._library.builder.is_chat(request)
        if fill_up_to is None and chat and not options.ignore_eos:
            fill_up_to = CHAT_MAX_TOKENS
        limit = wanted = options.max_tokens or max(DEFAULT_MAX_TOKENS, options.min_tokens)
        if options.max_tokens is None and fill_up_to:
            fill, limit = True, max(fill_up_to, options.min_tokens)
        # An encoder's prompt does not share its window with the answer.
        rooms = (0, 0) if self._main.has_encoder else (max(options.min_tokens, 1), min(wanted, limit))
        least_room, wanted_room = rooms
        prompts = fit_prompts(
            request,
            cast.readers,
            cast.template_arguments,
            least_room=least_room,
            wanted_room=wanted_room if options.truncate else None,
        )
        self._check_prompts(cast, prompts.tokens)
        left = [
            model.window - len(model.decoder_start if model.has_encoder else prompt)
            for model, prompt in zip((own.model for own in cast.weights), prompts.tokens, strict=True)
            if model.window
        ]
        max_tokens = min([limit, *left])
        width = cast.method.width if isinstance(cast.method, Lookahead) else options.beams
        if fill:
            needed = partial(self._memory, cast, prompts.tokens, forks=width - 1)
            max_tokens = max(
                bisect_right(range(1, max_tokens + 1), self.memory_limit, key=needed), options.min_tokens, 1
            )
        self._check_memory(cast, prompts.tokens, max_tokens, forks=width - 1 if max_tokens > 1 else 0)

        phase: Phase = "answering"
        if chat and self._library.builder.can_think:
            phase = "thinking" if prompts.texts[0].rstrip().endswith(THINK_START) else "undecided"
        brief = Brief(
            method=cast.method,
            options=options,
            max_tokens=max_tokens,
            eos=self._main.eos,
            vocabulary_size=self._main.vocabulary_size,
            texts=self._texts,
            continues_text=not chat and not self._main.has_encoder,
            phase=phase,
            usage=Usage(prompt_tokens=len(prompts.tokens[0]), truncated_tokens=prompts.truncated_tokens),
            streamed=streamed,
            speculation=self._speculation,
            decoder_start=self._main.decoder_start if self._main.has_encoder else (),
        )
        if options.cite:
            reader, read = cast.readers[0], prompts.context_characters
            omitted = omissions(request, reader, cast.template_arguments, options.cite, read)
            brief = replace(brief, omissions=omitted)
        grammar = self.grammars.compile(options.response_format, phase) if options.has_grammar else None
        briefs = (replace(brief, sample_index=i, grammar=grammar and grammar.fork()) for i in range(count))
        return [self._job(cast, prompts.tokens, own) for own in briefs]

    def prepare(self, method: Method) -> int | None:
        cast = self._cast(Request(prompt="", contrast_prompt=""), method, DecodingOptions(), scoring=False)
        return min((reader.window for reader in cast.readers if reader.window), default=None)

    @abstractmethod
    def scoring(
        self, request: Request, continuations: Sequence[str] | TokenQuery, mask_floor: float | None
    ) -> Scoring: ...

    @property
    @abstractmethod
    def memory_limit(self) -> float: ...

    @abstractmethod
    def _memory(self, cast: Cast[M, V], prompts: Prompts, new_tokens: int, forks: int) -> int: ...

    @abstractmethod
    def _check_runs(self, method: Method, branches: Sequence[Branch], options: DecodingOptions) -> None:
        """Refuses what this backend cannot do."""

    @abstractmethod
    def _job(self, cast: Cast[M, V], prompts: Prompts, brief: Brief) -> Writing: ...

    def _cast(
        self, request: Request, method: Method, options: DecodingOptions, *, scoring: bool
    ) -> Cast[M, V]:
        main = self._main
        setting = Setting(
            layers=main.layers,
            tied_embeddings=main.tied_embeddings,
            serves_adapter=main.serves_adapter,
            summary=find_template(request.template).summary,
            scoring=scoring,
            sampling=options.temperature > 0,
        )
        method = prepare_method(method, setting)
        branches = method.branches()
        _check_has_context(method, branches, request)
        self._check_runs(method, branches, options)
        if options.chat_template_kwargs and not self._library.builder.is_chat(request):
            raise InputError("chat_template_kwargs is set, but this request uses no chat template. Drop it.")
        # Reasoning quotes the context, and a prompt without the context would then have it too.
        thinking = {"enable_thinking": False} if needs_context(branches) or options.cite else {}
        weights = [self._library.weights(branch) for branch in branches]
        salt = PrivateSalt(secrets.token_hex(16)) if request.cache_salt == PRIVATE else request.cache_salt
        return Cast(method, branches, weights, thinking | options.chat_template_kwargs, salt)

    def _check_prompts(self, cast: Cast[M, V], prompts: Prompts) -> None:
        for weights, prompt in zip(cast.weights, prompts, strict=True):
            self._check_tokens(prompt, weights.model.embedding_rows, weights.model.name)

    def _check_tokens(self, tokens: Sequence[int], known: int, model_name: str) -> None:
        if (largest := max(tokens, default=0)) >= known:
            raise InputError(
                f"The text holds the token {self._texts.name(largest)!r} ({largest}), for which {model_name} "
                "has no weights. Remove it, or use the model's own tokenizer."
            )

    def _check_memory(self, cast: Cast[M, V], prompts: Prompts, new_tokens: int, forks: int = 0) -> None:
        if (needed := self._memory(cast, prompts, new_tokens, forks)) > self.memory_limit:
            raise PromptTooLongError(
                f"This request needs {show_size(needed)} of KV memory, and the budget is "
                f"{show_size(self.memory_limit)}. Raise --kv-memory (kv_memory in Python), "
                "shorten the prompt, or ask for fewer tokens, beams or candidates."
            )
