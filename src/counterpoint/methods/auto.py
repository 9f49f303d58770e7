"""`auto`: a context contrast with a bonus for copying, which acts only once the context has mattered."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import regex
import torch
from torch import Tensor

from counterpoint.methods.apply import LOWEST_LOGPROB
from counterpoint.methods.base import Branch, ContextContrast, Opening, Ruling, Step, option
from counterpoint.methods.maths import jsd

# Only this many of the main branch's best tokens are raised.
CANDIDATES = 24
STAND_IN = "N/A"
# A word's first five letters. Shorter words mostly say nothing of a topic.
STEM_LETTERS = 5
_STEM = regex.compile(rf"\b\w{{{STEM_LETTERS}}}")
# The stems in the built-in prompt templates, which say nothing of a topic either.
TEMPLATE_STEMS = frozenset(
    {"above", "answe", "conte", "docum", "focus", "follo", "lengt", "liste", "provi"}
    | {"quest", "refer", "sente", "shoul", "summa", "three", "topic", "using", "words"}
)
# What a token that holds part of a character decodes to.
_PARTIAL = "\N{REPLACEMENT CHARACTER}"
# Stems are no words in these scripts, which have no spaces or very short words. Unicode names them so.
_SCRIPTS_WITHOUT_STEMS = frozenset(
    {"CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "REPLACEMENT"}
)


@dataclass(frozen=True)
class _AutoState:
    """`auto`'s state for one sequence."""

    words: frozenset[str]
    """The tokens, lower-cased and stripped, that the context brings to the prompt."""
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
        """Return the prompt with its context, and the same prompt with a stand-in for it."""
        # A prompt of another shape would make the contrast favour the template's own words.
        return Branch(), Branch("context-free", context=False, stand_in=STAND_IN)

    def opening_state(self, opening: Opening) -> _AutoState:
        """Find the words that the context adds to the prompt, and whether it is off topic."""
        with_context, without = (list(map(opening.text_of, prompt)) for prompt in opening.prompts)
        added = set(map(_word, with_context)) - set(map(_word, without))
        words = frozenset(word for word in added if any(map(str.isalnum, word)))
        return _AutoState(words, opening.text_of, _off_topic("".join(with_context), "".join(without)))

    def rule(self, step: Step) -> Ruling:
        """Raise the best tokens that the context favours or holds, as far as the context is trusted."""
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


def _off_topic(prompt: str, without_context: str) -> bool:
    """Whether the question's words can be compared with the context's, and the context has none of them."""
    around = _stems(without_context)
    asked = around.keys() - TEMPLATE_STEMS
    if not asked or not asked.isdisjoint(_stems(prompt) - around):
        return False
    outside = Counter(without_context)
    in_context = _letters_by_script(Counter(prompt) - outside)
    context_script = max(in_context, key=in_context.__getitem__, default="LATIN")
    # Templates are in Latin letters, so a word's worth of any other script is the question's.
    in_question = _letters_by_script(outside)
    in_question["LATIN"] = STEM_LETTERS - 1
    question_script = max(in_question, key=lambda script: (in_question[script], script == "LATIN"))
    return context_script == question_script and context_script not in _SCRIPTS_WITHOUT_STEMS


def _letters_by_script(characters: Counter[str]) -> Counter[str]:
    scripts: Counter[str] = Counter()
    for character, count in characters.items():
        if character.isalpha() or character == _PARTIAL:
            scripts[unicodedata.name(character, "").partition(" ")[0]] += count
    return scripts


def _classify(step: Step, tokens: Tensor) -> tuple[Tensor, ...]:
    """Two boolean [rows, candidates]: the context's words, and the ends of a text or line that has begun."""

    def kinds(state: _AutoState, token: int) -> tuple[bool, bool]:
        text = state.text_of(token)
        return _word(text) in state.words, state.conflict is not None and (token in step.eos or "\n" in text)

    found = []
    for state, candidates in zip(step.states, tokens.tolist(), strict=True):
        found.append([kinds(state, token) for token in candidates])
    return torch.tensor(found, device=tokens.device).unbind(-1)
