"""Turns a request into a job for the engine. Everything that can be refused is refused here."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from counterpoint.completion import Usage
from counterpoint.engine.beams import BeamSearch
from counterpoint.engine.decoding import Decoding
from counterpoint.engine.generation import Generation
from counterpoint.engine.grammar import Grammars
from counterpoint.engine.lane import Lane
from counterpoint.engine.lookahead import LookaheadSearch
from counterpoint.engine.scoring import Scoring
from counterpoint.engine.text import THINK_START, Phase, TokenTexts
from counterpoint.engine.transcript import Brief
from counterpoint.errors import InputError
from counterpoint.library import Library, Weights
from counterpoint.methods import AdaCAD, Branch, Method, Plain, Setting, parse_method
from counterpoint.methods.base import Lookahead
from counterpoint.models.budget import show_size
from counterpoint.options import DecodingOptions, check_combination, read_options
from counterpoint.prompts.builder import check_template_fields
from counterpoint.prompts.continuations import given_tokens, split_continuations
from counterpoint.prompts.fitting import Reader, fit_prompts
from counterpoint.prompts.templates import find_template
from counterpoint.request import Request, TokenQuery, is_list_of


@dataclass(frozen=True)
class Cast:
    """A request's method, and the weights that play each of its branches."""

    method: Method
    branches: Sequence[Branch]
    weights: Sequence[Weights]
    template_arguments: Mapping[str, Any]

    @property
    def readers(self) -> list[Reader]:
        return [
            Reader(branch, weights.builder, weights.model.name, weights.model.window)
            for branch, weights in zip(self.branches, self.weights, strict=True)
        ]


def choose_method(request: Request) -> Method:
    """Checks all that needs no model."""
    request.check()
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


