"""The backend that runs a request's two branches as a pair of requests on vLLM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NoReturn, Self

from transformers import PreTrainedTokenizerBase

from counterpoint.backends.base import Backend, RunnerChoice, Stats
from counterpoint.backends.vllm.engine import VllmEngine, VllmJob
from counterpoint.backends.vllm.launch import start_vllm
from counterpoint.backends.vllm.model import VllmModel
from counterpoint.config import EngineConfig
from counterpoint.errors import InputError
from counterpoint.methods import Branch, Method
from counterpoint.methods.base import needs_hidden_states
from counterpoint.methods.registry import has_spec, method_sources
from counterpoint.options import DecodingOptions
from counterpoint.planning.checks import outline_branches
from counterpoint.planning.plan import GenerationPlan, Plan, ScoringPlan
from counterpoint.scale.vllm.messages import KVCacheSize, VocabularySpec
from counterpoint.scale.vllm.support import SUPPORTED

if TYPE_CHECKING:
    from counterpoint.backends.vllm.links import Link


class VllmBackend(Backend):
    """Runs the methods that have at most two branches of one model. It does not score, check or search."""

    can_score = False
    has_logits_cache = False
    engine: VllmEngine
    main: VllmModel

    def __init__(self, link: Link) -> None:
        """`link` leads to a vLLM that was started with our scheduler and worker."""
        self.engine = VllmEngine(link)
        self.main = main = VllmModel(self.engine)
        vocabulary = VocabularySpec(
            tokenizer=main.tokenizer_origin.name,
            revision=main.tokenizer_origin.revision,
            trust_remote_code=main.trust_remote_code,
            size=main.info.vocabulary_size,
            eos=list(main.info.eos),
        )
        self._cache_size = KVCacheSize(**link.call_workers("counterpoint_attach", asdict(vocabulary)))
        self._sources_sent: dict[str, bytes] = {}

    @classmethod
    def start(cls, model: object, tokenizer: PreTrainedTokenizerBase | None, config: EngineConfig) -> Self:
        """Starts vLLM with our scheduler and worker."""
        return cls(start_vllm(model, tokenizer, config))

    @classmethod
    def arguments_for(cls, methods: Sequence[Method], arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Refuses methods that vLLM cannot run, and switches LoRA on if one needs an adapter."""
        uses_adapter = False
        for method in methods:
            branches = outline_branches(method)
            _check_method(method, branches)
            uses_adapter |= any(branch.adapter for branch in branches)
        if not uses_adapter:
            return dict(arguments)
        return {**arguments, "engine_args": {"enable_lora": True, **arguments.get("engine_args", {})}}

    def second_model(self, name: str) -> NoReturn:
        """Always raises, because vLLM holds one model."""
        raise InputError(f"vLLM runs one model, so it cannot also run {name}. Use the default backend.")

    def check_supported(
        self, method: Method, branches: Sequence[Branch], options: DecodingOptions, scoring: bool
    ) -> None:
        """Refuses scoring, citations, beams, and any method that is not a pair of branches on one model."""
        if scoring:
            raise _cannot_score()
        _check_method(method, branches)
        if options.beams > 1:
            raise InputError("vLLM cannot run beams under a method. Use the default backend, or drop beams.")
        if options.cite:
            raise InputError("cite scores the answer, which vLLM cannot do. Use the default backend.")
        if options.check or options.abstain is not None:
            raise _cannot_check()
        if not has_spec(method):
            raise InputError(
                f"vLLM's workers find a method by its name, and {type(method).__name__} is not known by "
                "one. Put it in a file for load_methods, or install it as a plugin."
            )

    @property
    def kv_limit(self) -> float:
        """The size of vLLM's KV cache, in bytes."""
        return self._cache_size.usable_bytes

    def kv_bytes_needed(self, plan: Plan, new_tokens: int, forks: int) -> int:
        """The bytes of the whole blocks that a plan's branches fill."""
        return sum(self._cache_size.bytes_for(len(branch.prompt) + new_tokens) for branch in plan.branches)

    def generation_job(self, planned: GenerationPlan, streamed: bool) -> VllmJob:
        """A job that sends the plan to vLLM as a pair of requests."""
        # The workers must know any method that the user has loaded from a file since the last request.
        sources = method_sources()
        if sources != self._sources_sent:
            with self.engine.lock:
                self.engine.link.call_workers("counterpoint_learn", sources)
            self._sources_sent = sources
        return VllmJob(planned, streamed)

    def scoring_job(self, planned: ScoringPlan) -> NoReturn:
        """Always raises, because vLLM does not give us the logits of a prompt."""
        raise _cannot_score()

    @property
    def checker(self) -> NoReturn:
        """Always raises, because checking needs the logits of given text."""
        raise _cannot_check()

    def runners(self) -> dict[str, RunnerChoice]:
        """The one model, with vLLM as its runner."""
        return {self.main.info.name: RunnerChoice("vllm", f"vLLM {SUPPORTED}, with paired requests")}

    def stats(self) -> Stats:
        """The figures that came from vLLM's scheduler with the latest token."""
        jobs, counts = list(self.engine.sent.values()), self.engine.counts
        limit = self._cache_size.usable_bytes
        running = sum(len(job.transcript) > 0 for job in jobs)
        return Stats(
            running=running,
            waiting=len(jobs) - running + len(self.engine.arrivals),
            kv_bytes=round(counts.kv_share * limit) if jobs else 0,
            prefix_bytes=0,  # vLLM counts those blocks as free
            kv_limit=limit,
            preemptions=counts.preemptions,
            passes=counts.passes,
            tokens_fed=counts.tokens_fed,
            tokens_reused=counts.tokens_reused,
            tokens_drafted=0,
            drafts_accepted=0,
        )


def _check_method(method: Method, branches: Sequence[Branch]) -> None:
    needs = {
        "two different models": any(branch.model for branch in branches),
        "three branches": len(branches) > 2,
        "hidden states": needs_hidden_states(method, branches),
        "a shared cache": any(branch.borrows_cache for branch in branches),
        "an adapter on its main branch": branches[0].adapter,
    }
    for need, found in needs.items():
        if found:
            raise InputError(f"{method} needs {need}, which vLLM cannot give it. Use the default backend.")


def _cannot_check() -> InputError:
    return InputError("check and abstain score given text, which vLLM cannot do. Use the default backend.")


def _cannot_score() -> InputError:
    return InputError("The vllm backend does no scoring of given text. Use the default backend.")
