"""Prompt templates: the wording around a question and its context."""

import re
from dataclasses import replace

from counterpoint.errors import InputError
from counterpoint.request import PLACEHOLDER, Request, Template

# In a template given as text, it stands between the prompts with and without the context.
SEPARATOR = "‖"


def _summary(instruction: str) -> Template:
    turn = Template(f"Document: {{context}}\n{instruction}", instruction, summary=True)
    return replace(
        turn,
        with_context=f"{turn.with_context}\nSummary:",
        without_context=f"{instruction}\nSummary:",
        for_chat=turn,
    )


_REFERENCES = "{context} \nUsing only the references listed above, answer the following question: \n"

# The papers' own wording, to the character.
TEMPLATES = {
    "qa": Template(
        _REFERENCES + "Question: {question}\nAnswer:",
        "Answer the following question: \nQuestion: {question}\nAnswer:",
        for_chat=Template(_REFERENCES + "{question}", "{question}"),
    ),
    "summary": _summary("Summarize the document in three sentences."),
    "summary-short": _summary("Summarize the document in one sentence."),
    "summary-topic": _summary(
        'Summarize the provided document focusing on "{topic}". '
        "The summary should be less than 50 words in length."
    ),
}


def chat_wording(template: str | Template | None) -> Template:
    """Return the wording of a chat model's user turn, for a request with this `template`."""
    found = find_template(template)
    return found.for_chat or found


def has_default_wording(request: Request) -> bool:
    """Whether the request has documents that are given apart, and names no template for them."""
    is_worded = request.context and request.prompt is None and not request.find_context
    return bool(is_worded) and request.template is None


def with_papers_wording(request: Request) -> Request:
    """Return the request with the template `qa`, if the default would word it."""
    return replace(request, template="qa") if has_default_wording(request) else request


def find_template(template: str | Template | None) -> Template:
    """Return the built-in template of this name, or make one from text with placeholders. `None` is `qa`."""
    if isinstance(template, Template):
        return template
    if template is None:
        return TEMPLATES["qa"]
    if isinstance(template, str) and template in TEMPLATES:
        return TEMPLATES[template]
    if not isinstance(template, str) or not PLACEHOLDER.search(template):
        raise InputError(
            f"Unknown template {template!r:.80}. Use {', '.join(TEMPLATES)}, or your own text with "
            "{context} or {question} in it."
        )
    if "{context}" not in template:
        return Template(f"{{context}}\n{template}", template)
    if SEPARATOR in template:
        with_context, without_context = re.split(f" ?{SEPARATOR} ?", template, maxsplit=1)
        return Template(with_context, without_context)
    # The context's line goes with it, unless that line holds the question or the topic too.
    lines = template.splitlines(keepends=True)
    bare = "".join(line for line in lines if set(PLACEHOLDER.findall(line)) != {"context"})
    return Template(template, bare.replace("{context}", "").lstrip())
