from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import regex
import torch
from torch import Tensor

from counterpoint.methods.apply import LOWEST_LOGPROB
from counterpoint.methods.base import Branch, ContextContrast, Opening, Ruling, Step, option
from counterpoint.methods.maths import jsd
from counterpoint.prompts.templates import TEMPLATES

CANDIDATES = 24
STAND_IN = "N/A"
# A word's first five letters. Shorter words mostly say nothing of a topic.
_STEM = regex.compile(r"\b\w{5}")


@dataclass(frozen=True)
class _Progress:
    words: frozenset[str]
    """Those that the context brings to the prompt."""
    text_of: Callable[[int], str]
    off_topic: bool
    conflict: float | None = None
    """The largest JSD so far, if a token has been written."""


@dataclass(frozen=True, kw_only=True)
class Auto(ContextContrast):
    """Raises what the context supports, once it shows itself relevant. For short answers from documents."""

    name = "auto"

    alpha: float = option(0.25, "Added to the JSD to give the weight of the contrast.", ge=0)
    copy: float = option(2.0, "The bonus, in nats, of a word that stands in the context.", ge=0)
    relevance: float = option(0.1, "The JSD from which the context counts in full.", gt=0)
    doubt: float = option(0.1, "Taken off that JSD if the context shares no word with the question.", ge=0)

    def branches(self) -> tuple[Branch, ...]:
        # A prompt of another shape would make the contrast favour the template's own words.
        return Branch(), Branch("context-free", context=False, stand_in=STAND_IN)

    def opening_state(self, opening: Opening) -> _Progress:
        prompts = [[opening.text_of(token) for token in own] for own in opening.prompts]
        ours, theirs = (set(map(_word, own)) for own in prompts)
        words = frozenset(word for word in ours - theirs if any(map(str.isalnum, word)))
        return _Progress(words, opening.text_of, _off_topic(*map("".join, prompts)))

    def rule(self, step: Step) -> Ruling:
        with_context, without = step.logprobs
        divergence = jsd(with_context, without)
        states = [
            replace(state, conflict=max(state.conflict or 0.0, found))
            for state, found in zip(step.states, divergence.tolist(), strict=True)
        ]
        evidence = divergence.new_tensor([state.conflict - self.doubt * state.off_topic for state in states])
        trust = (evidence / self.relevance).clamp(0, 1)
        weight = trust * (self.alpha + divergence)

        count = min(CANDIDATES, with_context.shape[-1])
        without_banned = with_context.masked_fill(~step.allowed, LOWEST_LOGPROB)
        logprobs, tokens = without_banned.topk(count)  # [rows, count]
        copied, ending = _classify(step, tokens.where(logprobs > LOWEST_LOGPROB, tokens[:, :1]))
        gain = (logprobs - without.gather(-1, tokens)).clamp_min(0)
        lift = weight[:, None] * gain + self.copy * trust[:, None] * copied

        def best_going_on(scores: Tensor) -> Tensor:
            return scores.masked_fill(ending, LOWEST_LOGPROB).amax(-1, keepdim=True)

        # An ending rises as far as the best way to go on did, so the main branch decides between the two.
        lift = torch.where(ending, best_going_on(logprobs + lift) - best_going_on(logprobs), lift)
        return Ruling(with_context.scatter_add(-1, tokens, lift), weight=weight, states=states)


def _word(text: str) -> str:
    return text.strip().lower()


def _stems(text: str) -> Counter[str]:
    return Counter(_STEM.findall(text.lower()))


_TEMPLATE_STEMS = frozenset(_stems(" ".join(template.with_context for template in TEMPLATES.values())))


def _off_topic(prompt: str, without_context: str) -> bool:
    """Whether the prompt has words of its own beside the context, and the context has none of them."""
    around = _stems(without_context)
    asked = around.keys() - _TEMPLATE_STEMS
    return bool(asked) and asked.isdisjoint(_stems(prompt) - around)


def _classify(step: Step, tokens: Tensor) -> tuple[Tensor, ...]:
    """[rows, candidates] twice: the words of the context, and the ends of a text or line that has begun."""

    def kinds(state: _Progress, token: int) -> tuple[bool, bool]:
        text = state.text_of(token)
        return _word(text) in state.words, state.conflict is not None and (token in step.eos or "\n" in text)

    rows = zip(step.states, tokens.tolist(), strict=True)
    found = [[kinds(state, token) for token in own] for state, own in rows]
    return torch.tensor(found, device=tokens.device).unbind(-1)
