"""Plans requests for vLLM, and puts the backend together."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NoReturn

from counterpoint.backends.base import Backend, RunnerChoice, Stats
from counterpoint.backends.vllm.engine import PairedWriting, VllmEngine
from counterpoint.backends.vllm.links import Link
from counterpoint.backends.vllm.store import VllmLibrary, WeightlessCard
from counterpoint.errors import InputError
from counterpoint.methods import Branch, Method
from counterpoint.methods.registry import has_spec, method_sources
from counterpoint.models.hub import locate
from counterpoint.models.info import ModelInfo, Origin
from counterpoint.options import DecodingOptions
from counterpoint.output.transcript import Brief
from counterpoint.planning.planner import Cast, Planner, Prompts
from counterpoint.scale.vllm.messages import Lora, Pool, Reader
from counterpoint.scale.vllm.support import SUPPORTED, check_method, no_scoring


class VllmPlanner(Planner[ModelInfo, Lora]):
    def __init__(self, library: VllmLibrary, engine: VllmEngine, pool: Pool) -> None:
        super().__init__(library, speculation=False)
        self._engine, self._pool = engine, pool
        self._taught: dict[str, bytes] = {}

    def scoring(self, *_: object) -> NoReturn:
        raise no_scoring()

    @property
    def memory_limit(self) -> float:
        return self._pool.usable_bytes

    def _memory(self, cast: Cast[ModelInfo, Lora], prompts: Prompts, new_tokens: int, forks: int) -> int:
        return sum(self._pool.bytes_for(len(prompt) + new_tokens) for prompt in prompts)

    def _check_runs(self, method: Method, branches: Sequence[Branch], options: DecodingOptions) -> None:
        check_method(method, branches)
        if options.beams > 1:
            raise InputError("vLLM cannot run beams under a method. Use the default backend, or drop beams.")
        if options.cite:
            raise InputError("cite scores the answer, which vLLM cannot do. Use the default backend.")
        if not has_spec(method):
            raise InputError(
                f"vLLM's workers find a method by its name, and {type(method).__name__} is not known by "
                "one. Put it in a file for load_methods, or install it as a plugin."
            )
        if (sources := method_sources()) != self._taught:
            with self._engine.lock:
                self._engine.link.call_workers("counterpoint_learn", sources)
            self._taught = sources

    def _job(self, cast: Cast[ModelInfo, Lora], prompts: Prompts, brief: Brief) -> PairedWriting:
        return PairedWriting(prompts, cast.weights[-1].variant, brief, cast.cache_salt)


class VllmBackend(Backend):
    engine: VllmEngine

    def __init__(self, link: Link) -> None:
        model = link.config.model_config
        trusted, tokenizer = (
            model.trust_remote_code,
            Origin(locate(model.tokenizer), model.tokenizer_revision),
        )
        card = WeightlessCard(
            Origin(locate(model.model), model.revision), tokenizer, model.max_model_len, trusted
        )
        reader = Reader(tokenizer.name, tokenizer.revision, trusted, card.vocabulary_size, list(card.eos))
        self._pool = Pool(**link.call_workers("counterpoint_attach", asdict(reader)))
        self.engine = VllmEngine(link)
        self.library = library = VllmLibrary(card, trusted, self.engine)
        self.planner = VllmPlanner(library, self.engine, self._pool)

    def runners(self) -> dict[str, RunnerChoice]:
        return {self.library.main.name: RunnerChoice("vllm", f"vLLM {SUPPORTED}, with paired requests")}

    def stats(self) -> Stats:
        jobs, work, limit = list(self.engine.sent.values()), self.engine.work, self._pool.usable_bytes
        running = sum(len(job.transcript) > 0 for job in jobs)
        return Stats(
            running=running,
            waiting=len(jobs) - running + len(self.engine.arrivals),
            kv_bytes=round(work.kv_share * limit) if jobs else 0,
            prefix_bytes=0,  # vLLM counts those blocks as free
            kv_limit=limit,
            preemptions=work.preemptions,
            passes=work.passes,
            tokens_fed=work.tokens_fed,
            tokens_reused=work.tokens_reused,
            tokens_drafted=0,
            drafts_accepted=0,
        )
