"""Compares a claim with the yes-or-no fields of documents in JSON, such as `"OutdoorSeating": false`.

The name of such a field is in the document whatever its value, so word overlap alone would pass both
"It has outdoor seating" and its opposite.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import regex

from counterpoint.words import NEGATIONS, Word, find_words

_FIELD = regex.compile(
    r"""["']([\w -]{1,80})["']\s{0,9}:\s{0,9}"""
    r"""((?:true|false|null|True|False|None)\b|(?i:["'](?:yes|no)["']))"""
)
_VALUES = {"true": True, "yes": True, "false": False, "no": False, "null": None, "none": None}
_CAMEL_HUMP = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})")
_DENIALS = NEGATIONS | {"lack", "lacks", "lacking", "neither", "nor", "unavailable"}
# A denial reaches no further than one of these.
_TURNS = frozenset({"but", "although", "though", "however", "while", "whereas"})
# Nor does it reach past "and" before one of these, as in "It has no pool and has parking".
_NEW_PREDICATES = frozenset({"has", "have", "is", "are", "offers", "provides", "it", "they", "there"})
# After one of these, a denial is about what came before, as in "Parking is not available".
_LINKS = frozenset({"is", "isn", "are", "aren", "was", "wasn", "were", "weren"})


@dataclass(frozen=True)
class Field:
    """A name in the documents' JSON, with each value that it has there. `None` is JSON's `null`."""

    words: tuple[str, ...]
    """The name's words, in lower case and with no plural s."""
    values: frozenset[bool | None]


@dataclass(frozen=True)
class FieldComparison:
    """How a claim stands to the fields that it names."""

    confirmed: frozenset[Word]
    """The claim's words for the fields that agree with it."""
    denials: frozenset[Word]
    """Its words such as `no` that a field's `false` bears out."""
    disagrees: bool
    """Whether a field says the opposite of the claim, or is `null` and so says nothing."""


class FieldIndex:
    """The fields of some documents whose values are `true`, `false`, `null`, `"yes"` or `"no"`."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._by_word: dict[str, list[Field]] = {}
        for field in _read_fields(documents):
            for key in {field.words[-1], "".join(field.words)}:
                self._by_word.setdefault(key, []).append(field)

    def compare(self, claim: Sequence[Word]) -> FieldComparison:
        """Compares each clause of a claim with the fields that it names."""
        confirmed: set[Word] = set()
        denials: set[Word] = set()
        disagrees = False
        for clause in _reaches_of_a_denial(claim):
            for field, places in self._named_in(clause):
                denial = _denial_of(clause, places[-1])
                claimed = denial is None
                if claimed not in field.values:
                    disagrees = True
                    continue
                confirmed.update(clause[place] for place in places)
                if denial:
                    denials.add(denial)
        return FieldComparison(frozenset(confirmed), frozenset(denials), disagrees)

    def _named_in(self, clause: Sequence[Word]) -> Iterator[tuple[Field, list[int]]]:
        """Each field that the clause names, word by word or as one word, with the places of those words."""
        places = {word.singular: place for place, word in reversed(list(enumerate(clause)))}
        for key, place in places.items():
            for field in self._by_word.get(key, ()):
                if key == "".join(field.words):
                    yield field, [place]
                elif all(word in places for word in field.words):
                    yield field, [places[word] for word in field.words]


def _read_fields(documents: Iterable[str]) -> list[Field]:
    values: dict[str, set[bool | None]] = {}
    for document in documents:
        for name, value in _FIELD.findall(document):
            values.setdefault(name, set()).add(_VALUES[value.strip("\"'").lower()])
    names = {name: words for name in values if (words := find_words(_CAMEL_HUMP.sub(" ", name)))}
    # A word that opens several names, as in `ShopDelivers` and `ShopOpen`, tells none from another.
    openings = Counter(words[0].form for words in names.values())
    merged: dict[tuple[str, ...], set[bool | None]] = {}
    for name, words in names.items():
        is_prefix = len(words) > 1 and (openings[words[0].form] > 1 or not words[0].has_content)
        own = words[1:] if is_prefix else words
        # A name such as `not_available` turns its value round, so it is left to the other signs.
        if any(word.has_content for word in own) and _DENIALS.isdisjoint(word.form for word in words):
            merged.setdefault(tuple(word.singular for word in own), set()).update(values[name])
    return [Field(words, frozenset(found)) for words, found in merged.items()]


def _reaches_of_a_denial(claim: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """The claim's clauses. A list stays whole, since the "no" of "no pool and spa" covers both."""
    starts = [0]
    for place, (word, following) in enumerate(pairwise(claim)):
        if word.form in _TURNS or (word.form == "and" and following.form in _NEW_PREDICATES):
            starts.append(place)
    for start, end in zip(starts, [*starts[1:], len(claim)], strict=True):
        yield claim[start:end]


def _denial_of(clause: Sequence[Word], place: int) -> Word | None:
    """The word that denies the one at `place`: the nearest before it, or else one after the next link."""
    after_link = [word for link, word in pairwise(clause[place + 1 :]) if link.form in _LINKS]
    return next(
        (word for word in [*reversed(clause[:place]), *after_link[:1]] if word.form in _DENIALS), None
    )
