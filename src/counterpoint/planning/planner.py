"""Turns a request into a plan. Whatever can be refused is refused here, before the engine does any work."""

import math
import secrets
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from counterpoint.completion import Usage
from counterpoint.errors import InputError, PromptTooLongError
from counterpoint.methods import Asked, Branch, Method, Setting
from counterpoint.methods.base import Lookahead, prepare_method
from counterpoint.models.base import Model
from counterpoint.options import CHAT_MAX_TOKENS, DEFAULT_MAX_TOKENS, DecodingOptions, read_options
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.spec import GenerationSpec
from counterpoint.planning.checks import (
    check_has_context,
    check_options,
    check_scores,
    choose_method,
    needs_context,
    note_on_unmarked_documents,
)
from counterpoint.planning.plan import GenerationPlan, Plan, ScoringPlan
from counterpoint.planning.store import ModelStore
from counterpoint.prompts.builder import ANSWER_FOLLOWS
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.continuations import given_tokens, split_continuations
from counterpoint.prompts.fitting import fit_prompts
from counterpoint.prompts.omissions import omissions
from counterpoint.prompts.reasoning_formats import Phase
from counterpoint.prompts.selection import with_documents_read, with_passages_picked
from counterpoint.prompts.templates import find_template
from counterpoint.prompts.wording import worded_for_its_script
from counterpoint.request import PRIVATE, Request, TokenQuery, is_list_of
from counterpoint.runners.budget import show_size
from counterpoint.sampling.grammar import Grammars
from counterpoint.sampling.sampler import Sampler


class BackendCapabilities(ABC):
    """What the planner asks of a backend."""

    main: Model
    """The model that the user loaded."""

    @property
    @abstractmethod
    def kv_limit(self) -> float:
        """The KV budget, in bytes."""

    @abstractmethod
    def second_model(self, name: str) -> Model:
        """The model of that name, such as an amateur, which is loaded on first use."""

    @abstractmethod
    def kv_bytes_needed(self, plan: Plan, new_tokens: int, forks: int) -> int:
        """The least KV memory that a plan takes alone, with `forks` beams or candidates beside the first."""

    @abstractmethod
    def check_supported(
        self, method: Method, branches: Sequence[Branch], options: DecodingOptions, scoring: bool
    ) -> None:
        """Raises `InputError` for whatever this backend cannot run."""


