"""`run`: one output line for each row of a file, in order."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from counterpoint.backends.vllm.launch import loading_for
from counterpoint.batch.cluster import Assignment, Cluster
from counterpoint.batch.identity import method_identity, model_identity
from counterpoint.batch.progress import with_progress
from counterpoint.datasets.output import Journal, exclusive, json_line, read_versioned, write_json
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Source
from counterpoint.errors import InputError, warn, warn_of_idle_gate, writing
from counterpoint.llm import LLM
from counterpoint.methods import Method, parse_method
from counterpoint.options import read_options
from counterpoint.planning.planner import check_request
from counterpoint.prompts.inline import STOCK_DELIMITERS
from counterpoint.prompts.templates import find_template
from counterpoint.request import Request

FORMAT_VERSION = 1
Line = dict[str, Any]


@dataclass(frozen=True)
class Run:
    source: Source
    output: Path
    model: str
    loading: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `LLM`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """A `Request`'s fields, for the rows that do not set them."""
    limit: int | None = None
    cluster: Cluster | None = None

    def request(self, row: Row) -> Request | str:
        """The row's request, or why it has none."""
        if row.error:
            return row.error
        given = {name: value for name, value in self.defaults.items() if value is not None}
        try:
            request = row.worded_request(**given | dict(row.options))
            check_request(request)
        except InputError as error:
            return f"{row.place}: {error}"
        return request

    def beside(self, suffix: str) -> Path:
        return self.output.with_name(self.output.name + suffix)

    @cached_property
    def method(self) -> Method | None:
        return None if self.defaults.get("method") is None else parse_method(self.defaults["method"])


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    kept: int = 0
    """Finished by an earlier run."""
    first_error: str | None = None


def _answer(run: Run, requests: Iterable[Request], specs: Iterable[str]) -> Iterator[Line]:
    """`specs` are the rows' own methods. A row with one that cannot run fails alone."""
    loading = loading_for([run.method], run.loading)
    for spec in specs:
        with suppress(InputError):
            loading = loading_for([spec], loading)
    if run.cluster:
        common = [str(run.method)] if run.method else []
        return run.cluster.spread(Assignment(run.model, loading, common, _answer_with), requests)
    llm = LLM(run.model, **loading)
    if run.method:
        llm.prepare(run.method)
    return _answer_with(llm, requests)


def _answer_with(llm: LLM, requests: Iterable[Request]) -> Iterator[Line]:
    return (completion.to_dict() for completion in llm.generate_each(requests))


def run_file(run: Run, *, retry_errors: bool = False, overwrite: bool = False) -> Tally:
    if run.output.is_dir() or run.output.resolve() == run.source.path.resolve():
        raise InputError(f"The output must be a new file, such as answers.jsonl, not {run.output}.")
    with exclusive(run.output, run.beside(".lock")):
        total, specs, settings = _survey(run)
        journal, retry = Journal(run.output), Journal(run.beside(".retry"))
        if overwrite or not (run.output.exists() and run.output.stat().st_size):
            kept = 0
        else:
            _check_settings(run, settings)
            kept = _count_finished(run, journal)
        tally = Tally(kept=kept)
        if retry_errors and kept and any(line.get("error") for line in journal):
            # The old lines stay where they are until the new file is whole, and that file resumes too.
            lines = _lines(run, specs, _count_finished(run, retry), max(total, kept), journal)
            _write(lines, retry)
            retry.path.replace(run.output)
        elif kept < total:
            lines = _lines(run, specs, kept, total, None)
            if not kept:
                with writing(run.output):
                    run.output.write_bytes(b"")
                    retry.path.unlink(missing_ok=True)
                write_json(run.beside(".settings.json"), settings)
            _write(lines, Journal(run.output))
        return _tally(Journal(run.output), tally)


