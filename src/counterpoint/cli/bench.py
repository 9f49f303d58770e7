"""`counterpoint bench`: its flags, and the tables that it prints."""

import json
import tempfile
from contextlib import closing
from dataclasses import asdict, replace
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from counterpoint.cli import flags
from counterpoint.datasets.source import Reading, Source
from counterpoint.errors import InputError

if TYPE_CHECKING:
    from counterpoint.evaluation.bench.compare import BenchReport


class Peer(StrEnum):
    """What a method can be timed against."""

    GENERATE = "generate"
    GUIDANCE = "guidance"
    TWO_MODEL = "two-model"
    PROMPT_LOOKUP = "prompt-lookup"
    STOCK = "stock"
    LLAMACPP = "llamacpp"


def _work(help: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Workload", **limits)


@flags.with_groups
def bench(
    data: Annotated[
        str | None,
        typer.Argument(help="Requests, in any format that `run` reads. Without it, prompts are random."),
    ] = None,
    model: Annotated[
        str, typer.Option(help="A hub id, a folder or a GGUF file.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    method: Annotated[
        list[str] | None, typer.Option(help="Repeatable. By default adacad with a context, else plain.")
    ] = None,
    peer: Annotated[
        list[Peer] | None,
        typer.Option(
            help="Repeatable. In transformers: plain generate (the default), guidance_scale, a two-model "
            "loop for cd, or generate with prompt lookup. Or stock: the same method with none of our tuning. "
            "For a GGUF model there is only llamacpp: llama.cpp's own plain decoding."
        ),
    ] = None,
    method_files: flags.MethodFiles = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    requests: Annotated[int, _work("How many requests to time.", min=1)] = 4,
    max_tokens: Annotated[int, _work("Tokens to write for each. EOS is ignored.", min=1)] = 64,
    temperature: Annotated[float, _work("Above 0 samples.", min=0)] = 0.0,
    batch: Annotated[int, _work("Requests at once. Each batch is one round.", min=1)] = 1,
    peer_batch: Annotated[int | None, _work("The peers' requests at once, if not --batch.", min=1)] = None,
    repeats: Annotated[int, _work("Time every round this often.", min=1)] = 1,
    skip: Annotated[int, _work("Pass over this many fitting rows.", min=0)] = 0,
    min_chars: Annotated[int, _work("Use only rows with a context or prompt at least this long.", min=0)] = 0,
    max_chars: Annotated[int | None, _work("And at most this long.", min=1)] = None,
    template: Annotated[str | None, _work("By default qa, or summary for rows with only a context.")] = None,
    no_context: Annotated[bool, _work("Leave out the rows' contexts.", "--no-context")] = False,
    shared_context: Annotated[
        int | None, _work("Ask all questions of one document of this many tokens, as one round.", min=1)
    ] = None,
    prompt_tokens: Annotated[int, _work("The length of the random prompts.", min=1)] = 512,
    random_weights: Annotated[
        bool, flags.model_flag("Read only the model's config, which may be a file.", "--random-weights")
    ] = False,
    *,
    files: flags.Files,
    arguments: flags.Loading,
) -> None:
    """Time Counterpoint and its peers in turns, in one run."""
    if data and random_weights:
        raise InputError("A model with random weights has no real tokenizer. Leave out the data file.")
    if not data and (template or no_context or shared_context or skip or min_chars or max_chars):
        raise InputError("Flags that choose or word rows need a data file. Give one.")

    from counterpoint.evaluation.bench import workload
    from counterpoint.evaluation.bench.compare import BenchPlan, compare
    from counterpoint.evaluation.bench.random_model import write_random_model
    from counterpoint.evaluation.bench.systems import RuntimeConfig
    from counterpoint.evaluation.bench.worker import RuntimeProcess
    from counterpoint.methods import load_methods, parse_method
    from counterpoint.models.gguf import is_gguf
    from counterpoint.models.hub import locate_any
    from counterpoint.models.loading import LoadSettings
    from counterpoint.prompts.builder import PromptBuilder
    from counterpoint.prompts.context import RequestContext
    from counterpoint.prompts.templates import with_papers_wording
    from counterpoint.runners.loading import load_any_tokenizer

    gguf = is_gguf(model)
    if gguf and random_weights:
        raise InputError("--random-weights needs a transformers config, and not a GGUF model.")
    for path in method_files or []:
        load_methods(path)
    for spec in method or []:
        parse_method(spec)
    selection = workload.RowSelection(requests + 1, skip, template, not no_context, min_chars, max_chars)
    rows = workload.read_requests(Source(data, Reading(**files.given())), selection) if data else []
    engine: dict[str, Any] = arguments.given() | {"max_batch": batch}
    loading = LoadSettings(
        **{name: engine.pop(name) for name in LoadSettings.__dataclass_fields__ if name in engine}
    )

    with tempfile.TemporaryDirectory() as folder:
        if random_weights:
            with closing(RuntimeProcess()) as writer:
                writer.call(write_random_model, model, Path(folder), loading)
            loading = replace(loading, revision=None)
        source = folder if random_weights else locate_any(model)
        tokenizer = load_any_tokenizer(source, loading)
        rows = rows or list(islice(workload.random_requests(tokenizer, prompt_tokens), requests + 1))
        rows = list(map(with_papers_wording, rows))  # the peers can write only a fixed wording
        builder = PromptBuilder(tokenizer, model)
        if builder.can_think:
            # So that every method and peer reads the same prompt.
            quiet = {"enable_thinking": False}
            rows = [replace(row, chat_template_kwargs=quiet) if builder.is_chat(row) else row for row in rows]
        warm_up, *timed = rows
        rounds = [timed[index : index + batch] for index in range(0, len(timed), batch)]
        if shared_context:
            rounds = [workload.share_one_document(timed, tokenizer, shared_context)]
        plan = BenchPlan(
            methods=method or ["adacad" if all(RequestContext(row).has_context for row in rows) else "plain"],
            peers=[str(name) for name in peer or [Peer.LLAMACPP if gguf else Peer.GENERATE]],
            warm_up=warm_up,
            rounds=rounds * repeats,
            tokens=max_tokens,
            batch=batch,
            peer_batch=peer_batch or (1 if gguf else batch),
            builder=builder,
        )
        config = RuntimeConfig(
            source, loading, engine, [str(path) for path in method_files or []], temperature
        )
        report = replace(compare(config, plan), model=model)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _show(report)


def _show(report: "BenchReport") -> None:
    console = Console(highlight=False, markup=False)
    console.print(f"{report.model} on the {report.runner} runner ({report.hardware})")
    console.print(
        f"{report.rounds} rounds, {report.batch} at once, {report.tokens} tokens each, prefill included"
    )
    systems = _table(["system", "method"], ["tokens/s", "first token", "peak memory"])
    for system in report.systems:
        figures = f"{system.tokens_per_second:.1f}", f"{system.first_token_seconds:.2f} s"
        memory = f"{system.peak_memory_bytes / 1e9:.2f} GB"
        if system.import_memory_bytes is not None:
            memory += f" ({(system.peak_memory_bytes - system.import_memory_bytes) / 1e9:.2f} less imports)"
        systems.add_row(system.name, Text(system.method), *figures, memory)
    ratios = _table(["method", "against"], ["speed", "by round", "same tokens"])
    for row in report.comparisons:
        same = "not comparable" if row.same_tokens is None else f"{row.same_tokens} of {row.requests}"
        ratios.add_row(
            Text(row.method), row.peer, f"{row.ratio:.2f}x", f"{row.lowest:.2f}-{row.highest:.2f}", same
        )
    console.print(systems, ratios)


def _table(labels: list[str], figures: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in labels:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table
