"""`counterpoint generate`."""

import json
import sys
from typing import Annotated

import typer
from rich.console import Console

from counterpoint.cli import flags
from counterpoint.cli.citations import check_lines, citation_lines
from counterpoint.cli.flags import prompt_flag, with_groups
from counterpoint.cli.reading import read_context
from counterpoint.cli.trace import shaded, show_trace
from counterpoint.errors import InputError, warn
from counterpoint.options import DEFAULT_MAX_TOKENS, read_options
from counterpoint.request import Message, Request


@with_groups
def generate(
    model: flags.Model,
    question: Annotated[str | None, typer.Argument(help="What to ask.")] = None,
    method: flags.MethodSpec = None,
    method_files: flags.MethodFiles = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Show how the method acted at each token.")] = False,
    trace_top: Annotated[
        int | None, typer.Option(help="With --trace and --json: this many of each branch's best tokens.")
    ] = None,
    context: flags.ContextTexts = None,
    context_file: flags.ContextFiles = None,
    encoding: flags.ContextEncoding = "utf-8",
    system: flags.SystemText = None,
    prompt: Annotated[str | None, prompt_flag("A verbatim prompt, in place of a question.")] = None,
    contrast_prompt: Annotated[str | None, prompt_flag("The verbatim prompt without the context.")] = None,
    logprobs: Annotated[
        int | None, typer.Option(help="With --json: log-probabilities, with this many rivals.")
    ] = None,
    *,
    wording: flags.Wording,
    decoding: flags.Decoding,
    citing: flags.Citing,
    checking: flags.Checking,
    checkers: flags.Checkers,
    loading: flags.BackendLoading,
) -> None:
    """Stream one answer."""
    documents = read_context(context, context_file, encoding)
    if system is not None and (prompt is not None or wording.chat is False):
        raise InputError("--system is a message for the chat template, which --prompt and --no-chat skip.")
    messages: list[Message] = [
        {"role": "system", "content": system},
        {"role": "user", "content": question or ""},
    ]
    if system is not None and not (question or wording.template):
        raise InputError("--system needs a question to go with it.")
    request = Request(
        question if system is None else None,
        messages=None if system is None else messages,
        context=documents,
        prompt=prompt,
        contrast_prompt=contrast_prompt,
        method=method,
        trace=trace,
        trace_top=trace_top,
        logprobs=logprobs,
        **wording.given(),
        **decoding.given(),
        **citing.given(),
        **checking.given(),
        **checkers.given(),
    )
    options = read_options(request.options)
    if (logprobs is not None or trace_top) and not as_json:
        raise InputError(f"{'--trace-top' if trace_top else '--logprobs'} shows only with --json. Add it.")
    if documents and not any(document.text.strip() for document in documents):
        warn("The context is blank, so it counts as no context.")

    from counterpoint.backends.registry import loading_for
    from counterpoint.llm import LLM
    from counterpoint.methods import load_methods
    from counterpoint.planning.checks import check_options, choose_method

    for path in method_files or []:
        load_methods(path)
    check_options(choose_method(request), options)
    llm = LLM(model, **loading_for([method], loading.given()))
    console = Console(highlight=False)
    with llm.stream(request) as stream:
        for name, choice in llm.runners.items():
            print(f"Runner for {name}: {choice}", file=sys.stderr)
        for piece in stream:
            if as_json:
                continue
            if piece.trace:
                console.print(shaded(piece.trace), end="", soft_wrap=True)
            else:
                print(piece.reasoning, end="", file=sys.stderr, flush=True)
                print(piece, end="", flush=True)
    completion = stream.completion
    assert completion is not None
    if as_json:
        print(json.dumps(completion.to_dict() | {"runner": llm.runner.name}, ensure_ascii=False))
        return
    print(flush=True)
    if completion.trace:
        show_trace(console, completion.trace)
    if completion.citations:
        print(*citation_lines(completion.citations), sep="\n")
    if completion.check:
        print("", *check_lines(completion.check), sep="\n")

    usage = completion.usage
    facts = [f"{usage.prompt_tokens} prompt tokens", f"{usage.completion_tokens} written"]
    if usage.truncated_tokens:
        facts.append(f"{usage.truncated_tokens} cut from the context")
    if completion.answerable is not None:
        facts.append(f"{completion.answerable:.0%} likely that the documents hold an answer")
    if completion.gate_rate is not None:
        facts.append(f"gate open on {completion.gate_rate:.0%}")
    if completion.finish_reason == "length":
        at_limit = usage.completion_tokens == (
            options.max_tokens or max(DEFAULT_MAX_TOKENS, options.min_tokens)
        )
        facts.append(
            "cut off by --max-tokens" if at_limit else "cut off by the model's window or --kv-memory"
        )
    for note in (*completion.notes, *(completion.check.notes if completion.check else ())):
        warn(note)
    print(f"Method {completion.method}: {', '.join(facts)}", file=sys.stderr)