def _survey(run: Run) -> tuple[int, list[str], dict[str, Any]]:
    """Reads the whole input once, so that a fault in it is met before the model loads."""
    options = {name: value for name, value in run.defaults.items() if name != "method" and value is not None}
    asked: dict[str, Any] = {
        name: options.pop(name) for name in ("template", "topic", "chat") if name in options
    }
    asked |= read_options(options).model_dump(exclude_defaults=True, mode="json")
    find_template(asked.get("template"))
    content, specs, count, usable, first_error = hashlib.sha256(), set(), 0, 0, None
    for row in run.source.checked():
        count += 1
        content.update(json_line([row.id, bool(row.error), row.topic, row.options, _prompt_of(row)]))
        if isinstance(request := run.request(row), str):
            first_error = first_error or request
        else:
            usable += 1
            specs.add(row.options.get("method") or "")
    if not usable:
        raise InputError(f"No row can run. {first_error}")
    print(f"{run.source.name}: {count} rows, with {run.source.describe_columns()}", file=sys.stderr)
    return (
        min(count, run.limit or count),
        sorted(specs - {""}),
        {
            "format_version": FORMAT_VERSION,
            "names": {"model": run.model, "input": run.source.name},
            "model": model_identity(run.model, run.loading),
            "method": run.method and method_identity(run.method),
            "options": asked,
            "input": content.hexdigest(),
            "methods of the rows": [_row_method_identity(spec) for spec in sorted(specs - {""})],
        },
    )


def _prompt_of(row: Row) -> list[object]:
    named = [pair for pair in row.context_between if pair not in STOCK_DELIMITERS]
    return [row.question, row.context, row.messages, row.prompt, row.contrast_prompt, named]


def _row_method_identity(spec: str) -> object:
    try:
        return method_identity(parse_method(spec))
    except InputError:
        return spec  # the rows that name it fail alone


def _check_settings(run: Run, settings: dict[str, Any]) -> None:
    remedy = "Choose another --output, or start afresh with --overwrite."
    if not (path := run.beside(".settings.json")).exists():
        raise InputError(f"{run.output} exists, and no {path.name} says that it is a run's output. {remedy}")
    earlier = read_versioned(path, FORMAT_VERSION)
    for name in ("model", "method", "options", "input", "methods of the rows"):
        if earlier.get(name) != settings[name]:
            then = earlier.get("names", {}).get(name) or earlier.get(name)
            then = then["spec"] if isinstance(then, dict) and "spec" in then else then or "the default"
            raise InputError(
                f"{run.output} cannot be resumed: its {name} changed since it was begun with {then}. {remedy}"
            )


def _count_finished(run: Run, journal: Journal) -> int:
    count = 0
    for count, (line, row) in enumerate(zip(journal, chain(run.source, repeat(None)), strict=False), 1):
        if row is None or str(line.get("id")) != str(row.id):
            raise InputError(
                f"{journal.path} has been edited: its line {count} is not for the input's row {count}. "
                "Delete that line and those after it, and run again."
            )
    return count


def _lines(run: Run, specs: list[str], start: int, stop: int, earlier: Journal | None) -> Iterator[Line]:
    """Loads the model at once. An `earlier` line that has no error is kept."""

    def plans() -> Iterator[tuple[Row, Line | Request]]:
        old = chain(earlier or (), repeat(None))
        for row, line in islice(zip(run.source, old, strict=False), start, stop):
            plan = line if line and not line.get("error") else run.request(row)
            yield row, {"id": row.id, "error": plan} if isinstance(plan, str) else plan

    # The input is read twice over, so that the engine can run ahead with no queue between the two.
    answers = _answer(run, (plan for _, plan in plans() if isinstance(plan, Request)), specs)

    def line(row: Row, plan: Line | Request) -> Line:
        if not isinstance(plan, Request):
            return plan
        fields = next(answers)
        error = fields.pop("error")
        return {"id": row.id} | ({"error": f"{row.place}: {error}"} if error else fields)

    return with_progress((line(*pair) for pair in plans()), run.source.stem, stop, start)


def _write(lines: Iterable[Line], journal: Journal) -> None:
    for line in lines:
        journal.append(line)


def _tally(journal: Journal, tally: Tally) -> Tally:
    gates: dict[str, float] = {}
    cut_off = 0
    for line in journal:
        tally.rows += 1
        tally.failed += bool(line.get("error"))
        tally.first_error = tally.first_error or line.get("error")
        cut_off += line.get("finish_reason") == "length"
        if line.get("gate_rate") is not None:
            gates[line["method"]] = max(gates.get(line["method"], 0), line["gate_rate"])
    for method in (method for method, rate in gates.items() if not rate):
        warn_of_idle_gate(method)
    if cut_off:
        warn(f"{cut_off} of {tally.rows} answers were cut off by max_tokens or the model's window.")
    return tally
