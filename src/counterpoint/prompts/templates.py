"""Prompt templates: the wording around a question and its context."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from counterpoint.errors import InputError

# In a template given as text, it stands between the prompts with and without the context.
SEPARATOR = "‖"
_PLACEHOLDER = re.compile(r"\{(context|question|topic)\}")


@dataclass(frozen=True)
class Template:
    """A prompt with `{context}` and the same without it. `{question}` and `{topic}` may stand in both."""

    with_context: str
    without_context: str
    summary: bool = False
    """Whether it asks for a summary, which sets AdaCAD's default floor."""
    for_chat: "Template | None" = None
    """The wording of the user's turn under a chat template, if that differs."""

    def __post_init__(self) -> None:
        if "{context}" not in self.with_context or "{context}" in self.without_context:
            raise InputError("A template needs {context} in its first prompt, and not in its second.")

    def uses(self, field: str) -> bool:
        """Whether either prompt has the placeholder of this field."""
        return f"{{{field}}}" in self.with_context + self.without_context

    def fill(self, values: Mapping[str, str]) -> str:
        """Return the prompt for these `values`, which is the second one if their context is empty.

        Braces inside the values stay text.
        """
        wording = self.with_context if values["context"] else self.without_context
        return _PLACEHOLDER.sub(lambda match: values[match[1]], wording)


def _summary(instruction: str) -> Template:
    turn = Template(f"Document: {{context}}\n{instruction}", instruction, summary=True)
    return replace(
        turn,
        with_context=f"{turn.with_context}\nSummary:",
        without_context=f"{instruction}\nSummary:",
        for_chat=turn,
    )


_REFERENCES = "{context} \nUsing only the references listed above, answer the following question: \n"
CHAT_QUESTION = Template(_REFERENCES + "{question}", "{question}")

# The papers' own wording, to the character.
TEMPLATES = {
    "qa": Template(
        _REFERENCES + "Question: {question}\nAnswer:",
        "Answer the following question: \nQuestion: {question}\nAnswer:",
        for_chat=CHAT_QUESTION,
    ),
    "summary": _summary("Summarize the document in three sentences."),
    "summary-short": _summary("Summarize the document in one sentence."),
    "summary-topic": _summary(
        'Summarize the provided document focusing on "{topic}". '
        "The summary should be less than 50 words in length."
    ),
}


def find_template(template: str | Template | None) -> Template:
    """Return the built-in template of this name, or make one from text with placeholders. `None` is `qa`."""
    if isinstance(template, Template):
        return template
    if template is None:
        return TEMPLATES["qa"]
    if isinstance(template, str) and template in TEMPLATES:
        return TEMPLATES[template]
    if not isinstance(template, str) or not _PLACEHOLDER.search(template):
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
    bare = "".join(line for line in lines if set(_PLACEHOLDER.findall(line)) != {"context"})
    return Template(template, bare.replace("{context}", "").lstrip())
