"""How applications lay out retrieved passages in their prompts, so that `inline` can find them.

Each pattern was written from the application's own prompt. The first layout that finds any text in a message
is the one used, so the particular ones stand before the general.
"""

from dataclasses import dataclass

import regex

from counterpoint.errors import InputError

Delimiters = tuple[str, str]
"""The user's own marks around context. An empty second one means the end of the message."""


@dataclass(frozen=True)
class Layout:
    """What stands around a block of context. Each field but `name` is a regular expression."""

    name: str
    """What a response calls the context's source."""
    opener: str
    """Its groups `id` and `title`, if it has them, name the passage."""
    closer: str = r"\Z"
    separator: str | None = None
    """What parts the passages of a block, or stands before each."""
    after: str | None = None
    """What must occur in the message. Only the text after its last occurrence is searched."""
    is_tag: bool = False
    """Whether a prompt may also just name the opener and the closer, as in "use the <context> tags"."""
    ends_at_once: bool = False
    """Whether the first closer ends a block. Otherwise the last one does."""
    system_only: bool = False


def _tags(name: str, tag: str, attributes: str = "") -> Layout:
    return Layout(name, f"<{tag}{attributes}>", f"</{tag}>", is_tag=True)


def _between_rules(name: str, lead_in: str, dashes: int) -> Layout:
    """People type rules of dashes too, so the application's own words must come first."""
    rule = rf"\n-{{{dashes}}}\n"
    return Layout(name, rf"(?:{lead_in}) ?\n?{rule}", rule)


_ATTRIBUTE = r'[^"\n]{0,500}'
_DOCUMENTS = r"(?i:(?:retrieved |relevant |reference )?(?:documents|passages|sources|search results))"
_CONTEXT = r"(?i:(?:retrieved |relevant )?(?:context|document|passage)|kontext|contexte|contexto|上下文)"
_QUESTION = r"(?i:(?:user(?:'s)? )?(?:question|query)|frage|pregunta|pergunta|问题|质问)"
_COLON = r"\**\ ?[:\uff1a]\**"
_LINE_START = r"(?<![^\n])[ \t]{0,40}(?:#{1,4} |\*\*)?"
# A label that starts a line is surely one. Within a line, "this query:" may be part of the question.
_THEN_QUESTION = rf"(?<!\s)\s{{0,200}}\n{_LINE_START}(?:{_QUESTION}|Q){_COLON}"
_QUESTION_IN_LINE = rf"(?<!\s)(?:\s{{1,200}}|(?<=[\u3002\uff01\uff1f]))\**(?!\p{{Ll}}){_QUESTION}{_COLON}"
_THEN_ANSWER = r"\s?\n[ \t]{0,40}(?:Helpful )?Answer:\s{0,40}\Z|\Z"
_CONTEXT_LABEL = rf"(?:{_LINE_START}|(?<=[.!?] )){_CONTEXT}{_COLON}\s{{0,200}}"
_LLAMAINDEX_CHAT = r"Use the context information below to assist the user\."

