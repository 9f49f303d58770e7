"""One answer as it grows: its tokens, its text, its notes, and whether it has ended."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from counterpoint.completion import Completion, FinishReason, Piece, TokenLogprobs, TraceStep, Usage
from counterpoint.methods import Method
from counterpoint.options import DecodingOptions
from counterpoint.output.detokenizer import Detokenizer, TokenTexts
from counterpoint.output.reasoning import Phase, ReasoningSplitter
from counterpoint.output.stops import SpecialTokenStops, StopFinder
from counterpoint.prompts.omissions import Omissions
from counterpoint.sampling.grammar import Grammar


@dataclass(frozen=True)
class Brief:
    """What a decoding job is to write, apart from its lanes."""

    method: Method
    options: DecodingOptions
    max_tokens: int
    """The option, or less if a window ends first."""
    eos: tuple[int, ...]
    vocabulary_size: int
    texts: TokenTexts
    continues_text: bool
    phase: Phase
    usage: Usage
    streamed: bool
    speculation: bool
    """Whether to draft tokens, and to skip a second model where it has no say."""
    notes: tuple[str, ...] = ()
    sample_index: int = 0
    grammar: Grammar | None = None
    omissions: Omissions | None = None
    """Set if the answer is to be cited."""
    decoder_start: Sequence[int] = ()
    """Set if the prompt goes to an encoder."""


@dataclass(frozen=True)
class Choice:
    """A chosen token, and what was noted about it."""

    token: int
    gate: bool | None = None
    trace: TraceStep | None = None
    logprobs: TokenLogprobs | None = None


class Transcript:
    def __init__(self, brief: Brief, stop_tokens: tuple[int, ...]) -> None:
        self._brief = brief
        self._stop_tokens = stop_tokens
        self._detokenizer = Detokenizer(brief.texts, brief.continues_text)
        self._splitter = ReasoningSplitter(brief.phase)
        self._special = SpecialTokenStops(brief.options.stop, brief.texts.silent)
        self._stops = StopFinder(self._special.stops, brief.options.first_line)
        self._pieces: list[Piece] = []
        self._gates_opened: int | None = None
        self.finish_reason: FinishReason | None = None

    def __len__(self) -> int:
        return len(self._pieces)

    def fork(self) -> Transcript:
        twin = copy.copy(self)
        for name in ("_detokenizer", "_splitter", "_stops", "_pieces"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def add(self, choice: Choice) -> Piece:
        count = len(self) + 1
        stopped = choice.token in self._stop_tokens
        decoded = "" if stopped else self._detokenizer.add(choice.token)
        reasoning, answer = self._splitter.add(decoded or self._special.placeholders.get(choice.token, ""))
        last = stopped or count >= self._brief.max_tokens
        if last:
            held_reasoning, held_answer = self._splitter.flush()
            reasoning, answer = reasoning + held_reasoning, answer + held_answer
        text = self._stops.add(answer, active=count > self._brief.options.min_tokens)
        if last or self._stops.found:
            self.finish_reason = "stop" if stopped or self._stops.found else "length"
            text += self._stops.flush()

        piece = Piece(self._special.hide(text))
        piece.reasoning, piece.token_ids = self._special.hide(reasoning), (choice.token,)
        if choice.trace:
            silent = stopped or choice.token in self._brief.texts.silent
            piece.trace = (choice.trace if silent else replace(choice.trace, text=decoded),)
        if choice.logprobs:
            piece.logprobs = (choice.logprobs,)
        if choice.gate is not None:
            self._gates_opened = (self._gates_opened or 0) + choice.gate
        self._pieces.append(piece)
        return piece

    def whole(self) -> Piece:
        """Everything so far, as one piece."""
        piece = Piece("".join(self._pieces))
        piece.reasoning = "".join(part.reasoning for part in self._pieces)
        piece.token_ids = tuple(token for part in self._pieces for token in part.token_ids)
        piece.trace = tuple(step for part in self._pieces for step in part.trace)
        piece.logprobs = tuple(entry for part in self._pieces for entry in part.logprobs)
        return piece

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        brief, whole = self._brief, self.whole()
        total = brief.usage.prompt_tokens + len(self)
        return Completion(
            text=whole.text,
            token_ids=list(whole.token_ids),
            finish_reason=self.finish_reason,
            method=str(brief.method),
            usage=replace(brief.usage, completion_tokens=len(self), total_tokens=total),
            reasoning=whole.reasoning or None,
            trace=list(whole.trace) if brief.options.trace else None,
            logprobs=None if brief.options.logprobs is None else list(whole.logprobs),
            gate_rate=None if self._gates_opened is None else self._gates_opened / len(self),
            notes=brief.notes,
        )
