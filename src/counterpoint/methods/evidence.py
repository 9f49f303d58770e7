"""What `auto` reads from a pair of prompts: the context's words, and how well each bears on the question."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import regex

from counterpoint.methods.base import Opening
from counterpoint.sentences import Edges, sentence_spans
from counterpoint.sequences import common_length
from counterpoint.words import FUNCTION_WORDS, NEGATIONS, UNSPACED, find_words

# A word's first five letters. Shorter words mostly say nothing of a topic.
STEM_LETTERS = 5
_STEM = regex.compile(rf"\b\w{{{STEM_LETTERS}}}")
# The stems in the built-in prompt templates, which say nothing of a topic either.
TEMPLATE_STEMS = frozenset(
    {"above", "answe", "conte", "docum", "focus", "follo", "lengt", "liste", "provi"}
    | {"quest", "refer", "sente", "shoul", "summa", "three", "topic", "using", "words"}
)
_INSTRUCTION = "Using only the references listed above,"
_SPACED_LETTER = regex.compile(rf"[\w--[_{UNSPACED}]]", regex.V1)
_SPACED_WORD = regex.compile(rf"{_SPACED_LETTER.pattern}+", regex.V1)
_FOREIGN_LETTER = regex.compile(rf"[\p{{L}}--[\p{{Latin}}{UNSPACED}]]", regex.V1)
# Where a script has no spaces, a word may start at any character.
_UNSPACED_WORD = regex.compile(rf"[{UNSPACED}]{{1,4}}")
LONGEST_WORD = 40
# What a token that holds part of a character decodes to.
_PARTIAL = "\N{REPLACEMENT CHARACTER}"
# Stems are no words in these scripts, which have no spaces or very short words. Unicode names them so.
_SCRIPTS_WITHOUT_STEMS = frozenset(
    {"CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "REPLACEMENT"}
)
# A document that holds "no" somewhere is no reason to answer with it.
_YES_OR_NO = NEGATIONS | {
    "yes",
    "ja",
    "nein",
    "sí",
    "sì",
    "oui",
    "non",
    "sim",
    "да",
    "нет",
    "是",
    "نعم",
    "لا",
}
_FULL_STOPS = frozenset(".!?\N{IDEOGRAPHIC FULL STOP}")


@dataclass(frozen=True)
class Evidence:
    """What a chat prompt's context offers towards an answer. Its words are in lower case."""

    asked: frozenset[str]
    """The question's words, each as far as every one of its tokens. An answer only repeats these."""
    fits: Mapping[str, float]
    """For every start of a word that the context adds, how well its best sentence fits the question, to 1."""
    is_for_summary: bool

    def states_a_fact(self, spelled: str) -> bool:
        """Whether a word that is `spelled` so far could be the answer, and not the sentence around it."""
        if spelled.isdigit() or _PARTIAL in spelled:
            return True
        return any(map(str.isalnum, spelled)) and spelled not in FUNCTION_WORDS and spelled not in self.asked

    def lacks(self, spelled: str) -> bool:
        """Whether a fact that is `spelled` so far is a name or a number, and not one of the context's."""
        return not spelled[:1].islower() and spelled.lower() not in self.fits


def is_left_to_the_model(spelled: str) -> bool:
    """Whether a word says yes or no, or ends a sentence. The context's words have no say in that."""
    return spelled in _YES_OR_NO or spelled in _FULL_STOPS


def spell(begun: str, text: str) -> str:
    """Return the word so far, once a token with this text follows the one that is `begun`."""
    goes_on = _SPACED_LETTER.match(begun[-1:]) and _SPACED_LETTER.match(text)
    return begun + text if goes_on else text.strip()


def word(text: str) -> str:
    """Return a token's text without its case and its spaces."""
    return text.strip().lower()


def added_words(opening: Opening) -> frozenset[str]:
    """Return the words that only the prompt with the context holds."""
    with_context, without = ({word(opening.text_of(token)) for token in prompt} for prompt in opening.prompts)
    return frozenset(added for added in with_context - without if any(map(str.isalnum, added)))


def read_evidence(opening: Opening) -> Evidence:
    """Find the context, as the tokens in which the two prompts differ, and weigh it against the question."""
    main, bare = map(list, opening.prompts)
    start = common_length(main, bare)
    end = len(main) - common_length(main[start:][::-1], bare[start:][::-1])
    pieces = [opening.text_of(token) for token in main[start:end]]
    # The built-in instruction goes when the context does, but is no part of it.
    context = "".join(pieces).rsplit(_INSTRUCTION, 1)[0]

    question, is_for_summary = opening.asked.question.lower(), opening.asked.summary
    stems = {found.stem for found in find_words(question) if found.has_content} - TEMPLATE_STEMS
    spellings = set(map(str.lower, accumulate(map(opening.text_of, bare), spell, initial="")))
    asked = frozenset(spelled for spelled in spellings if spelled in question)
    offers_facts = stems and not is_for_summary and not _is_spelled_out(pieces)
    return Evidence(asked, _word_fits(context, stems, asked) if offers_facts else {}, is_for_summary)


def _is_spelled_out(pieces: Sequence[str]) -> bool:
    """Whether the tokenizer has no words for this script, so that any token starts some word of a context."""
    with_letters = [word(piece) for piece in pieces if _PARTIAL in piece or any(map(str.isalpha, piece))]
    fragments = sum(_PARTIAL in piece or bool(_FOREIGN_LETTER.fullmatch(piece)) for piece in with_letters)
    return 2 * fragments > len(with_letters)


def _sentence_fits(context: str, stems: set[str]) -> dict[Edges, float]:
    """Return how well each sentence fits a question: by the `stems` that it holds, the rarer the more."""
    spans = sentence_spans(context, numbers=True)
    shared = [stems & {found.stem for found in find_words(context, *span)} for span in spans]
    holders = Counter(stem for found in shared for stem in found)
    scores = [math.fsum(math.log(1 + len(spans) / holders[stem]) for stem in found) for found in shared]
    return dict(zip(spans, scores, strict=True))


def _word_fits(context: str, stems: set[str], asked: frozenset[str]) -> dict[str, float]:
    scores = _sentence_fits(context, stems)
    best = max(scores.values(), default=0) or 1
    fits = {}
    for (start, end), score in sorted(scores.items(), key=lambda item: item[1]):
        sentence = context[start:end].lower()
        added = {*_SPACED_WORD.findall(sentence), *_UNSPACED_WORD.findall(sentence, overlapped=True)}
        for found in added - asked - FUNCTION_WORDS:
            fits.update(
                {found[:length]: score / best for length in range(1, min(len(found), LONGEST_WORD) + 1)}
            )
    return fits


def names_a_topic(question: str) -> bool:
    """Whether a question has a word that is long enough for `is_off_topic` to compare."""
    return bool(_stems(question).keys() - TEMPLATE_STEMS)


def is_off_topic(opening: Opening) -> bool:
    """Whether the question's words can be compared with the context's, and the context has none of them."""
    prompt, without_context = ("".join(map(opening.text_of, tokens)) for tokens in opening.prompts)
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


def _stems(text: str) -> Counter[str]:
    return Counter(_STEM.findall(text.lower()))
