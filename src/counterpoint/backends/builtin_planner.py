"""Makes the jobs that our own engine runs."""

import math
from collections.abc import Sequence

from counterpoint.engine.jobs.beams import BeamSearch
from counterpoint.engine.jobs.decoding import Decoding
from counterpoint.engine.jobs.generate import Generation
from counterpoint.engine.jobs.score import Scoring
from counterpoint.engine.jobs.search import LookaheadSearch
from counterpoint.engine.lane import Lane
from counterpoint.errors import InputError
from counterpoint.methods import Branch, Method
from counterpoint.methods.base import Lookahead, needs_hidden_states
from counterpoint.models.served_adapter import Unadapted
from counterpoint.options import DecodingOptions, read_options
from counterpoint.output.transcript import Brief
from counterpoint.planning.planner import Cast, Planner, Prompts, check_scores, choose_method
from counterpoint.prompts.continuations import given_tokens, split_continuations
from counterpoint.request import Request, TokenQuery, is_list_of
from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.runners.transformers.model import Model

OwnCast = Cast[Model, Adapter | Unadapted]


class OwnPlanner(Planner[Model, Adapter | Unadapted]):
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
        self._check_prompts(cast, prompts)
        for tokens in targets:
            self._check_tokens(tokens, self._main.vocabulary_size, self._main.name)
        self._check_memory(cast, prompts, max(map(len, targets), default=0))
        return Scoring(
            _lanes(cast, prompts),
            cast.method,
            targets,
            texts=self._texts,
            vocabulary_size=self._main.vocabulary_size,
            mask_floor=mask_floor,
        )

    def _check_runs(self, method: Method, branches: Sequence[Branch], options: DecodingOptions) -> None:
        main = self._main
        if needs_hidden_states(method, branches):
            main.check_hidden_states(method.name, through_head=not isinstance(method, Lookahead))
        if any(branch.borrows_cache for branch in branches) and not main.runner.lends_caches:
            raise InputError(
                f"{method} shares a cache, which needs the packed runner. This model is on the "
                f"{main.runner.name} runner: {main.runner.reason}. Use cache=own."
            )

    def _job(self, cast: OwnCast, prompts: Prompts, brief: Brief) -> Decoding:
        if isinstance(cast.method, Lookahead):
            return LookaheadSearch(_lanes(cast, prompts), brief)
        return (BeamSearch if brief.options.beams > 1 else Generation)(_lanes(cast, prompts), brief)

    @property
    def memory_limit(self) -> float:
        return self._main.runner.budget.limit

    def _memory(self, cast: OwnCast, prompts: Prompts, new_tokens: int, forks: int) -> int:
        """Counts the least that forks take. How far they part is known only as they run."""
        needed = 0
        for branch, weights, prompt in zip(cast.branches, cast.weights, prompts, strict=True):
            model, runner = weights.model, weights.model.runner
            length = len(prompt) + new_tokens + (len(model.decoder_start) if model.has_encoder else 0)
            if not branch.borrows_cache:
                needed += runner.cache_bytes(length)
                needed += forks * runner.cache_bytes(1 if runner.forks_freely else length)
        return needed


def _lanes(cast: OwnCast, prompts: Prompts) -> list[Lane]:
    lanes: list[Lane] = []
    for branch, weights, prompt in zip(cast.branches, cast.weights, prompts, strict=True):
        model = weights.model
        tokens, source = (model.decoder_start, prompt) if model.has_encoder else (list(prompt), [])
        lender = lanes[0] if branch.borrows_cache else None
        lanes.append(
            Lane(model.runner, tokens, weights.variant, branch.exits, source, cast.cache_salt, lender=lender)
        )
    return lanes
