"""Word overlap for a claim: how much of it the documents lack, and whether it alters one of theirs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from counterpoint.checking.alterations import alters
from counterpoint.checking.claims import claim_words
from counterpoint.checking.sources import DocumentIndex, DocumentSentence
from counterpoint.checking.specifics import Sentence
from counterpoint.words import Word

# Words count as present only in this many of the closest sentences. A long enough text holds every word.
NEARBY_SENTENCES = 48
# A claim is searched for alterations of this many of the closest.
COMPARED_SENTENCES = 3


@dataclass(frozen=True)
class Overlap:
    """How a claim's words compare with the documents'."""

    missing: Sequence[Word]
    """Its words that neither the documents nor the question have, apart from those such as `the`."""
    is_unrelated: bool
    """Whether the documents have none of its words. What a question takes for granted is no evidence."""
    missing_pair_share: float
    """The share of its pairs of neighbouring words that the documents lack."""
    has_new_number: bool
    has_new_name: bool
    alters_source: bool
    """Whether it follows a sentence of the documents, but with another figure, unit, name or negation."""
    against_field: bool
    """Whether it names a yes-or-no field of the documents' JSON, whose value does not bear it out."""


def find_overlap(index: DocumentIndex, text: str, claim: Sequence[Word], question: Sequence[Word]) -> Overlap:
    """Compares the words of a `claim`, which stand in `text`, with the documents."""
    nearby = index.closest(claim, NEARBY_SENTENCES)
    stems = set().union(*(sentence.stems for sentence in nearby))
    pairs = {(one.stem, two.stem) for sentence in nearby for one, two in pairwise(sentence.words)}

    content = [word for word in claim if word.has_content]
    fields = index.fields.compare(claim)
    unknown = [word for word in content if word.stem not in stems and word not in fields.confirmed]
    asked = {word.stem for word in question}
    missing = [word for word in unknown if word.stem not in asked]
    claim_pairs = [(one.stem, two.stem) for one, two in pairwise(claim) if one.has_content or two.has_content]
    is_unrelated = bool(content) and len(unknown) == len(content)
    missing_pairs = sum(pair not in pairs for pair in claim_pairs)
    closest = [_as_written(index, found) for found in nearby[:COMPARED_SENTENCES]]
    return Overlap(
        missing=missing,
        is_unrelated=is_unrelated,
        missing_pair_share=missing_pairs / len(claim_pairs) if claim_pairs else float(is_unrelated),
        # A spelled number, as in "three reviews", is often counted by the writer and not quoted.
        has_new_number=any(word.is_number and not text[word.start].isalpha() for word in unknown),
        has_new_name=any(word.is_capitalised and word is not claim[0] for word in unknown),
        alters_source=alters(Sentence(text, claim), closest, set(unknown), fields.denials),
        against_field=fields.disagrees,
    )


def _as_written(index: DocumentIndex, sentence: DocumentSentence) -> Sentence:
    text = index.documents[sentence.document]
    return Sentence(text, claim_words(text, sentence.start, sentence.end))