class Planner:
    def __init__(self, library: Library, *, speculation: bool) -> None:
        self._speculation = speculation
        self._library = library
        self._main = library.main
        self._texts = TokenTexts(library.main.tokenizer)
        self.grammars = Grammars(library.main.tokenizer, library.main.vocabulary_size, library.main.eos)

    def decoding(self, request: Request, *, streamed: bool) -> Decoding:
        return self.samples(request, 1, streamed=streamed)[0]

    def samples(self, request: Request, count: int, *, streamed: bool, fill: bool = False) -> list[Decoding]:
        """With `fill`, `max_tokens` is lowered to what the KV budget holds, as it is to the window."""
        chosen = choose_method(request)
        options = read_options(request.options)
        check_options(chosen, options)
        for name in ("stop_token_ids", "logit_bias"):
            if (largest := max(getattr(options, name), default=0)) >= self._main.vocabulary_size:
                raise InputError(
                    f"{name} holds {largest}, but token ids end at {self._main.vocabulary_size - 1}."
                )
        cast = self._cast(request, chosen, options, scoring=False)
        # An encoder's prompt does not share its window with the answer.
        rooms = (0, 0) if self._main.has_encoder else (max(options.min_tokens, 1), options.max_tokens)
        least_room, wanted_room = rooms
        prompts = fit_prompts(
            request,
            cast.readers,
            cast.template_arguments,
            least_room=least_room,
            wanted_room=wanted_room if options.truncate else None,
        )
        lanes = self._lanes(cast, prompts.tokens)
        left = [
            weights.model.window - len(lane.tokens)
            for weights, lane in zip(cast.weights, lanes, strict=True)
            if weights.model.window
        ]
        max_tokens = min([options.max_tokens, *left])
        width = cast.method.width if isinstance(cast.method, Lookahead) else options.beams
        if fill:
            lengths, limit = range(1, max_tokens + 1), self._library.budget.limit
            fitting = bisect_right(lengths, limit, key=lambda new: _memory(lanes, new, width - 1))
            max_tokens = max(fitting, 1)
        self._check_memory(lanes, max_tokens, forks=width - 1 if max_tokens > 1 else 0)

        chat = self._library.builder.is_chat(request)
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
        )
        kind = (
            LookaheadSearch if isinstance(cast.method, Lookahead) else BeamSearch if width > 1 else Generation
        )
        grammar = self.grammars.compile(options.response_format, phase) if options.has_grammar else None
        return [
            kind(
                self._lanes(cast, prompts.tokens),
                replace(brief, sample_index=index, grammar=grammar and grammar.fork()),
            )
            for index in range(count)
        ]

    def prepare(self, method: Method) -> int | None:
        cast = self._cast(Request(prompt="", contrast_prompt=""), method, DecodingOptions(), scoring=False)
        return min((reader.window for reader in cast.readers if reader.window), default=None)

    def scoring(
        self, request: Request, continuations: Sequence[str] | TokenQuery, mask_floor: float | None
    ) -> Scoring:
        chosen = choose_method(request)
        check_scores(chosen)
        if unused := sorted(request.options.keys() - {"truncate", "chat_template_kwargs"}):
            raise InputError(f"{unused[0]} applies to generation, not to scoring. Leave it out.")
        if not (isinstance(continuations, TokenQuery) or is_list_of(continuations, str)):
            raise InputError('The continuations must be a list of strings, such as [" yes", " no"].')
        if mask_floor is not None and not (
            isinstance(mask_floor, int | float) and -math.inf < mask_floor <= 0
        ):
            raise InputError(f"mask_floor cannot be {mask_floor!r}. Give a log-probability, such as -20.")
        options = read_options(request.options)
        cast = self._cast(request, chosen, options, scoring=True)
        if isinstance(continuations, TokenQuery):
            prompts, targets = given_tokens(request, cast.readers, continuations, self._main.has_encoder)
        else:
            prompts, targets = split_continuations(
                request,
                cast.readers,
                cast.template_arguments,
                continuations,
                truncate=options.truncate,
                has_encoder=self._main.has_encoder,
            )
        lanes = self._lanes(cast, prompts)
        for tokens in targets:
            self._check_tokens(tokens, self._main.vocabulary_size, self._main.name)
        self._check_memory(lanes, max(map(len, targets), default=0))
        return Scoring(
            lanes, cast.method, targets, vocabulary_size=self._main.vocabulary_size, mask_floor=mask_floor
        )

    def _cast(self, request: Request, method: Method, options: DecodingOptions, *, scoring: bool) -> Cast:
        main = self._main
        setting = Setting(
            layers=main.layers,
            tied_embeddings=main.tied_embeddings,
            serves_adapter=main.serves_adapter,
            summary=find_template(request.template).summary,
            scoring=scoring,
        )
        method = method.prepare(setting)
        branches = method.branches()
        _check_has_context(method, branches, request)
        if isinstance(method, Lookahead) or any(branch.exits for branch in branches):
            main.check_hidden_states(method.name, through_head=not isinstance(method, Lookahead))
        if any(branch.borrows_cache for branch in branches) and not main.runner.lends_caches:
            raise InputError(
                f"{method} shares a cache, which needs the packed runner. This model is on the "
                f"{main.runner.name} runner: {main.runner.reason}. Use cache=own."
            )
        if options.chat_template_kwargs and not self._library.builder.is_chat(request):
            raise InputError("chat_template_kwargs is set, but this request uses no chat template. Drop it.")
        # Reasoning quotes the context, and the context-free branch would then read it too.
        thinking = {"enable_thinking": False} if needs_context(branches) else {}
        weights = [self._library.weights(branch) for branch in branches]
        return Cast(method, branches, weights, thinking | options.chat_template_kwargs)

    def _lanes(self, cast: Cast, prompts: Sequence[list[int]]) -> list[Lane]:
        lanes: list[Lane] = []
        for branch, weights, prompt in zip(cast.branches, cast.weights, prompts, strict=True):
            model = weights.model
            self._check_tokens(prompt, model.embedding_rows, model.name)
            tokens, source = (model.decoder_start, prompt) if model.has_encoder else (list(prompt), [])
            lender = lanes[0] if branch.borrows_cache else None
            lanes.append(Lane(model.runner, tokens, weights.variant, branch.exits, source, lender=lender))
        return lanes

    def _check_tokens(self, tokens: Sequence[int], known: int, model_name: str) -> None:
        if (largest := max(tokens, default=0)) >= known:
            raise InputError(
                f"The text holds the token {self._texts.name(largest)!r} ({largest}), for which {model_name} "
                "has no weights. Remove it, or use the model's own tokenizer."
            )

    def _check_memory(self, lanes: Sequence[Lane], new_tokens: int, forks: int = 0) -> None:
        if (needed := _memory(lanes, new_tokens, forks)) > self._library.budget.limit:
            raise InputError(
                f"This request needs {show_size(needed)} of KV memory, and the budget is "
                f"{show_size(self._library.budget.limit)}. Raise --kv-memory (kv_memory in Python), "
                "shorten the prompt, or ask for fewer tokens, beams or candidates."
            )


def _memory(lanes: Sequence[Lane], new_tokens: int, forks: int) -> int:
    """Counts the least that forks take. How far they part is known only as they run."""
    needed = 0
    for lane in (lane for lane in lanes if not lane.lender):
        runner, length = lane.runner, len(lane.source) + len(lane.tokens) + new_tokens
        needed += runner.cache_bytes(length) + forks * runner.cache_bytes(
            1 if runner.forks_freely else length
        )
    return needed
