"""`auto`: a context contrast with a bonus for copying, which acts only once the context has mattered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from counterpoint.methods.adacad import SUMMARY_FLOOR
from counterpoint.methods.apply import LOWEST_LOGPROB
from counterpoint.methods.base import Branch, ContextContrast, Opening, Ruling, Step, option
from counterpoint.methods.evidence import (
    Evidence,
    added_words,
    is_left_to_the_model,
    is_off_topic,
    names_a_topic,
    read_evidence,
    spell,
    word,
)
from counterpoint.methods.maths import extrapolate, jsd
from counterpoint.transfers import Readout

# Only this many of the main branch's best tokens are raised.
CANDIDATES = 24
STAND_IN = "N/A"
# A chat answer's facts are mended for this many tokens. It has named them by then.
OPENING_TOKENS = 32
_OBSERVED = ("divergence", "tokens", "candidates")


class _Candidate(NamedTuple):
    """How the rule treats one of the main branch's best tokens."""

    bonus: float = 0.0
    is_raised: bool = False
    is_neutral: bool = False
    is_doubted: bool = False
    """Whether the lift acts if this token is in the lead."""


@dataclass(frozen=True)
class _AutoState:
    """`auto`'s state for one sequence."""

    words: frozenset[str]
    """The words that the context brings to the prompt."""
    text_of: Callable[[int], str]
    off_topic: bool
    evidence: Evidence | None
    """Set where only facts are raised."""
    conflict: float = 0.0
    """The largest JSD so far."""
    written: int = 0
    begun: str = ""
    """The word that the token before the last left off in."""

    def word_after(self, previous: int) -> str:
        """The word that is being written, once the `previous` token is added to it."""
        return spell(self.begun, self.text_of(previous)) if self.written else ""

    def advanced(self, divergence: float, previous: Sequence[int]) -> "_AutoState":
        """The state for the next token. `previous` holds the one before this, if the step gives it."""
        begun = self.word_after(*previous) if self.evidence and self.raises_tokens else ""
        return replace(self, conflict=max(self.conflict, divergence), written=self.written + 1, begun=begun)

    @property
    def raises_tokens(self) -> bool:
        """False once a chat answer is under way, and where no fact can be told, as in a summary."""
        return self.evidence is None or (self.written < OPENING_TOKENS and bool(self.evidence.fits))


