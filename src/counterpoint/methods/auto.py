"""`auto`: a context contrast with a bonus for copying, which acts only once the context has mattered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from counterpoint.methods.apply import LOWEST_LOGPROB
from counterpoint.methods.base import Branch, ContextContrast, Opening, Ruling, Step, option
from counterpoint.methods.evidence import Evidence, added_words, is_off_topic, read_evidence, spell, word
from counterpoint.methods.maths import jsd

# Only this many of the main branch's best tokens are raised.
CANDIDATES = 24
STAND_IN = "N/A"
# A chat answer gets bonuses for this many tokens. It has named its fact by then, and would go on to copy.
OPENING_TOKENS = 32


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
        begun = self.word_after(*previous) if self.evidence else ""
        return replace(self, conflict=max(self.conflict, divergence), written=self.written + 1, begun=begun)

    @property
    def has_bonuses(self) -> bool:
        """False once a chat answer is under way, and where nothing is asked, as in a summary."""
        return self.evidence is None or (self.written < OPENING_TOKENS and bool(self.evidence.fits))


@dataclass(frozen=True, kw_only=True)
class Auto(ContextContrast):
    """Raises what the context supports, once it shows itself relevant. For answers from documents."""

    name = "auto"

    alpha: float = option(0.25, "Added to the JSD to give the weight of the contrast.", ge=0)
    copy: float = option(2.0, "The bonus, in nats, of a word that stands in the context.", ge=0)
    relevance: float = option(0.1, "The JSD from which the context counts in full.", gt=0)
    doubt: float = option(0.1, "Taken off that JSD if the context shares no word with the question.", ge=0)
    facts: bool | None = option(None, "Raise only tokens that state a fact. By default, in a chat.")
    evidence: float = option(3.0, "With facts: the bonus of a word in the sentence that fits best.", ge=0)
    span: float = option(1.0, "With facts: the bonus of a token that goes on with a quotation.", ge=0)
    margin: float = option(1.0, "With facts: the most that the best fact gains on other tokens.", ge=0)

    def branches(self) -> tuple[Branch, ...]:
        """Return the prompt with its context, and the same prompt with a stand-in for it."""
        # A prompt of another shape would make the contrast favour the template's own words.
        return Branch(), Branch("context-free", context=False, stand_in=STAND_IN)

    def opening_state(self, opening: Opening) -> _AutoState:
        """Read what the context adds to the prompt, and whether it is off topic."""
        only_facts = opening.chat if self.facts is None else self.facts
        evidence = read_evidence(opening) if only_facts else None
        return _AutoState(added_words(opening), opening.text_of, is_off_topic(opening), evidence)

    def rule(self, step: Step) -> Ruling:
        """Raise the best tokens that the context favours or holds, as far as the context is trusted."""
        with_context, without = step.logprobs
        divergence = jsd(with_context, without)
        count = min(CANDIDATES, with_context.shape[-1])
        without_banned = with_context.masked_fill(~step.allowed, LOWEST_LOGPROB)
        logprobs, tokens = without_banned.topk(count)  # [rows, count]
        candidates = tokens.where(logprobs > LOWEST_LOGPROB, tokens[:, :1])
        # One read from the device for both. A float32 holds any token id exactly.
        rows = torch.cat([divergence[:, None], candidates.to(divergence)], dim=1).tolist()
        states = [
            state.advanced(found[0], step.previous[row : row + 1])
            for row, (state, found) in enumerate(zip(step.states, rows, strict=True))
        ]
        shown = divergence.new_tensor([state.conflict - self.doubt * state.off_topic for state in states])
        trust = (shown / self.relevance).clamp(0, 1)[:, None]
        weight = trust * (self.alpha + divergence[:, None])

        bonus, raised, ending = self._classify(step, [list(map(int, found[1:])) for found in rows])
        gain = (logprobs - without.gather(-1, tokens)).clamp_min(0)
        lift = (weight * gain + trust * bonus) * raised

        def rise_of_best(among: Tensor) -> Tensor:
            before, after = (
                scores.masked_fill(~among, LOWEST_LOGPROB) for scores in (logprobs, logprobs + lift)
            )
            return after.amax(-1, keepdim=True) - before.amax(-1, keepdim=True)

        # The lift chooses between facts, but the main branch keeps most of its say on where one belongs.
        margins = divergence.new_tensor([self._margin(state) for state in step.states])[:, None]
        excess = (rise_of_best(raised) - trust * margins).clamp_min(0)
        lift = lift - excess * raised
        # An ending rises as far as the best way to go on did, so the main branch decides between the two.
        lift = torch.where(ending, rise_of_best(~ending), lift)
        return Ruling(with_context.scatter_add(-1, tokens, lift), weight=weight[:, 0], states=states)

    def _margin(self, state: _AutoState) -> float:
        if state.evidence is None:
            return torch.finfo(torch.float32).max
        # A chat model that opens by restating the question finds the fact more often than one pushed to it.
        return self.margin if state.has_bonuses and state.written else 0.0

    def _classify(self, step: Step, tokens: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        """Three [rows, candidates]: the bonus, whether a token may be raised, and whether it ends a line."""
        found = []
        for row, (state, candidates) in enumerate(zip(step.states, tokens, strict=True)):
            for token in candidates:
                text = state.text_of(token)
                if state.evidence is None:
                    bonus, is_raised = self.copy * (word(text) in state.words), True
                else:
                    spelled = spell(state.word_after(step.previous[row]), text)
                    is_raised = token not in step.eos and state.evidence.states_a_fact(spelled)
                    bonus = state.has_bonuses * self._bonus(
                        state.evidence, spelled, (step.previous[row], token)
                    )
                found.append((bonus, is_raised, state.written > 0 and (token in step.eos or "\n" in text)))
        bonuses, raised, ending = step.logprobs[0].new_tensor(found).view(len(tokens), -1, 3).unbind(-1)
        return bonuses, raised.bool(), ending.bool()

    def _bonus(self, evidence: Evidence, spelled: str, pair: tuple[int, int]) -> float:
        fit = evidence.fits.get(spelled)
        return (0 if fit is None else self.copy + self.evidence * fit) + self.span * (pair in evidence.pairs)
