"""Finds where a claim denies what the documents assert, or asserts what they deny."""

from collections.abc import Sequence, Set

from counterpoint.checking.specifics import Sentence
from counterpoint.words import NEGATIONS, Word

CLAUSE_OPENERS = frozenset({"and", "but", "although", "though", "while", "whereas", "because", "if", "so"})
_DENIALS = NEGATIONS | {"none", "neither", "nor", "nobody", "nothing"}
# These go with a negation, as in "doesn't", "not yet approved" and "no evidence that it works".
_PASSED_OVER = frozenset({
    "isn", "aren", "wasn", "weren", "hasn", "haven", "hadn", "don", "doesn", "didn", "couldn", "shouldn",
    "wouldn", "ne", "n", "yet", "longer", "currently", "ever", "always", "still", "evidence", "proof", "sign",
})  # fmt: skip


def turns_round(claim: Sentence, closest: Sequence[Sentence], borne_out: Set[Word]) -> bool:
    """Whether the claim and a source have a clause with the same words, which only one of them denies.

    A negation that is `borne_out` in another way does not count.
    """
    theirs = [(source, _clauses(source.words)) for source in closest]
    for clause in _clauses(claim.words):
        stems = [word.stem for word in clause if _can_be_denied(word) and not _is_wont(word, claim.text)]
        verdicts = []
        for source, others in theirs:
            for other in others if stems and source.stems.issuperset(stems) else ():
                shared = {word.stem for word in other}.intersection(stems)
                if stems[-1] in shared:
                    verdicts.append((-len(shared), _are_opposed(clause, other, shared, borne_out)))
        # The clause that shares most decides. Of equally good ones, any may clear it.
        if verdicts and min(verdicts)[1]:
            return True
    return False


def _clauses(words: Sequence[Word]) -> list[list[Word]]:
    clauses: list[list[Word]] = [[]]
    for word in words:
        if word.form in CLAUSE_OPENERS:
            clauses.append([])
        clauses[-1].append(word)
    return clauses


def _are_opposed(one: Sequence[Word], two: Sequence[Word], shared: Set[str], borne_out: Set[Word]) -> bool:
    """Whether one clause has a further negation, which is right before one of the `shared` stems."""
    fewer, more = sorted((_denied_stems(one), _denied_stems(two)), key=len)
    further = {stem for negation, stem in more.items() if negation not in borne_out} - set(fewer.values())
    return len(more) > len(fewer) and not shared.isdisjoint(further)


def _denied_stems(clause: Sequence[Word]) -> dict[Word, str | None]:
    """Each negation of a clause, with the stem of the word that it denies."""
    denied: dict[Word, str | None] = {}
    # At the end of its clause, as German often has it, a negation denies the word before.
    next_stem = next((word.stem for word in reversed(clause) if _can_be_denied(word)), None)
    next_start = 0
    for word in reversed(clause):
        if word.form in _DENIALS:
            # With punctuation after it, as in "No, it closed", it denies something else.
            denied[word] = next_stem if next_start <= word.end + 1 else None
        elif _can_be_denied(word):
            next_stem = word.stem
        next_start = word.start
    return denied


def _is_wont(word: Word, text: str) -> bool:
    return word.form == "won" and text[word.end : word.end + 1] in ("'", "\u2019")


def _can_be_denied(word: Word) -> bool:
    return word.has_content and word.form not in _DENIALS and word.form not in _PASSED_OVER