@dataclass(frozen=True, kw_only=True)
class Auto(ContextContrast):
    """Raises what the context supports, once it shows itself relevant. For answers from documents."""

    name = "auto"

    alpha: float = option(0.25, "Added to the JSD to give the weight of the contrast.", ge=0)
    copy: float = option(2.0, "The bonus, in nats, of a word that stands in the context.", ge=0)
    relevance: float = option(0.1, "The JSD from which the context counts in full.", gt=0)
    doubt: float = option(0.1, "Taken off that JSD if the context shares no word with the question.", ge=0)
    facts: bool | None = option(None, "Run AdaCAD, and mend its names and numbers. By default, in a chat.")
    evidence: float = option(3.0, "With facts: the bonus of a word in the sentence that fits best.", ge=0)
    margin: float = option(1.0, "With facts: the most that the best fact gains on other tokens.", ge=0)

    def branches(self) -> tuple[Branch, ...]:
        """Return the prompt with its context, and the same prompt without it or with a stand-in for it."""
        # Where any token may be raised, a prompt of another shape would favour the template's own words.
        rival = Branch(
            "context-free",
            context=False,
            stand_in="" if self.facts else STAND_IN,
            chat_stand_in="" if self.facts is None else None,
        )
        return Branch(), rival

    def opening_state(self, opening: Opening) -> _AutoState:
        """Read what the context adds to the prompt, and whether it is off topic."""
        only_facts = opening.asked.chat if self.facts is None else self.facts
        evidence = read_evidence(opening) if only_facts else None
        # In a chat, the system prompt's words are no sign that the question has any to compare.
        off_topic = is_off_topic(opening) and (not only_facts or names_a_topic(opening.asked.question))
        return _AutoState(added_words(opening), opening.text_of, off_topic, evidence)

    def observe(self, step: Step) -> dict[str, Tensor]:
        """Return the JSD and the main branch's best tokens, whose words the rule looks up on the host."""
        with_context, without = step.logprobs
        count = min(CANDIDATES, with_context.shape[-1])
        without_banned = with_context.masked_fill(~step.allowed, LOWEST_LOGPROB)
        logprobs, tokens = without_banned.topk(count)  # [rows, count]
        candidates = tokens.where(logprobs > LOWEST_LOGPROB, tokens[:, :1])
        return dict(zip(_OBSERVED, (jsd(with_context, without), tokens, candidates), strict=True))

    def rule(self, step: Step) -> Ruling:
        """Raise the best tokens that the context favours or holds, as far as the context is trusted."""
        with_context, without = step.logprobs
        observed = step.observed
        if observed is None or tuple(observed.tensors) != _OBSERVED:  # another method's rule called this one
            observed = Readout(self.observe(step))
        divergence, tokens = observed.tensors["divergence"], observed.tensors["tokens"]
        states = [
            state.advanced(found, step.previous[row : row + 1])
            for row, (state, found) in enumerate(zip(step.states, observed.values["divergence"], strict=True))
        ]
        by_row = divergence.new_tensor(list(map(self._row_settings, step.states, states)))
        trust, margin, floor, only_facts = by_row.unbind(-1)

        # With facts, the JSD acts on every token as in AdaCAD. Without, it only adds to the lift.
        base_weight = only_facts * divergence.maximum(floor)
        lift_weight = trust * (self.alpha + (1 - only_facts) * divergence)
        scores = extrapolate(with_context, without, base_weight)

        bonus, raised, neutral, doubted = self._classify(step, observed.values["candidates"])
        gain = (with_context.gather(-1, tokens) - without.gather(-1, tokens)).clamp_min(0)
        before = scores.gather(-1, tokens).masked_fill(~step.allowed.gather(-1, tokens), LOWEST_LOGPROB)
        acts = doubted.gather(-1, before.argmax(-1, keepdim=True))  # [rows, 1]
        lift = acts * (lift_weight[:, None] * gain + trust[:, None] * bonus) * raised

        # The lift chooses between facts, but the main branch keeps some of its say on where one belongs.
        excess = (_rise_of_best(before, lift, raised) - margin[:, None]).clamp_min(0)
        lift = lift - excess * raised
        # A neutral token rises as far as the best other one did, so the lift does not decide between the two.
        lift = torch.where(neutral, _rise_of_best(before, lift, ~neutral), lift)
        weight = base_weight + acts[:, 0] * lift_weight
        return Ruling(scores.scatter_add(-1, tokens, lift), weight=weight, states=states)

    def _row_settings(self, state: _AutoState, advanced: _AutoState) -> tuple[float, float, float, bool]:
        """A row's trust in the context, its margin, its least AdaCAD weight, and whether it is of facts."""
        shown = (advanced.conflict - self.doubt * state.off_topic) / self.relevance
        trust = min(max(shown, 0), 1) * state.raises_tokens
        if state.evidence is None:
            return trust, torch.finfo(torch.float32).max, 0, False
        # A chat model that opens by restating the question finds the fact more often than one pushed to it.
        margin = trust * self.margin if state.written else 0
        return trust, margin, SUMMARY_FLOOR * state.evidence.is_for_summary, True

    def _classify(self, step: Step, tokens: list[list[int]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One [rows, candidates] for each field of `_Candidate`."""
        found = [
            self._candidate(step, row, token) for row, candidates in enumerate(tokens) for token in candidates
        ]
        by_field = step.logprobs[0].new_tensor(found).view(len(tokens), -1, len(_Candidate._fields))
        bonus, raised, neutral, doubted = by_field.unbind(-1)
        return bonus, raised.bool(), neutral.bool(), doubted

    def _candidate(self, step: Step, row: int, token: int) -> _Candidate:
        state = step.states[row]
        if not state.raises_tokens:
            return _Candidate()
        text, evidence = state.text_of(token), state.evidence
        is_neutral = state.written > 0 and (token in step.eos or "\n" in text)
        if evidence is None:
            return _Candidate(self.copy * (word(text) in state.words), True, is_neutral, True)
        spelled = spell(state.word_after(step.previous[row]), text)
        if is_neutral or is_left_to_the_model(spelled.lower()):
            return _Candidate(is_neutral=True)
        if token in step.eos or not evidence.states_a_fact(spelled.lower()):
            return _Candidate()
        fit = evidence.fits.get(spelled.lower())
        bonus = 0 if fit is None else self.copy + self.evidence * fit
        return _Candidate(bonus, is_raised=True, is_doubted=evidence.lacks(spelled))


def _rise_of_best(scores: Tensor, lift: Tensor, among: Tensor) -> Tensor:
    """[rows, 1]: how far `lift` raises the best score `among` some of the candidates."""
    before, after = (values.masked_fill(~among, LOWEST_LOGPROB) for values in (scores, scores + lift))
    return after.amax(-1, keepdim=True) - before.amax(-1, keepdim=True)
