"""Reads a sentence's specifics: its figures, with their units, and its names."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import regex

from counterpoint.words import NEGATIONS, Word

_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
# These have other senses too, so they are figures only when set against one.
_FIGURE_WORDS = {"zero": "0", "one": "1"} | {word: str(n) for n, word in enumerate(_ORDINALS.split(), 1)}
# Each group is the spellings of one unit, without a plural's s.
_UNITS = (
    "second sec, minute min, hour hr h, day, week, month, year yr, decade, percent, "
    "mcg, mg milligram, g gram, kg kilogram kilo, tonne ton, oz ounce, "
    "ml millilitre milliliter, l litre liter, "
    "mm millimetre millimeter, cm centimetre centimeter, metre meter, km kilometre kilometer, mile, "
    "inch inche, foot feet ft, kb kilobyte, mb megabyte, gb gigabyte, tb terabyte, "
    "hundred, thousand, million, billion bn, trillion"
)
_UNIT_OF = {name: group.split()[0] for group in _UNITS.split(",") for name in group.split()}
_CURRENCY_OF = {"dollar": "$", "usd": "$", "euro": "€", "eur": "€", "gbp": "£", "yen": "¥", "rupee": "₹"}
_CURRENCY_SIGN = regex.compile(r"\p{Sc}")
_VERBS_AFTER_A_SUBJECT = frozenset({
    "is", "isn", "are", "aren", "was", "wasn", "were", "weren", "has", "hasn", "have", "haven", "had", "do",
    "don", "does", "doesn", "did", "didn", "will", "won", "can",
})  # fmt: skip
# With one of these, a name is still the same one, as in Russia and Russian.
_NAME_ENDINGS = frozenset({"s", "es", "n", "ns", "an", "ans", "ian", "ians", "ese", "i", "is"})
# A name of up to this many letters may be short for a longer one, as Sept is.
SHORT_NAME = 4


@dataclass(frozen=True)
class Specific:
    """A figure or a name. A `numeral` is one character of a number in Chinese or Japanese."""

    kind: Literal["figure", "numeral", "name"]
    value: str
    unit: str | None = None
    currency: str | None = None

    def differs_from(self, other: "Specific") -> bool:
        """Whether the two are of one kind, and cannot be spellings of one thing."""
        if self.kind != other.kind or self.value == other.value:
            return False
        return self.kind != "name" or not _may_be_one_name(self.value, other.value)

    def has_other_unit_than(self, other: "Specific") -> bool:
        """Whether both name a unit, or both a currency, and not the same."""
        pairs = (self.unit, other.unit), (self.currency, other.currency)
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)


@dataclass(frozen=True)
class Sentence:
    """The `words` of one sentence, and the `text` in which they stand."""

    text: str
    words: Sequence[Word]

    @cached_property
    def keys(self) -> list[str]:
        """What its words are matched by. Johnson is not Johnston, though `closed` is `closes`."""
        return [word.form if word.is_capitalised else word.stem for word in self.words]

    @cached_property
    def stems(self) -> frozenset[str]:
        """The stems of its words with content."""
        return frozenset(word.stem for word in self.words if word.has_content)

    @cached_property
    def specifics(self) -> dict[Word, Specific]:
        """Its figures and names, by their words."""
        return {word: found for place, word in enumerate(self.words) if (found := self._specific_at(place))}

    def specifics_among(self, words: Collection[Word]) -> list[Specific]:
        """Return the specifics that some of its words are."""
        return [self.specifics[word] for word in words if word in self.specifics]

    def _specific_at(self, place: int) -> Specific | None:
        word = self.words[place]
        if word.is_number or word.form in _FIGURE_WORDS:
            following = "".join(after.singular for after in self.words[place + 1 : place + 2])
            sign = _CURRENCY_SIGN.search(self.text, max(word.start - 1, 0), word.end + 1)
            currency = sign[0] if sign else _CURRENCY_OF.get(following)
            value = _FIGURE_WORDS.get(word.form, word.form)
            return Specific("figure", value, _UNIT_OF.get(following), currency)
        if word.form.isnumeric():
            return Specific("numeral", word.form)
        return Specific("name", word.form) if self._is_name(place) else None

    def _is_name(self, place: int) -> bool:
        word = self.words[place]
        if not word.is_capitalised or word.form in NEGATIONS:
            return False
        if place:
            # "May" and the "A" of "hepatitis A" are names, unless they open a quotation or a list.
            follows_a_word = word.start == self.words[place - 1].end + 1
            return word.has_content or (follows_a_word and word.form not in ("i", "the"))
        if len(self.words) == 1 or not word.has_content:
            return word.has_content
        # Any word may begin a sentence. In "Stir the soup" or "Finally, it rained" it is no name.
        following = self.words[1]
        is_subject = following.has_content or following.form in _VERBS_AFTER_A_SUBJECT
        return is_subject and following.start == word.end + 1 and not word.form.endswith(("ly", "ing"))


def _may_be_one_name(one: str, two: str) -> bool:
    """Whether one name may shorten the other, as CA does California, and Russia does Russian."""
    short, long = sorted((one, two), key=len)
    if long.startswith(short):
        return len(short) <= SHORT_NAME or long.removeprefix(short) in _NAME_ENDINGS
    return len(short) <= 2 < len(long) and short[0] == long[0]
