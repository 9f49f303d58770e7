"""The default wording of a chat model's turn, for a question that is not in Latin letters."""

from dataclasses import replace

import regex

from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.templates import has_default_wording
from counterpoint.request import Request, Template

# An English instruction can turn the answer to a question in another script into English.
WITHOUT_WORDS = Template("{context}\n\n{question}", "{question}")
SAMPLE_CHARACTERS = 1000


def worded_for_its_script(request: Request) -> Request:
    """Return a chat request without our English words, if its question is not in Latin letters."""
    if not has_default_wording(request):
        return request
    question = RequestContext(request).question[:SAMPLE_CHARACTERS]
    latin = len(regex.findall(r"\p{Latin}", question))
    other = len(regex.findall(r"[\p{L}--\p{Latin}]", question, regex.V1))
    # A Chinese word has far fewer letters than the Latin name beside it.
    return replace(request, template=WITHOUT_WORDS) if 4 * other > latin else request
