"""The default backend: our own engine, over models that are loaded in this process."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from transformers import PreTrainedTokenizerBase

from counterpoint.backends.base import Backend, RunnerChoice, Stats
from counterpoint.checking.checker import Checker
from counterpoint.config import EngineConfig
from counterpoint.engine.engine import BuiltinEngine
from counterpoint.engine.jobs.beams import BeamSearchJob
from counterpoint.engine.jobs.generate import GenerateJob
from counterpoint.engine.jobs.score import ScoreJob
from counterpoint.engine.jobs.search import SearchJob
from counterpoint.engine.jobs.text import TextJob
from counterpoint.engine.lane import Lane
from counterpoint.engine.scheduler import Scheduler
from counterpoint.errors import InputError
from counterpoint.methods import Branch, Method
from counterpoint.methods.base import Lookahead, needs_hidden_states
from counterpoint.models.hub import locate_any
from counterpoint.models.info import Origin
from counterpoint.options import DecodingOptions
from counterpoint.output.handle import TextHandle
from counterpoint.planning.plan import BranchPlan, GenerationPlan, Plan, ScoringPlan
from counterpoint.runners.base import Runner
from counterpoint.runners.budget import KVBudget
from counterpoint.runners.loading import load_main_model, load_second_model
from counterpoint.runners.model import RunnerModel

LEAST_PREFIX_MEMORY = 64 * 2**20


class BuiltinBackend(Backend):
    """Runs every method. All its models share one KV budget."""

    can_score = True
    has_logits_cache = True
    engine: BuiltinEngine
    main: RunnerModel

    def __init__(self, main: RunnerModel, config: EngineConfig) -> None:
        self.main = main
        self.models: dict[Origin | None, RunnerModel] = {}
        """The main model, and then those that methods have named."""
        self._config = config
        self._budget = KVBudget()
        self._add_model(main)
        self._checker = Checker(main)
        prefix_memory = (
            self._default_prefix_memory() if config.prefix_memory is None else config.prefix_memory
        )
        scheduler = Scheduler(config.max_batch, config.max_step_tokens, prefix_memory, config.output_memory)
        self.engine = BuiltinEngine(scheduler)

    @classmethod
    def start(cls, model: object, tokenizer: PreTrainedTokenizerBase | None, config: EngineConfig) -> Self:
        """Loads the model, and puts it on the fastest runner that fits it."""
        if config.engine_args:
            raise InputError("engine_args are for vLLM. Set the backend to vllm, or leave them out.")
        return cls(load_main_model(model, tokenizer, config), config)

    def second_model(self, name: str) -> RunnerModel:
        """The model of that name. It is loaded on first use, and may be the main model itself."""
        origin = Origin(locate_any(name), None)
        if origin not in self.models:
            if self.main.runner.device.type != "cpu":
                with self.engine.lock:
                    self.engine.scheduler.clear_caches()  # they may fill the device
                    self.main.runner.share_device()
            second = load_second_model(self.main, origin.name, self._config)
            second.runner.share_device()
            self._add_model(second)
        return self.models[origin]

    def check_supported(
        self, method: Method, branches: Sequence[Branch], options: DecodingOptions, scoring: bool
    ) -> None:
        """Refuses a method that needs hidden states or a shared cache where the model cannot give them."""
        info, runner = self.main.info, self.main.runner
        if needs_hidden_states(method, branches):
            if info.has_encoder:
                raise InputError(f"{method.name} needs a decoder-only model, and {info.name} has an encoder.")
            needed = "last" if isinstance(method, Lookahead) else "any"
            if info.hidden_states not in (needed, "any"):
                which = "the last layer" if needed == "last" else "early layers"
                raise InputError(
                    f"{method.name} needs the states of {which}, and the {runner.name} runner does not give "
                    "them for this model. Use another method, or the model's transformers checkpoint."
                )
            if not isinstance(method, Lookahead) and not info.has_early_exits:
                raise InputError(
                    f"{method.name} puts early layers through the output head, and the head of {info.name} "
                    "does not take them. Use another method."
                )
        if any(branch.borrows_cache for branch in branches) and not runner.lends_caches:
            raise InputError(
                f"{method} shares a cache, which needs the packed runner and attention in every layer. This "
                f"model is on the {runner.name} runner: {runner.reason}. Use cache=own."
            )

    @property
    def kv_limit(self) -> float:
        """The KV budget of all its models together, in bytes."""
        return self._budget.limit

    def kv_bytes_needed(self, plan: Plan, new_tokens: int, forks: int) -> int:
        """The least KV memory that a plan takes alone, in bytes."""
        needed = 0
        for branch in plan.branches:
            if branch.branch.borrows_cache:
                continue
            runner = _runner(branch)
            length = len(branch.prompt) + len(branch.model.info.decoder_start) + new_tokens
            # The least that a fork takes. How far forks part is known only as they run.
            fork_length = 1 if runner.forks_freely else length
            needed += runner.cache_bytes(length) + forks * runner.cache_bytes(fork_length)
        return needed

    def generation_job(self, planned: GenerationPlan, streamed: bool) -> TextJob:
        """Contrastive search, beam search or ordinary decoding, as the method and the options ask."""
        _check_width(planned)
        lanes, output = _lanes(planned.plan), TextHandle(planned.spec, streamed)
        job: TextJob
        if isinstance(planned.plan.method, Lookahead):
            job = SearchJob(lanes, output, planned.sampler)
        elif planned.spec.options.beams > 1:
            job = BeamSearchJob(lanes, output, planned.sampler)
        else:
            job = GenerateJob(lanes, output, planned.sampler, self._config.speculation)
        job.reviewer = self._checker.reviewer(planned)
        return job

    def scoring_job(self, planned: ScoringPlan) -> ScoreJob:
        """A job that scores the plan's continuations."""
        return ScoreJob(_lanes(planned.plan), planned)

    @property
    def checker(self) -> Checker:
        """Checks answers with the main model."""
        return self._checker

    def runners(self) -> dict[str, RunnerChoice]:
        """The runner of each loaded model, by the model's name."""
        models = list(self.models.values())
        return {model.info.name: RunnerChoice(model.runner.name, model.runner.reason) for model in models}

    def stats(self) -> Stats:
        """The scheduler's figures, and the sum of the runners' counts."""
        scheduler = self.engine.scheduler
        runners = [model.runner for model in list(self.models.values())]
        prefix_bytes = scheduler.prefixes.size()
        return Stats(
            running=len(scheduler.running),
            waiting=sum(not job.output.cancelled for job in list(scheduler.waiting)),
            kv_bytes=self._budget.used - prefix_bytes,
            prefix_bytes=prefix_bytes,
            kv_limit=int(self._budget.limit),
            preemptions=scheduler.preemptions,
            passes=sum(runner.passes for runner in runners),
            tokens_fed=sum(runner.tokens_fed for runner in runners),
            tokens_reused=scheduler.tokens_reused,
            tokens_drafted=scheduler.drafted,
            drafts_accepted=scheduler.accepted,
        )

    def _add_model(self, model: RunnerModel) -> None:
        """A default budget follows free memory, which each new model lessens."""
        self.models[model.origin] = model
        model.runner.budget = self._budget
        spare = min(loaded.runner.spare_cache_memory() for loaded in self.models.values())
        self._budget.limit = self._config.kv_memory or self._budget.used + spare

    def _default_prefix_memory(self) -> int:
        # The user may change a model of their own between calls, which would leave kept caches stale.
        if self.main.origin is None:
            return 0
        if self.main.runner.device.type == "cuda":
            return int(self._budget.limit)
        return max(self.main.runner.weight_bytes // 16, LEAST_PREFIX_MEMORY)


def _runner(branch: BranchPlan) -> Runner:
    assert isinstance(branch.model, RunnerModel)
    return branch.model.runner


def _check_width(planned: GenerationPlan) -> None:
    """Refuses more beams or candidates than a runner has caches for."""
    method = planned.plan.method
    width = method.width if isinstance(method, Lookahead) else planned.spec.options.beams
    by_weights = Counter((_runner(branch), branch.adapter) for branch in planned.plan.branches)
    for (runner, _), branches in by_weights.items():
        # A branch has a cache for its prompt, for each beam or candidate, and for each one's successor.
        if branches * (2 * width + 1) > runner.max_caches:
            most = int(runner.max_caches // branches - 1) // 2
            raise InputError(
                f"The {runner.name} runner holds {runner.max_caches} texts at once for this model, which "
                f"allows {method.name} up to {most} beams or candidates. Ask for fewer."
            )


def _lanes(plan: Plan) -> list[Lane]:
    lanes: list[Lane] = []
    for branch in plan.branches:
        lane = Lane(
            runner=_runner(branch),
            tokens=list(branch.first_tokens),
            variant=branch.adapter,
            exits=branch.branch.exits,
            source=branch.prompt if branch.model.info.has_encoder else (),
            cache_salt=plan.cache_salt,
            is_private=plan.is_private,
            lender=lanes[0] if branch.branch.borrows_cache else None,
        )
        lanes.append(lane)
    return lanes
