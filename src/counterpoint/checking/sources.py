"""Finds the documents' sentences that bear on a claim, by the words that they share."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from counterpoint.checking.fields import FieldIndex
from counterpoint.completion import CitedSpan
from counterpoint.sentences import Edges, sentence_spans
from counterpoint.words import Word, find_words

MAX_SOURCES = 3
# A longer run of text with no full stop, such as a list or JSON, is cut into sentences of this many words.
MAX_SENTENCE_WORDS = 120
MAX_TITLE_WORDS = 20
# Only this many sentences are ranked in full, so that the time does not grow with the documents.
SHORTLIST = 64
# A further source is nearly as relevant as the first, or else holds this share of the claim that those lack.
NEARLY_AS_RELEVANT = 0.9
NEW_SHARE = 0.2

# The weights of what a sentence shares with the claim and the question, fitted on HotpotQA's evidence.
STEMS_WEIGHT, FORMS_WEIGHT, PAIRS_WEIGHT, QUESTION_WEIGHT, TITLE_WEIGHT = 2.5, 3.3, 3.4, 5.6, 2.2
# A claim with more words than this says more of its own, so the question counts for less.
SHORT_CLAIM = 3

_BARE_REPLY = frozenset({"answer", "yes", "no"})


@dataclass(frozen=True, eq=False)
class DocumentSentence:
    """One sentence of a document."""

    document: int
    start: int
    end: int
    words: Sequence[Word]
    stems: frozenset[str]
    is_title: bool


class DocumentIndex:
    """The sentences of some `documents`, which are keyed by their places in the request."""

    def __init__(self, documents: Mapping[int, str]) -> None:
        self.documents = documents
        self.sentences = [sentence for item in documents.items() for sentence in _sentences_of(*item)]
        self._titles = {sentence.document: sentence for sentence in self.sentences if sentence.is_title}
        self._holders: dict[str, list[DocumentSentence]] = defaultdict(list)
        for sentence in self.sentences:
            for stem in sentence.stems:
                self._holders[stem].append(sentence)

    @property
    def stems(self) -> Set[str]:
        """The stems of all the documents' words."""
        return self._holders.keys()

    @cached_property
    def fields(self) -> FieldIndex:
        """The yes-or-no fields of the documents' JSON."""
        return FieldIndex(self.documents.values())

    def text(self, sentence: DocumentSentence) -> str:
        """Return the sentence as the document has it."""
        return self.documents[sentence.document][sentence.start : sentence.end]

    def closest(self, words: Sequence[Word], count: int) -> list[DocumentSentence]:
        """Return up to `count` sentences that share the most with these words. Rare ones count more."""
        shared: Counter[DocumentSentence] = Counter()
        for stem in sorted(self._known_stems(words)):
            shared.update(dict.fromkeys(self._holders[stem], self._rarity(stem)))
        return [sentence for sentence, _ in shared.most_common(count)]

    def sources(self, claim: Sequence[Word], question: Sequence[Word]) -> list[CitedSpan]:
        """Return the sentences that bear most on a claim, best first. One that shares no word has none."""
        if all(word.form in _BARE_REPLY or not word.has_content for word in claim):
            claim, question = question, ()
        stems = self._known_stems(claim)
        relevance = self._relevance(claim, question)
        # A title names a subject and says nothing of it, so it is a source only where nothing else is.
        candidates = [sentence for sentence in relevance if not sentence.is_title] or list(relevance)
        candidates.sort(key=lambda sentence: (-relevance[sentence], sentence.document, sentence.start))

        chosen = candidates[:1]
        for sentence in candidates[1:]:
            new_stems = sentence.stems.difference(*(source.stems for source in chosen))
            is_close = relevance[sentence] >= NEARLY_AS_RELEVANT * relevance[chosen[0]]
            is_equal = is_close or sentence.stems == chosen[0].stems
            if len(chosen) < MAX_SOURCES and (is_equal or self.share(stems, new_stems) >= NEW_SHARE):
                chosen.append(sentence)
        return [
            CitedSpan(found.document, found.start, found.end, self.text(found), None, relevance[found])
            for found in chosen
        ]

    def _relevance(self, claim: Sequence[Word], question: Sequence[Word]) -> dict[DocumentSentence, float]:
        """From 0 to 1, for the closest sentences that share a word with the claim, or whose title does."""
        stems = self._known_stems(claim)
        asked = self._known_stems(question) - stems
        forms = {word.form for word in claim if word.stem in stems}
        shortlist = dict.fromkeys(
            self.closest(claim, SHORTLIST) + self.closest([*claim, *question], SHORTLIST)
        )
        pairs = {sentence: _pairs(sentence.words) & _pairs(claim) for sentence in shortlist}
        known_pairs = set().union(*pairs.values())
        question_counts = min(1.0, SHORT_CLAIM / max(len(stems), 1))
        most = STEMS_WEIGHT + FORMS_WEIGHT + PAIRS_WEIGHT + question_counts * (QUESTION_WEIGHT + TITLE_WEIGHT)

        relevance = {}
        for sentence in shortlist:
            title = self._titles.get(sentence.document)
            title_stems = title.stems if title else frozenset()
            if stems.isdisjoint(sentence.stems | title_stems):
                continue
            from_claim = (
                STEMS_WEIGHT * self.share(stems, sentence.stems)
                + FORMS_WEIGHT * len(forms.intersection(word.form for word in sentence.words)) / len(forms)
                + PAIRS_WEIGHT * len(pairs[sentence]) / max(len(known_pairs), 1)
            )
            from_question = QUESTION_WEIGHT * self.share(asked, sentence.stems)
            from_title = TITLE_WEIGHT * self.share(title_stems, stems | asked)
            relevance[sentence] = (from_claim + question_counts * (from_question + from_title)) / most
        return relevance

    def _known_stems(self, words: Sequence[Word]) -> set[str]:
        return {word.stem for word in words if word.has_content and word.stem in self._holders}

    def _rarity(self, stem: str) -> float:
        """BM25's inverse document frequency, over sentences."""
        holders = len(self._holders.get(stem, ()))
        return math.log(1 + (len(self.sentences) - holders + 0.5) / (holders + 0.5))

    def share(self, wanted: Collection[str], present: Collection[str]) -> float:
        """How much of `wanted` is `present`, by rarity."""
        total = math.fsum(map(self._rarity, wanted))
        return math.fsum(self._rarity(stem) for stem in wanted if stem in present) / total if total else 0.0


def _pairs(words: Sequence[Word]) -> set[tuple[str, str]]:
    return {(one.stem, two.stem) for one, two in pairwise(words) if one.has_content or two.has_content}


def _sentences_of(document: int, text: str) -> Iterator[DocumentSentence]:
    spans = sentence_spans(text, numbers=True)
    for number, (start, end) in enumerate(spans):
        words = find_words(text, start, end)
        stands_alone = number == 0 and len(spans) > 1 and "\n" in text[end : spans[1][0]]
        is_title = stands_alone and len(words) <= MAX_TITLE_WORDS and text[end - 1] not in ".!?\u3002"
        for edges, part in _cut_up((start, end), words):
            yield DocumentSentence(document, *edges, part, frozenset(word.stem for word in part), is_title)


def _cut_up(edges: Edges, words: Sequence[Word]) -> Iterator[tuple[Edges, Sequence[Word]]]:
    for first in range(0, len(words), MAX_SENTENCE_WORDS):
        part = words[first : first + MAX_SENTENCE_WORDS]
        is_last = first + len(part) == len(words)
        yield (part[0].start if first else edges[0], edges[1] if is_last else part[-1].end), part
