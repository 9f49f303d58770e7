"""Finds where a claim follows the documents' sentences, but with another figure, unit, name or negation.

Such a claim shares nearly all its words with them, so word overlap and the model both tend to pass it.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from difflib import SequenceMatcher
from itertools import product, takewhile

import regex

from counterpoint.checking.negations import CLAUSE_OPENERS, turns_round
from counterpoint.checking.specifics import Sentence, Specific
from counterpoint.words import UNSPACED, Word

# A claim follows a sentence that holds this share of its words.
FOLLOWED_SHARE = 0.7
MAX_REPLACED_WORDS = 3
# What stands beside a specific counts as its place once it has this many words, one of them with content.
LEAST_NEIGHBOURS = 2
_JOINING = frozenset({"and", "or", "of"})
_CHARACTER = regex.compile(rf"[{UNSPACED}]")

_Replacement = tuple[Sequence[Word], Sequence[Word]]


def alters(claim: Sentence, closest: Sequence[Sentence], unknown: Set[Word], borne_out: Set[Word]) -> bool:
    """Whether the claim changes a fact of the documents' `closest` sentences.

    `unknown` is its words that the documents lack. Its negations that are `borne_out` change nothing.
    """
    return (
        _replaces_a_specific(claim, closest)
        or _misplaces_a_specific(claim, closest)
        or any(_brings_another_name(claim, source, unknown) for source in closest[:1])
        or _changes_a_unit(claim, closest)
        or turns_round(claim, closest, borne_out)
    )


def _replaces_a_specific(claim: Sentence, closest: Sequence[Sentence]) -> bool:
    """Compares the claim with the sentence that it follows best. Of equally good ones, any may clear it."""
    verdicts = []
    least = max(2, min(FOLLOWED_SHARE * len(claim.words), len(claim.words) - MAX_REPLACED_WORDS))
    for source in closest:
        matcher = SequenceMatcher(None, claim.keys, source.keys, autojunk=False)
        matched = sum(block.size for block in matcher.get_matching_blocks())
        if matched >= least:
            replacements = list(_replacements(claim.words, source.words, matcher))
            is_altered = _respells(replacements, len(claim.words) - matched) or any(
                _differ(
                    _lacked_by(source, claim.specifics_among(new)),
                    _lacked_by(claim, source.specifics_among(old)),
                )
                for new, old in replacements
            )
            verdicts.append((-matched, is_altered))
    return bool(verdicts) and min(verdicts)[1]


def _respells(replacements: Sequence[_Replacement], unmatched: int) -> bool:
    """Whether a few characters are all that changed. Chinese and its like have no capitals to mark a name."""
    return any(
        len(new) == unmatched <= len(old) and all(_CHARACTER.fullmatch(word.form) for word in (*new, *old))
        for new, old in replacements
    )


def _replacements(
    claim: Sequence[Word], source: Sequence[Word], matcher: "SequenceMatcher[str]"
) -> Iterator[_Replacement]:
    """Each short stretch of the claim that stands in place of one of the source, with that one."""
    for change, start, end, source_start, source_end in matcher.get_opcodes():
        new, old = claim[start:end], source[source_start:source_end]
        # Where the claim begins or ends inside the source, only the words next to the shared ones count.
        if start == 0:
            old = old[-MAX_REPLACED_WORDS:]
        elif end == len(claim):
            old = old[:MAX_REPLACED_WORDS]
        if change == "replace" and max(len(new), len(old)) <= MAX_REPLACED_WORDS:
            yield new, old


def _misplaces_a_specific(claim: Sentence, closest: Sequence[Sentence]) -> bool:
    """Whether it has only a source's words, but a specific in another's place, as with swapped prices."""
    rearranged = [
        source
        for source in closest
        if claim.stems <= source.stems and len(claim.words) <= 2 * len(source.words)
    ]
    if not rearranged:
        return False
    for (word, specific), side in product(claim.specifics.items(), (-1, 1)):
        place = _neighbours(claim, word, side)
        if not place:
            continue
        is_replaced = any(_differ([specific], _standing_at(source, place, side)) for source in rearranged)
        stands_there = any(
            other.kind == specific.kind and not specific.differs_from(other)
            for source in closest
            for other in _standing_at(source, place, side)
        )
        if is_replaced and not stands_there:
            return True
    return False


def _standing_at(sentence: Sentence, neighbours: list[str], side: int) -> list[Specific]:
    """The specifics with these neighbours on that side, each with the rest of its name, list or range."""
    found = []
    for word in sentence.specifics:
        if _neighbours(sentence, word, side) == neighbours:
            away = sentence.words[sentence.words.index(word) :: -side]
            run = takewhile(lambda part: part in sentence.specifics or part.form in _JOINING, away)
            found += sentence.specifics_among(list(run))
    return found


def _neighbours(sentence: Sentence, word: Word, side: int) -> list[str]:
    """The keys of the words on one side of a word, as far as they tell its place. Otherwise none."""
    start = sentence.words.index(word)
    places = range(start + side, len(sentence.words) if side > 0 else -1, side)
    for count, place in enumerate(places, 1):
        found = sentence.words[place]
        if found.form in CLAUSE_OPENERS or (count == 1 and found in sentence.specifics):
            break
        if count >= LEAST_NEIGHBOURS and found.has_content:
            return [sentence.keys[near] for near in places[:count]]
    return []


def _brings_another_name(claim: Sentence, source: Sentence, unknown: Set[Word]) -> bool:
    """Whether the claim says what its source does, in any order, but of a name that the documents lack."""
    lacking = [word for word in unknown if word.form != "yes"]
    new = [specific for specific in claim.specifics_among(lacking) if specific.kind == "name"]
    rest = claim.stems - {word.stem for word in unknown}
    is_only_names = len(new) == len(lacking) and lacking != list(claim.words[:1])
    if not (is_only_names and len(rest) >= LEAST_NEIGHBOURS and rest <= source.stems):
        return False
    old = [specific for specific in _lacked_by(claim, source.specifics.values()) if specific.kind == "name"]
    return bool(old) and any(all(name.differs_from(other) for other in old) for name in new)


def _changes_a_unit(claim: Sentence, closest: Sequence[Sentence]) -> bool:
    """Whether the documents give one of the claim's figures only in other units, as 5 mg for 5 g."""
    theirs = [specific for source in closest for specific in source.specifics.values()]
    for specific in claim.specifics.values():
        same = [other for other in theirs if other.value == specific.value]
        if same and all(specific.has_other_unit_than(other) for other in same):
            return True
    return False


def _lacked_by(sentence: Sentence, specifics: Iterable[Specific]) -> list[Specific]:
    values = {word.form for word in sentence.words} | {found.value for found in sentence.specifics.values()}
    return [specific for specific in specifics if specific.value not in values]


def _differ(new: Sequence[Specific], old: Sequence[Specific]) -> bool:
    return any(one.differs_from(two) for one, two in product(new, old))