class Planner:
    """Settles a request's method, weights, prompts and length, for any backend."""

    def __init__(self, backend: BackendCapabilities) -> None:
        self._backend = backend
        self._info = backend.main.info
        self._store = ModelStore(backend.main, backend.second_model)
        self._grammars = Grammars(backend.main.tokenizer, self._info.vocabulary_size, self._info.eos)
        self._texts = TokenTexts(backend.main.tokenizer)

    def prepare(self, method: Method) -> int | None:
        """Loads what a method names, and returns the smallest window among its branches."""
        request = Request(prompt="", contrast_prompt="")
        plan = self._choose_weights(request, method, DecodingOptions(), scoring=False)
        return min(filter(None, (branch.model.info.window for branch in plan.branches)), default=None)

    def plan_generation(
        self, request: Request, samples: int = 1, fill_up_to: int | None = None
    ) -> list[GenerationPlan]:
        """Plans that many answers to one request. `fill_up_to` is as in `LLM.astream_samples`."""
        request = with_documents_read(request)
        method = choose_method(request)
        options = read_options(request.options)
        request, notes = with_passages_picked(request, options.retrieve)
        notes += note_on_unmarked_documents(request)
        check_options(method, options)
        self._check_token_options(options)
        plan = self._choose_weights(request, method, options, scoring=False)

        is_chat = self._store.main_builder.is_chat(request)
        if fill_up_to is None and is_chat and not options.ignore_eos:
            fill_up_to = CHAT_MAX_TOKENS
        least_room, wanted_room = self._room_for_answer(options, fill_up_to)
        template_arguments = _template_arguments(plan, options)
        has_our_wording = is_chat and not self._store.main_builder.places_documents(request)
        worded = worded_for_its_script(request) if has_our_wording else request
        prompts = fit_prompts(
            worded,
            plan.prompters,
            template_arguments,
            least_room=least_room,
            wanted_room=wanted_room if options.truncate else None,
        )
        plan = self._with_prompts(plan, prompts.tokens)
        max_tokens = self._max_tokens(plan, options, fill_up_to)

        continues_turn = bool(template_arguments.get("continue_final_message"))
        omitted = None
        if options.cite and prompts.context_characters:
            main = plan.branches[0].prompter
            omitted = omissions(worded, main, template_arguments, options.cite, prompts.context_characters)
        spec = GenerationSpec(
            method=plan.method,
            options=options,
            max_tokens=max_tokens,
            model=self._info,
            texts=self._texts,
            prompt=tuple(prompts.tokens[0]),
            asked=self._asked(request),
            continues_text=(continues_turn or not is_chat) and not self._info.has_encoder,
            phase=self._first_phase(prompts.texts[0]) if is_chat else "answering",
            usage=Usage(prompt_tokens=len(prompts.tokens[0]), truncated_tokens=prompts.truncated_tokens),
            notes=(*notes, *prompts.notes),
            omissions=omitted,
            thinking_is_off=template_arguments.get("enable_thinking") is False,
        )
        samplers = self._samplers(plan, spec, samples)
        return [
            GenerationPlan(plan, spec, sampler, request, prompts.context_characters) for sampler in samplers
        ]

    def plan_scoring(
        self, request: Request, continuations: Sequence[str] | TokenQuery, mask_floor: float | None
    ) -> ScoringPlan:
        """Plans the scoring of continuations after a request's prompt."""
        request = with_documents_read(request)
        method = choose_method(request, scoring=True)
        check_scores(method)
        _check_scoring_arguments(request, continuations, mask_floor)
        options = read_options(request.options)
        request, _ = with_passages_picked(request, options.retrieve)
        plan = self._choose_weights(request, method, options, scoring=True)
        if isinstance(continuations, TokenQuery):
            prompts, targets = given_tokens(request, plan.prompters, continuations, self._info.has_encoder)
        else:
            prompts, targets = split_continuations(
                request,
                plan.prompters,
                _template_arguments(plan, options) | ANSWER_FOLLOWS,
                continuations,
                truncate=options.truncate,
                has_encoder=self._info.has_encoder,
            )
        plan = self._with_prompts(plan, prompts)
        for tokens in targets:
            self._check_tokens(tokens, self._info.vocabulary_size, self._info.name)
        self._check_memory(plan, max(map(len, targets), default=0), forks=0)
        return ScoringPlan(plan, targets, mask_floor, self._texts, self._asked(request))

    def _choose_weights(
        self, request: Request, method: Method, options: DecodingOptions, *, scoring: bool
    ) -> Plan:
        """A plan that has no prompts yet."""
        setting = Setting(
            layers=self._info.layers,
            tied_embeddings=self._info.tied_embeddings,
            serves_adapter=self._info.serves_adapter,
            summary=find_template(request.template).summary,
            scoring=scoring,
            sampling=options.temperature > 0,
        )
        method = prepare_method(method, setting)
        branches = method.branches()
        check_has_context(method, branches, request)
        self._backend.check_supported(method, branches, options, scoring)
        if options.chat_template_kwargs and not self._store.main_builder.is_chat(request):
            raise InputError("chat_template_kwargs is set, but this request uses no chat template. Drop it.")
        return Plan(method, [self._store.resolve(branch) for branch in branches], *cache_scope(request))

    def _asked(self, request: Request) -> Asked:
        template = find_template(request.template)
        question = RequestContext(request).question or request.contrast_prompt or template.without_context
        return Asked(question, self._store.main_builder.is_chat(request), template.summary)

    def _room_for_answer(self, options: DecodingOptions, fill_up_to: int | None) -> tuple[int, int]:
        """How many tokens of the window a prompt must leave free, and how many `truncate` makes it leave."""
        if self._info.has_encoder:  # its prompt does not share a window with the answer
            return 0, 0
        # Room for an open-ended answer would cost half the window, even of a context that fits.
        usual = min(DEFAULT_MAX_TOKENS, fill_up_to or DEFAULT_MAX_TOKENS)
        return max(options.min_tokens, 1), options.max_tokens or max(usual, options.min_tokens)

    def _with_prompts(self, plan: Plan, prompts: Sequence[Sequence[int]]) -> Plan:
        plan = plan.with_prompts(prompts)
        for branch in plan.branches:
            self._check_tokens(branch.prompt, branch.model.info.embedding_rows, branch.model.info.name)
        return plan

    def _max_tokens(self, plan: Plan, options: DecodingOptions, fill_up_to: int | None) -> int:
        """The most tokens to write. A window always lowers it, and the KV budget does if it is open-ended."""
        limit = options.max_tokens or max(fill_up_to or DEFAULT_MAX_TOKENS, options.min_tokens)
        for branch in plan.branches:
            if branch.model.info.window:
                limit = min(limit, branch.model.info.window - len(branch.first_tokens))
        forks = (plan.method.width if isinstance(plan.method, Lookahead) else options.beams) - 1
        if fill_up_to and not options.max_tokens:
            affordable = bisect_right(
                range(1, limit + 1),
                self._backend.kv_limit,
                key=lambda length: self._backend.kv_bytes_needed(plan, length, forks),
            )
            limit = max(affordable, min(options.min_tokens, limit), 1)
        self._check_memory(plan, limit, forks if limit > 1 else 0)
        return limit

    def _first_phase(self, chat_prompt: str) -> Phase:
        reasoning = self._texts.reasoning
        return reasoning.phase_after(chat_prompt) if reasoning else "answering"

    def _samplers(self, plan: Plan, spec: GenerationSpec, count: int) -> list[Sampler]:
        options, prompt_length = spec.options, len(plan.branches[0].first_tokens)
        grammar = self._grammars.compile(options.response_format, spec.phase) if options.has_grammar else None
        return [
            Sampler(options, self._info.eos, prompt_length, index, grammar.fork() if grammar else None)
            for index in range(count)
        ]

    def _check_token_options(self, options: DecodingOptions) -> None:
        last = self._info.vocabulary_size - 1
        for name in ("stop_token_ids", "logit_bias"):
            largest = max(getattr(options, name), default=0)
            if largest > last:
                raise InputError(f"{name} holds {largest}, but token ids end at {last}.")

    def _check_tokens(self, tokens: Sequence[int], known: int, model_name: str) -> None:
        largest = max(tokens, default=0)
        if largest >= known:
            raise InputError(
                f"The text holds the token {self._texts.name(largest)!r} ({largest}), for which {model_name} "
                "has no weights. Remove it, or use the model's own tokenizer."
            )

    def _check_memory(self, plan: Plan, new_tokens: int, forks: int) -> None:
        needed, limit = self._backend.kv_bytes_needed(plan, new_tokens, forks), self._backend.kv_limit
        if needed > limit:
            raise PromptTooLongError(
                f"This request needs {show_size(needed)} of KV memory, and the budget is "
                f"{show_size(limit)}. Raise --kv-memory (kv_memory in Python), "
                "shorten the prompt, or ask for fewer tokens, beams or candidates."
            )


