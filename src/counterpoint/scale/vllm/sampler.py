"""Draws one token for both halves of each pair, with the rules and the sampler of our own engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from counterpoint.errors import GenerationError, describe
from counterpoint.methods import Method, Opening, parse_method
from counterpoint.models.loading import LoadSettings, load_tokenizer
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.runners.base import Output
from counterpoint.sampling.batch import SampleRequest, sample_all
from counterpoint.sampling.grammar import Grammars
from counterpoint.sampling.sampler import Sampler
from counterpoint.scale.vllm.messages import OUT_OF_STEP, TWIN, PairSpec, TokenReport, VocabularySpec


@dataclass
class _Half:
    tokens: list[int]
    prompt_length: int

    @property
    def written(self) -> list[int]:
        return self.tokens[self.prompt_length :]


@dataclass
class _Progress:
    method: Method
    sampler: Sampler
    states: list[Any]
    """The method's state at each position, because a preemption can take tokens back."""


class PairSampler:
    """Follows the requests that carry a `PairSpec`. A pair goes by the name of its main request."""

    def __init__(self, vocabulary: VocabularySpec) -> None:
        settings = LoadSettings(vocabulary.revision, trust_remote_code=vocabulary.trust_remote_code)
        tokenizer = load_tokenizer(vocabulary.tokenizer, settings)
        self._vocabulary = vocabulary
        self._texts = TokenTexts(tokenizer)
        self._grammars = Grammars(tokenizer, vocabulary.size, vocabulary.eos)
        self._pairs: dict[str, PairSpec] = {}
        self._progress: dict[str, _Progress] = {}
        self._halves: dict[str, _Half] = {}

    def add(self, name: str, pair: PairSpec | None, tokens: Sequence[int], prompt_length: int) -> None:
        """Takes note of a request that is new, or that resumes after a preemption."""
        if pair:
            self._pairs[name] = pair
        if pair or name.endswith(TWIN):
            self._halves[name] = _Half(list(tokens), prompt_length)

    def forget(self, names: Iterable[str]) -> None:
        """Drops finished requests."""
        for name in names:
            for table in (self._pairs, self._progress, self._halves):
                table.pop(name, None)

    def sample(
        self, logits: Tensor, rows: Mapping[str, int]
    ) -> tuple[dict[int, int], dict[str, TokenReport]]:
        """`rows` are those that sample in this step. Returns tokens by row, and reports by pair."""
        requests: dict[str, SampleRequest] = {}
        reports: dict[str, TokenReport] = {}
        tokens: dict[int, int] = {}
        # In the batch's order, so that every rank groups and rounds alike.
        for name in filter(self._pairs.__contains__, rows):
            try:
                requests[name] = self._sample_request(name, logits, rows)
            except Exception as error:
                reports[name] = TokenReport(error=describe(error))
        sample_all(list(requests.values()))
        for name, request in requests.items():
            try:
                chosen = request.chosen_at(0, self._texts)
                self._progress[name].states[request.position + 1 :] = [request.state_after(0)]
            except Exception as error:
                reports[name] = TokenReport(error=describe(error))
                continue
            reports[name] = TokenReport(position=request.position, chosen=chosen)
            for half in self._half_names(name):
                self._halves[half].tokens.append(chosen.token)
                tokens[rows[half]] = chosen.token
        return tokens, reports

    def _half_names(self, name: str) -> list[str]:
        return [name] if self._pairs[name].twin_prompt is None else [name, name + TWIN]

    def _begin(self, pair: PairSpec, prompt: list[int]) -> _Progress:
        options, method = pair.options, parse_method(pair.method)
        grammar = self._grammars.compile(options.response_format, pair.phase) if options.has_grammar else None
        sampler = Sampler(options, self._vocabulary.eos, len(prompt), pair.sample_index, grammar)
        prompts = [prompt] if pair.twin_prompt is None else [prompt, pair.twin_prompt]
        opening = Opening(prompts, self._texts.name, asked=pair.asked)
        return _Progress(method, sampler, [method.opening_state(opening)])

    def _sample_request(self, name: str, logits: Tensor, rows: Mapping[str, int]) -> SampleRequest:
        halves, main = self._half_names(name), self._halves[name]
        if name not in self._progress:
            self._progress[name] = self._begin(self._pairs[name], main.tokens[: main.prompt_length])
        progress, written = self._progress[name], main.written
        if not all(half in rows for half in halves) or len(written) >= len(progress.states):
            raise GenerationError(OUT_OF_STEP)
        if self._halves[halves[-1]].written != written:
            raise GenerationError(OUT_OF_STEP)
        return SampleRequest(
            method=progress.method,
            sampler=progress.sampler,
            vocabulary_size=self._vocabulary.size,
            outputs=[Output(logits[rows[half]][None]) for half in halves],
            position=len(written),
            seen=main.tokens,
            seen_count=len(main.tokens),
            state=progress.states[len(written)],
        )
