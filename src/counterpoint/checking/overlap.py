"""Word overlap for a claim: how much of it the documents lack, and whether it alters one of theirs."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise

from counterpoint.checking.sources import DocumentIndex, DocumentSentence
from counterpoint.words import Word

# Words count as present only in this many of the closest sentences. A long enough text holds every word.
NEARBY_SENTENCES = 48
# A claim is compared word by word with this many of the closest, if they hold this share of it in order.
ALIGNED_SENTENCES = 3
ALIGNED_SHARE = 0.7
MAX_REPLACED_WORDS = 3
# The t is that of "didn't".
NEGATIONS = frozenset({
    "no", "not", "t", "never", "cannot", "without", "nicht", "kein", "keine", "pas", "não", "не", "不", "没",
})  # fmt: skip
_AUXILIARIES = frozenset({
    "is", "isn", "are", "aren", "was", "wasn", "were", "weren", "has", "hasn", "have", "haven", "had", "do",
    "don", "does", "doesn", "did", "didn", "will", "won", "can",
})  # fmt: skip


@dataclass(frozen=True)
class Overlap:
    """How a claim's words compare with the documents'."""

    missing: Sequence[Word]
    """Its words that neither the documents nor the question have, apart from those such as `the`."""
    missing_share: float
    missing_pair_share: float
    """The share of its pairs of neighbouring words that the documents lack."""
    has_new_number: bool
    has_new_name: bool
    has_negation: bool
    alters_source: bool
    """Whether it follows a sentence of the documents, but with another number or name, or with a negation."""


def find_overlap(index: DocumentIndex, text: str, claim: Sequence[Word], question: Sequence[Word]) -> Overlap:
    """Compares the words of a `claim`, which stand in `text`, with the documents."""
    nearby = index.closest(claim, NEARBY_SENTENCES)
    stems = {word.stem for word in question}.union(*(sentence.stems for sentence in nearby))
    pairs = {(one.stem, two.stem) for sentence in nearby for one, two in pairwise(sentence.words)}

    content = [word for word in claim if word.has_content]
    missing = [word for word in content if word.stem not in stems]
    claim_pairs = [(one.stem, two.stem) for one, two in pairwise(claim) if one.has_content or two.has_content]
    missing_share = len(missing) / max(len(content), 1)
    missing_pairs = sum(pair not in pairs for pair in claim_pairs)
    return Overlap(
        missing=missing,
        missing_share=missing_share,
        missing_pair_share=missing_pairs / len(claim_pairs) if claim_pairs else missing_share,
        # A spelled number, as in "three reviews", is often counted by the writer and not quoted.
        has_new_number=any(word.is_number and not text[word.start].isalpha() for word in missing),
        has_new_name=any(word.is_capitalised and word is not claim[0] for word in missing),
        has_negation=any(word.form in NEGATIONS for word in claim),
        alters_source=_alters_source(claim, nearby[:ALIGNED_SENTENCES]),
    )


def _alters_source(claim: Sequence[Word], closest: Sequence[DocumentSentence]) -> bool:
    """Compares the claim with the sentence that it follows best. Of equally good ones, any may clear it."""
    verdicts = []
    for sentence in closest:
        matcher = SequenceMatcher(None, _keys(claim), _keys(sentence.words), autojunk=False)
        matched = sum(block.size for block in matcher.get_matching_blocks())
        if matched >= max(2, min(ALIGNED_SHARE * len(claim), len(claim) - MAX_REPLACED_WORDS)):
            verdicts.append((-matched, _has_alteration(claim, sentence.words, matcher)))
    return bool(verdicts) and min(verdicts)[1]


def _keys(words: Sequence[Word]) -> list[str]:
    """Johnson is not Johnston, though `closed` is `closes`."""
    return [word.form if word.is_capitalised else word.stem for word in words]


def _has_alteration(claim: Sequence[Word], source: Sequence[Word], matcher: "SequenceMatcher[str]") -> bool:
    is_negated = [sum(word.form in NEGATIONS for word in words) % 2 for words in (claim, source)]
    for change, start, end, source_start, source_end in matcher.get_opcodes():
        new, old = claim[start:end], source[source_start:source_end]
        # Where the claim begins or ends inside the source, only the words next to the shared ones count.
        if start == 0:
            old = old[-MAX_REPLACED_WORDS:]
        elif end == len(claim):
            old = old[:MAX_REPLACED_WORDS]
        if change == "equal" or max(len(new), len(old)) > MAX_REPLACED_WORDS:
            continue
        added, dropped = _specifics(new, claim, source), _specifics(old, source, claim)
        if any(
            one.is_number == two.is_number and not _may_be_the_same(one, two)
            for one in added
            for two in dropped
        ):
            return True
        changed = {word.form for word in (*new, *old)}
        if is_negated[0] != is_negated[1] and changed & NEGATIONS and changed <= NEGATIONS | _AUXILIARIES:
            return True
    return False


def _specifics(words: Sequence[Word], sentence: Sequence[Word], other: Sequence[Word]) -> list[Word]:
    """The numbers and names among these `words` of a `sentence` that the `other` sentence lacks."""
    forms = {word.form for word in other}
    return [word for word in words if word.form not in forms and (word.is_number or _is_name(word, sentence))]


def _is_name(word: Word, sentence: Sequence[Word]) -> bool:
    if not (word.is_capitalised and word.has_content) or word.form in NEGATIONS:
        return False
    if word is not sentence[0] or len(sentence) == 1:
        return True
    # Any word may begin a sentence. In "Stir the soup" or "Finally, it rained" it is no name.
    following = sentence[1]
    is_subject = following.has_content or following.form in _AUXILIARIES
    return is_subject and following.start == word.end + 1 and not word.form.endswith(("ly", "ing"))


def _may_be_the_same(one: Word, two: Word) -> bool:
    """Whether one name may shorten the other, as CA does California, and Russia does Russian."""
    short, long = sorted((one.form, two.form), key=len)
    return not one.is_number and (long.startswith(short) or (len(short) <= 2 and short[0] == long[0]))