def cache_scope(request: Request) -> tuple[str | None, bool]:
    """The salt of a request's caches, and whether they are private to it."""
    # A private request gets a salt that nobody else can have, so that its own branches still share.
    is_private = request.cache_salt == PRIVATE
    return secrets.token_hex(16) if is_private else request.cache_salt, is_private


def _template_arguments(plan: Plan, options: DecodingOptions) -> dict[str, Any]:
    """Thinking is off where a prompt lacks the context, because the reasoning would quote it there."""
    hides_context = options.cite or needs_context([planned.branch for planned in plan.branches])
    return ({"enable_thinking": False} if hides_context else {}) | options.chat_template_kwargs


def _check_scoring_arguments(request: Request, continuations: object, mask_floor: object) -> None:
    unused = sorted(request.options.keys() - {"truncate", "retrieve", "chat_template_kwargs"})
    if unused:
        raise InputError(f"{unused[0]} applies to generation, not to scoring. Leave it out.")
    if not (isinstance(continuations, TokenQuery) or is_list_of(continuations, str)):
        raise InputError('The continuations must be a list of strings, such as [" yes", " no"].')
    if mask_floor is not None and not (isinstance(mask_floor, int | float) and -math.inf < mask_floor <= 0):
        raise InputError(f"mask_floor cannot be {mask_floor!r}. Give a log-probability, such as -20.")