STOCK_LAYOUTS = (
    Layout("anythingllm", r"\[CONTEXT \d{1,5}\]:\n", r"\n\[END CONTEXT \d{1,5}\]"),
    Layout(
        "context-tags",  # Open WebUI
        rf'<source id="(?P<id>{_ATTRIBUTE})"(?: name="(?P<title>{_ATTRIBUTE})")?[^<>\n]{{0,1000}}>',
        "</source>",
        after=r"<context>(?=\s{0,40}<source )",
    ),
    Layout("librechat", r"<contextItem>\s{0,80}<!\[CDATA\[", r"\]\]>\s{0,80}</contextItem>"),
    Layout(
        "ragflow",
        r"knowledge base:\s{1,40}-{6}\n",
        r"\s{0,40}The above is the knowledge base\.|\Z",
        r"(?:\n\n-{6}\n\n)?\nID: \d+\n(?:├[^\n]{0,2000}\n){0,50}└── Content:\s",
    ),
    _tags("flowise", "doc", r" id='(?P<id>\d{1,5})'"),
    _tags(
        "lobechat",
        "chunk",
        rf' fileId="(?P<id>{_ATTRIBUTE})" fileName="(?P<title>{_ATTRIBUTE})"[^<>]{{0,200}}',
    ),
    Layout("kotaemon", r"<br><b>(?:Content|Table|Figure) from (?P<title>[^<\n]{1,500}): </b> ?", r" ?\n<br>"),
    Layout("fastgpt", "<(?:Cites|Data|QA)>\n", "\n</(?:Cites|Data|QA)>", r"\n-{6}\n"),
    _tags("context-tags", "context"),
    Layout(
        "llamaindex",  # CitationQueryEngine, whose prompt holds an example before the real sources
        r"(?:numbered sources of information:|Begin refining!)\n-{6}\n",
        r"\n-{6}\nQuery: ",
        r"(?:\A|\n\n)(?:[^\n:]{1,80}: [^\n]{0,500}\n){0,20}\n?Source \d+:\n",
    ),
    _between_rules("llamaindex", r"Context information (?:from multiple sources )?is below\.", 21),
    _between_rules("llamaindex", _LLAMAINDEX_CHAT, 20),
    Layout("llamaindex", r"existing answer and nothing more\.\n\n-{20}\n", r"\n-{20}\nExisting Answer:"),
    _between_rules("llamaindex", r"more context below\.", 12),
    Layout(
        "llamaindex", r"documents for the context:\n\n  ", r"\n\n  (?:Instruction: Based|Existing Answer:)"
    ),
    Layout("llamaindex", r"just repeat the original answer\.\nNew Context: ", r"\nQuery: "),
    _between_rules("spring-ai", r"Context information is below, surrounded by -{21}", 21),
    _between_rules("langchain", r"Context information is below\.", 12),
    _between_rules("langchain", r"Begin!\n\nContext:", 9),
    Layout("langchain", r"make up an answer\.\n-{16}\n(?!CONTEXT: )"),
    Layout("langchain", r"(?:make up an answer|relevant text verbatim)\.\n_{22}\n"),
    Layout("langchain", r"don't try to make up an answer\.\n\n", r"\n\nQuestion:"),
    Layout("langchain", r"Return any relevant text verbatim\.\n", r"\nQuestion:"),
    Layout(
        "langchain",  # its prompts with sources hold examples before the real question
        r"\n={9}\n",
        r"\n={9}\nFINAL ANSWER:",
        r"(?:\A|\n\n)Content: ",
        after=r"\nQUESTION: ",
    ),
    Layout("langchain4j", r"\n\nAnswer using the following information:\n", separator=r"\n\n"),
    Layout(
        "onyx", r"(?:CONTEXT|REFERENCE DOCUMENTS):\n-{14}\n", r"\n-{14}\n", r"(?:\A|\n\n\n)DOCUMENT \d+: "
    ),
    Layout("cherry-studio", r"## Reference Materials:\n\n", r"\n\nPlease respond in the same language"),
    Layout("lightrag", r"\nDocument Chunks[^\n]{0,200}:\n\n```json\n", r"\n```\n", r"\n", ends_at_once=True),
    Layout("verba", r"' with this provided context: ", separator=r"(?:\A|\n\n\n)Document Title: "),
    Layout("lm-studio", r'\n\nCitation \d+: "', r'"(?=\n\n(?:Citation \d+: "|Use the citations above))'),
    Layout(
        "gpt4all",  # nothing marks the question, so it is taken to be the last paragraph
        r"\A### Context:\n(?=Collection: )",
        r"\n\n(?!Collection: )",
        r"(?:\A|\n\n)Collection: [^\n]{0,500}\nPath: [^\n]{0,2000}\nExcerpt: ",
    ),
    _tags("context-tags", "document", r"(?: [^<>\n]{0,1000})?"),
    _tags("context-tags", "documents"),
    # Haystack indents the first line of each passage.
    Layout(
        "haystack",
        rf"{_LINE_START}(?:Documents|Context):(?=[ \t]{{0,40}}\n\s{{0,80}}?\n[ \t])\s{{1,200}}",
        _THEN_QUESTION,
        r"\n[ \t]{0,40}\n[ \t]{1,40}(?=\S)",
    ),
    Layout("labels", rf"{_LINE_START}{_DOCUMENTS}{_COLON}\s{{0,200}}", _THEN_QUESTION, r"\n\s{0,200}\n"),
    Layout("labels", _CONTEXT_LABEL, _THEN_QUESTION),
    Layout("labels", _CONTEXT_LABEL, _QUESTION_IN_LINE),
    Layout("labels", _CONTEXT_LABEL, rf"(?<=[.!?]) {_QUESTION}{_COLON}", ends_at_once=True),
    Layout("labels", rf"{_LINE_START}{_DOCUMENTS}{_COLON}\s{{0,200}}", _QUESTION_IN_LINE),
    Layout(
        "labels",
        rf"{_LINE_START}(?:{_CONTEXT}|{_DOCUMENTS}){_COLON}\s{{0,200}}",
        _THEN_ANSWER,
        after=rf"{_LINE_START}{_QUESTION}{_COLON}",
    ),
    # In a system message, "Context:" can also describe the task. So the words before it must ask for answers.
    Layout(
        "labels",
        rf"(?<=\s)(?:{_CONTEXT}|{_DOCUMENTS}){_COLON}\s{{0,200}}",
        after=r"\A(?=[^\0]{0,500}?(?i:\banswer))",
        system_only=True,
    ),
)


def delimited(pair: Delimiters) -> Layout:
    """Return the layout for a pair of the user's own delimiters."""
    opener, closer = pair
    is_tag = bool(regex.fullmatch(r"[<\[]\S+[>\]]", opener)) and opener != closer
    return Layout("delimiters", regex.escape(opener), regex.escape(closer) or r"\Z", is_tag=is_tag)


def read_delimiters(text: str) -> Delimiters:
    """Read a pair of delimiters from `OPEN...CLOSE`, in which `\\n` is a line break."""
    opener, dots, closer = text.replace("\\n", "\n").partition("...")
    if not (dots and opener.strip()):
        raise InputError(
            f"Write the context's delimiters around three dots, as '<docs>...</docs>', not {text!r}."
        )
    return opener, closer
