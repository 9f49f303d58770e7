"""The default wording of a chat model's turn, which repeats the key sentence before the question."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import regex

from counterpoint.methods.auto import STAND_IN
from counterpoint.methods.evidence import asked_stems, sentence_fits
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.templates import chat_wording, has_default_wording
from counterpoint.request import Request, Template

# A longer "sentence" is a table or a list, and repeating it would point at nothing.
LONGEST_KEY_SENTENCE = 600
# An English instruction can turn the answer to a question in another script into English.
WITHOUT_WORDS = Template("{context}\n\n{question}", "{question}")
SAMPLE_CHARACTERS = 1000
_PAPERS = chat_wording("qa")


@dataclass(frozen=True, kw_only=True)
class WithKeySentence(Template):
    """A template whose context is followed by one of its sentences again."""

    key_sentence: str

    def fill(self, values: Mapping[str, str]) -> str:
        """The user's turn. A context that lacks the key sentence, as in a contrast, keeps the same shape."""
        context = values["context"]
        if context:
            context += (
                f"\n\nThe key sentence is: {self.key_sentence if self.key_sentence in context else STAND_IN}"
            )
        return super().fill({**values, "context": context})


def worded_for_its_script(request: Request) -> Request:
    """Return a chat request without our English words, if its question is not in Latin letters."""
    if not has_default_wording(request):
        return request
    question = RequestContext(request).question[:SAMPLE_CHARACTERS]
    latin = len(regex.findall(r"\p{Latin}", question))
    other = len(regex.findall(r"[\p{L}--\p{Latin}]", question, regex.V1))
    # A Chinese word has far fewer letters than the Latin name beside it.
    return replace(request, template=WITHOUT_WORDS) if 4 * other > latin else request


def with_key_sentence(request: Request) -> Request | None:
    """Return a chat request with its key sentence, or `None` if it has none or is not worded by default.

    That is the sentence which best fits the question, among those that say more than the question does.
    """
    if not has_default_wording(request):
        return None
    source = RequestContext(request)
    context, stems = source.text(), asked_stems(source.question)
    fits = sentence_fits(context, stems) if stems else {}
    for (start, end), fit in sorted(fits.items(), key=lambda item: -item[1]):
        if not fit or len(fits) == 1 or end - start > LONGEST_KEY_SENTENCE:
            break
        if asked_stems(sentence := context[start:end]) - stems:
            template = WithKeySentence(_PAPERS.with_context, _PAPERS.without_context, key_sentence=sentence)
            return replace(request, template=template)
    return None
