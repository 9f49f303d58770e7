"""Puts the default backend together."""

from counterpoint.backends.base import Backend, RunnerChoice, Stats
from counterpoint.backends.builtin_planner import OwnPlanner
from counterpoint.backends.builtin_store import OwnLibrary
from counterpoint.engine.engine import Engine


class OwnBackend(Backend):
    library: OwnLibrary
    engine: Engine

    def __init__(
        self,
        library: OwnLibrary,
        *,
        max_batch: int,
        max_step_tokens: int,
        speculation: bool,
        prefix_memory: int | None,
        output_memory: int,
    ) -> None:
        self.library = library
        self.planner = OwnPlanner(library, speculation=speculation)
        prefixes = library.default_prefix_memory() if prefix_memory is None else prefix_memory
        self.engine = Engine(max_batch, max_step_tokens, prefixes, output_memory)

    def runners(self) -> dict[str, RunnerChoice]:
        models = self.library.models
        return {model.name: RunnerChoice(model.runner.name, model.runner.reason) for model in models}

    def stats(self) -> Stats:
        scheduler, budget = self.engine.scheduler, self.library.budget
        runners = [model.runner for model in self.library.models]
        prefix_bytes = scheduler.prefixes.size()
        return Stats(
            running=len(scheduler.running),
            waiting=sum(not job.cancelled for job in list(scheduler.waiting)),
            kv_bytes=budget.used - prefix_bytes,
            prefix_bytes=prefix_bytes,
            kv_limit=int(budget.limit),
            preemptions=scheduler.preemptions,
            passes=sum(runner.passes for runner in runners),
            tokens_fed=sum(runner.tokens_fed for runner in runners),
            tokens_reused=scheduler.tokens_reused,
            tokens_drafted=scheduler.drafted,
            drafts_accepted=scheduler.accepted,
        )
