"""`counterpoint chat`: a conversation about some files, with each answer's sources and doubts shown."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from counterpoint.cli import flags
from counterpoint.cli.citations import check_lines
from counterpoint.cli.reading import read_context
from counterpoint.documents.excerpts import document_texts
from counterpoint.errors import CounterpointError, InputError, PromptTooLongError, warn
from counterpoint.options import DEFAULT_MAX_TOKENS
from counterpoint.request import Message, Request

if TYPE_CHECKING:
    from counterpoint.completion import Completion
    from counterpoint.llm import LLM

# Documents of more characters than this, about three pages, are searched for this many passages.
WHOLE_CHARACTERS, PASSAGES = 6000, 4
CLEAR, EXIT = "/clear", "/exit"


@flags.with_groups
def chat(
    model: flags.Model,
    method: flags.MethodSpec = None,
    method_files: flags.MethodFiles = None,
    context: flags.ContextTexts = None,
    context_file: flags.ContextFiles = None,
    encoding: flags.ContextEncoding = "utf-8",
    system: flags.SystemText = None,
    check: Annotated[
        bool,
        typer.Option("--check/--no-check", help="Show each sentence's source, and whether it is supported."),
    ] = True,
    abstain: Annotated[
        bool, typer.Option("--abstain", help="Decline unless the documents answer the question.")
    ] = False,
    *,
    decoding: flags.Decoding,
    checkers: flags.Checkers,
    loading: flags.Loading,
) -> None:
    """Talk with a chat model about your files. Each line that you type is one question."""
    documents = document_texts(read_context(context, context_file, encoding))
    options = decoding.given() | checkers.given()
    if "retrieve" not in options and sum(map(len, documents)) > WHOLE_CHARACTERS:
        options["retrieve"] = PASSAGES
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    request = Request(
        messages=[*opening, {"role": "user", "content": "Hello?"}],
        context=documents or None,
        method=method,
        check=check and bool(documents),
        abstain=abstain,
        **options,
    )

    from counterpoint.llm import LLM
    from counterpoint.methods import load_methods
    from counterpoint.planning.checks import check_request

    for path in method_files or []:
        load_methods(path)
    chosen = check_request(request)
    llm = LLM(model, **loading.given())
    if not llm.tokenizer.chat_template:
        raise InputError(
            f"{model} has no chat template. Use its Instruct version, or `counterpoint generate`."
        )
    llm.prepare(chosen)
    if "retrieve" in options:
        _tell(f"Each answer reads the {options['retrieve']} passages that best fit. --retrieve sets that.")
    _tell(f"Type a question. {CLEAR} starts afresh, Ctrl-C stops an answer, and {EXIT} or Ctrl-D ends.")
    if not _converse(llm, request, opening):
        raise typer.Exit(1)


def _converse(llm: "LLM", request: Request, opening: list[Message]) -> bool:
    """Answers each line until the input ends. Returns whether none failed."""
    history: list[Message] = []
    is_flawless = True
    for line in _typed_lines():
        if line == CLEAR:
            history.clear()
            continue
        question = {"role": "user", "content": line}
        try:
            completion = _answer(llm, request, opening, history, question)
        except KeyboardInterrupt:
            _tell("\nStopped.")
        except CounterpointError as error:
            _tell(f"Error: {error}")
            is_flawless = False
        else:
            history += [question, {"role": "assistant", "content": completion.text}]
            _show_findings(completion)
    return is_flawless


def _answer(
    llm: "LLM", request: Request, opening: list[Message], history: list[Message], question: Message
) -> "Completion":
    """Streams one answer. If the window leaves it too little room, the oldest turns leave `history`."""
    room = min(request.max_tokens or DEFAULT_MAX_TOKENS, DEFAULT_MAX_TOKENS)
    for forgotten in range(0, len(history) + 1, 2):
        try:
            stream = llm.stream(replace(request, messages=[*opening, *history[forgotten:], question]))
            if stream.max_tokens >= room or forgotten == len(history):
                break
            stream.close()
        except PromptTooLongError:
            if forgotten == len(history):
                raise
    if forgotten:
        del history[:forgotten]
        warn(
            f"The conversation outgrew the model's window, so its oldest {forgotten} messages are forgotten."
        )
    with stream:
        for piece in stream:
            print(piece.reasoning, end="", file=sys.stderr, flush=True)
            print(piece, end="", flush=True)
    print(flush=True)
    assert stream.completion is not None
    return stream.completion


def _show_findings(completion: "Completion") -> None:
    notes = list(completion.notes)
    if completion.check and not completion.abstained:
        print("", *check_lines(completion.check), sep="\n")
        notes += completion.check.notes
    if completion.finish_reason == "length":
        notes.append("The answer was cut off by --max-tokens or the model's window.")
    for note in notes:
        _tell(f"Note: {note}")
    print(flush=True)


def _typed_lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # Windows has its own line editing
            import readline  # noqa: F401
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if is_typed else "").strip()) != EXIT:
            if line:
                yield line


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
