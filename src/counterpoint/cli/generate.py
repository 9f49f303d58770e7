"""`counterpoint generate`."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from counterpoint.cli import shared
from counterpoint.cli.trace import shaded, show_trace
from counterpoint.errors import CounterpointWarning, InputError
from counterpoint.options import read_options
from counterpoint.request import Request


def _prompt(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Prompt")


def _decoding(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Decoding")


def generate(
    model: Annotated[str, typer.Option(help="A hub id or a folder.")],
    question: Annotated[str | None, typer.Argument(help="What to ask.")] = None,
    method: Annotated[
        str | None, typer.Option(help="Such as cad:alpha=0.5. By default adacad with a context, else plain.")
    ] = None,
    method_files: shared.MethodFiles = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Show how the method acted at each token.")] = False,
    context: Annotated[list[str] | None, _prompt("A document to answer from. Repeatable.")] = None,
    context_file: Annotated[list[Path] | None, _prompt("A text file to answer from. Repeatable.")] = None,
    encoding: Annotated[str, _prompt("The encoding of the context files.")] = "utf-8",
    template: Annotated[
        str | None, _prompt("qa, summary, summary-short, summary-topic, or your own text with {context}.")
    ] = None,
    topic: Annotated[str | None, _prompt("The topic, for summary-topic.")] = None,
    chat: Annotated[bool | None, _prompt("Whether to use the chat template.", "--chat/--no-chat")] = None,
    chat_template_kwargs: Annotated[str | None, _prompt("A JSON object for the chat template.")] = None,
    prompt: Annotated[str | None, _prompt("A verbatim prompt, in place of a question.")] = None,
    contrast_prompt: Annotated[str | None, _prompt("The verbatim prompt without the context.")] = None,
    truncate: Annotated[bool, _prompt("Cut the end of a context that does not fit.", "--truncate")] = False,
    max_tokens: Annotated[int | None, _decoding("The most tokens to write. Default 256.")] = None,
    min_tokens: Annotated[int | None, _decoding("Do not stop before this many tokens.")] = None,
    temperature: Annotated[float | None, _decoding("Above 0 samples. Default 0, greedy.")] = None,
    top_k: Annotated[int | None, _decoding("Sample among this many best tokens.")] = None,
    top_p: Annotated[float | None, _decoding("Sample within this much probability.")] = None,
    min_p: Annotated[float | None, _decoding("Sample above this share of the best probability.")] = None,
    repetition_penalty: Annotated[float | None, _decoding("Above 1 discourages tokens already seen.")] = None,
    seed: Annotated[int | None, _decoding("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _decoding("Stop before this text. Repeatable.")] = None,
    stop_token_ids: Annotated[list[int] | None, _decoding("Stop at this token id. Repeatable.")] = None,
    beams: Annotated[int | None, _decoding("Search with this many beams.")] = None,
    length_penalty: Annotated[float | None, _decoding("Rank beams by score / length ** this.")] = None,
    ignore_eos: Annotated[bool, _decoding("Treat EOS as an ordinary token.", "--ignore-eos")] = False,
    logprobs: Annotated[
        int | None, _decoding("With --json: log-probabilities, with this many rivals.")
    ] = None,
    revision: shared.Revision = None,
    dtype: shared.Dtype = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = None,
    max_model_len: shared.MaxModelLen = None,
    kv_memory: shared.KVMemory = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    runner: shared.Runner = "auto",
    quantization: shared.Quantization = None,
    speculation: shared.Speculation = True,
) -> None:
    """Stream one answer."""
    documents = [*(context or []), *(shared.read_text(path, encoding) for path in context_file or [])]
    request = Request(
        question,
        context=documents,
        template=template,
        topic=topic,
        prompt=prompt,
        contrast_prompt=contrast_prompt,
        chat=chat,
        method=method,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        stop_token_ids=stop_token_ids,
        beams=beams,
        length_penalty=length_penalty,
        ignore_eos=ignore_eos,
        truncate=truncate,
        chat_template_kwargs=(
            shared.read_json_object("--chat-template-kwargs", chat_template_kwargs)
            if chat_template_kwargs is not None
            else None
        ),
        trace=trace,
        logprobs=logprobs,
    )
    options = read_options(request.options)
    if logprobs is not None and not as_json:
        raise InputError("--logprobs are printed only with --json. Add it.")
    if documents and not request.context_text:
        warnings.warn("The context is blank, so it counts as no context.", CounterpointWarning, stacklevel=1)

    from counterpoint.llm import LLM
    from counterpoint.methods import load_methods
    from counterpoint.planning import check_options, choose_method

    for path in method_files or []:
        load_methods(path)
    check_options(choose_method(request), options)
    llm = LLM(
        model,
        revision=revision,
        dtype=dtype,
        device=device,
        device_map=shared.read_device_map(device_map),
        max_model_len=max_model_len,
        kv_memory=kv_memory,
        trust_remote_code=trust_remote_code,
        runner=runner,
        quantization=quantization,
        speculation=speculation,
    )
    console = Console(highlight=False)
    with llm.stream(request) as stream:
        for name, choice in llm.runners.items():
            print(f"Runner for {name}: {choice}", file=sys.stderr)
        for piece in stream:
            if as_json:
                continue
            if trace:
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

    usage = completion.usage
    facts = [f"{usage.prompt_tokens} prompt tokens", f"{usage.completion_tokens} written"]
    if usage.truncated_tokens:
        facts.append(f"{usage.truncated_tokens} cut from the context")
    if completion.gate_rate is not None:
        facts.append(f"gate open on {completion.gate_rate:.0%}")
    if completion.finish_reason == "length":
        at_window = usage.completion_tokens < options.max_tokens
        facts.append("cut off by the model's window" if at_window else "cut off by --max-tokens")
    print(f"Method {completion.method}: {', '.join(facts)}", file=sys.stderr)
