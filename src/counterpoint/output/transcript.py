"""One answer as it grows: its tokens, its text, and whether it has ended."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

from counterpoint.completion import Completion, FinishReason, Piece, TokenLogprobs, TraceStep
from counterpoint.output.detokenizer import Detokenizer
from counterpoint.output.reasoning import UNWANTED_REASONING
from counterpoint.output.spec import GenerationSpec
from counterpoint.output.stops import SpecialTokenStops, StopFinder


@dataclass(frozen=True)
class ChosenToken:
    """A token, and what was recorded about its choice."""

    token: int
    gate: bool | None = None
    trace: TraceStep | None = None
    logprobs: TokenLogprobs | None = None


class Transcript:
    """Turns chosen tokens into pieces of text, and at the end into a `Completion`."""

    def __init__(self, spec: GenerationSpec, stop_tokens: tuple[int, ...]) -> None:
        self._spec = spec
        self._stop_tokens = stop_tokens
        self._detokenizer = Detokenizer(spec.texts, spec.continues_text)
        self._splitter = spec.reasoning_splitter()
        self._special = SpecialTokenStops(spec.options.stop, spec.texts.silent)
        self._stops = StopFinder(self._special.stops, spec.options.first_line)
        self._pieces: list[Piece] = []
        self._gates_opened: int | None = None
        self.finish_reason: FinishReason | None = None

    def __len__(self) -> int:
        return len(self._pieces)

    def fork(self) -> Transcript:
        """A copy that grows separately, as a beam does."""
        twin = copy.copy(self)
        for name in ("_detokenizer", "_splitter", "_stops", "_pieces"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def add(self, chosen: ChosenToken) -> Piece:
        """Appends a token, and returns the text that is now certain. It may set `finish_reason`."""
        token, count = chosen.token, len(self) + 1
        is_stop_token = token in self._stop_tokens
        is_last = is_stop_token or count >= self._spec.max_tokens

        decoded = placeholder = ""
        if not is_stop_token:
            decoded, placeholder = self._detokenizer.add(token), self._special.placeholders.get(token, "")
        reasoning, answer = self._splitter.add(decoded + placeholder)
        if is_last:
            held_reasoning, held_answer = self._splitter.flush()
            reasoning, answer = reasoning + held_reasoning, answer + held_answer
        text = self._stops.add(answer, active=count > self._spec.options.min_tokens)
        if is_last or self._stops.found:
            self.finish_reason = "stop" if is_stop_token or self._stops.found else "length"
            text += self._stops.flush()

        piece = Piece(self._special.hide(text))
        piece.reasoning, piece.token_ids = self._special.hide(reasoning), (token,)
        if chosen.trace:
            writes_nothing = is_stop_token or token in self._spec.texts.silent
            piece.trace = (chosen.trace if writes_nothing else replace(chosen.trace, text=decoded),)
        if chosen.logprobs:
            piece.logprobs = (chosen.logprobs,)
        if chosen.gate is not None:
            self._gates_opened = (self._gates_opened or 0) + chosen.gate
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

    def completion(self) -> Completion | None:
        """The whole result, or `None` while the answer goes on."""
        if self.finish_reason is None:
            return None
        spec, whole = self._spec, self.whole()
        total = spec.usage.prompt_tokens + len(self)
        unwanted = whole.reasoning and spec.thinking_is_off
        return Completion(
            text=whole.text,
            token_ids=list(whole.token_ids),
            finish_reason=self.finish_reason,
            method=str(spec.method),
            usage=replace(spec.usage, completion_tokens=len(self), total_tokens=total),
            reasoning=whole.reasoning or None,
            trace=list(whole.trace) if spec.options.trace else None,
            logprobs=None if spec.options.logprobs is None else list(whole.logprobs),
            gate_rate=None if self._gates_opened is None else self._gates_opened / len(self),
            notes=(*spec.notes, UNWANTED_REASONING) if unwanted else spec.notes,
        )
