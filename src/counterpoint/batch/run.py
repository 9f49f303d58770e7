"""Answers a file of requests with one output line for each row, in order, and resumes where it stopped."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from counterpoint.atomic_files import copy_permissions
from counterpoint.backends.registry import loading_for
from counterpoint.batch.cluster import Assignment, Cluster
from counterpoint.batch.progress import with_progress
from counterpoint.batch.row_options import check_options_are_meant, request_for
from counterpoint.batch.settings import (
    Settings,
    check_resumable,
    describe_options,
    describe_run,
    with_version_1_defaults,
)
from counterpoint.batch.snapshot import RowRequest, Snapshot
from counterpoint.datasets.answers import answer_to_check
from counterpoint.datasets.output import Journal, exclusive, json_line, write_json
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Source
from counterpoint.errors import InputError, warn, warn_of_idle_gate, writing
from counterpoint.llm import LLM
from counterpoint.methods import parse_method
from counterpoint.prompts.released import RELEASED_DELIMITERS
from counterpoint.request import CheckRequest, Request

# An output with one of these names would be taken for what it is not.
OTHER_FORMATS = (
    ".json", ".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".arrow", ".feather",
    ".pkl", ".db", ".sqlite", ".xml", ".yaml", ".yml", ".html", ".md", ".docx", ".pdf",
    ".gz", ".bz2", ".xz", ".zst", ".zip",
)  # fmt: skip

Line = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """What to answer, with which model, and where to write it."""

    source: Source
    output: Path
    model: str
    loading: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `LLM`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """A `Request`'s fields, for the rows that do not set them."""
    limit: int | None = None
    cluster: Cluster | None = None

    def beside(self, suffix: str) -> Path:
        """Return the output's path with `suffix` added."""
        return self.output.with_name(self.output.name + suffix)

    def request_for(self, row: Row) -> Request | CheckRequest | str:
        """Return what the row asks, or why it cannot be asked."""
        check_options_are_meant(row, self.source.reading.columns)
        return request_for(row, self.defaults)

    def deciding_fields(self, row: Row) -> list[object]:
        """Stored settings hold a digest of these, so a change here needs a new format version."""
        delimiters = [pair for pair in row.context_between if pair not in RELEASED_DELIMITERS]
        prompt = [row.question, row.context, row.messages, row.prompt, row.contrast_prompt, delimiters]
        return [row.id, bool(row.error), row.topic, row.options, prompt]

    @staticmethod
    def answer(llm: LLM, requests: Iterable[Any]) -> Iterator[Line]:
        """Yield the fields of each request's line, `error` among them."""
        return (completion.to_dict() for completion in llm.generate_each(requests))


class CheckRun(Run):
    """A run that checks each row's answer. Its source comes from `answers_source`."""

    def request_for(self, row: Row) -> CheckRequest | str:
        """Return the row's answer with its documents, or why it has none."""
        return answer_to_check(row, self.defaults)

    def deciding_fields(self, row: Row) -> list[object]:
        """A run's, and the answer."""
        return [*super().deciding_fields(row), row.text]

    @staticmethod
    def answer(llm: LLM, requests: Iterable[Any]) -> Iterator[Line]:
        """Yield the fields of each check."""
        return (check.to_dict() for check in llm.check_each(requests))


@dataclass
class RunSummary:
    """What the output holds once a run ends."""

    rows: int = 0
    failed: int = 0
    kept: int = 0
    """The rows that an earlier run finished."""
    first_error: str | None = None


@dataclass
class _Input:
    """A run's input, after its one reading."""

    rows: Snapshot
    row_specs: list[str]
    """The methods that rows name for themselves."""
    settings: Settings
    is_version_1: bool = False


def run_file(run: Run, *, retry_errors: bool = False, overwrite: bool = False) -> RunSummary:
    """Answer the rows that the output lacks. A fault of the whole run raises before anything is written.

    Args:
        run: What to do.
        retry_errors: Also answer again the rows that failed in an earlier run.
        overwrite: Discard an earlier output, where otherwise it would be resumed.
    """
    if run.output.is_dir() or run.output.resolve() == run.source.path.resolve():
        raise InputError(f"The output must be a new file, such as answers.jsonl, not {run.output}.")
    if run.output.suffix.lower() in OTHER_FORMATS and not run.beside(".settings.json").exists():
        raise InputError(
            f"The output is JSON Lines, and not {run.output.suffix}. Pass --output "
            f"{run.output.with_name(run.output.name.partition('.')[0])}.jsonl."
        )
    with exclusive(run.output, run.beside(".lock")), tempfile.TemporaryFile() as file:
        data = _read_input(run, Snapshot(file))
        kept = 0
        if not overwrite and run.output.exists() and run.output.stat().st_size:
            data.is_version_1 = check_resumable(run.output, run.beside(".settings.json"), data.settings) == 1
            kept = _count_finished(Journal(run.output), data.rows)
        else:
            run.source.check_context_was_found(unused_fields=[] if isinstance(run, CheckRun) else ["text"])
        total = min(len(data.rows), run.limit or len(data.rows))
        if retry_errors and kept and any(line.get("error") for line in Journal(run.output)):
            _retry(run, data, max(total, kept))
        elif kept < total:
            lines = _output_lines(run, data, kept, total)
            if not kept:
                _start_afresh(run, data)
            _write(lines, Journal(run.output))
        return _summarise(Journal(run.output), kept)


def _read_input(run: Run, rows: Snapshot) -> _Input:
    """Read the whole input into `rows`, so that a fault in it is met before the model loads."""
    describe_options(run.defaults)  # a bad flag is not to be blamed on the first row
    digest, specs, first_error = hashlib.sha256(), set(), None
    for row in run.source.checked():
        digest.update(json_line(run.deciding_fields(row)))
        request = run.request_for(row)
        with writing(tempfile.gettempdir()):
            rows.append(RowRequest(row.id, row.place, request))
        if isinstance(request, str):
            first_error = first_error or request
        else:
            specs.add(row.options.get("method") or "")
    if not specs:
        raise InputError(f"No row can run. {first_error}")
    print(f"{run.source.name}: {len(rows)} rows, with {run.source.describe_columns()}", file=sys.stderr)
    row_specs = sorted(specs - {""})
    settings = describe_run(
        run.model, run.loading, run.defaults, run.source.name, digest.hexdigest(), row_specs
    )
    return _Input(rows, row_specs, settings)


def _count_finished(journal: Journal, rows: Snapshot) -> int:
    count = 0
    for line, row in zip(journal, chain(rows, repeat(None)), strict=False):
        count += 1
        if row is None or str(line.get("id")) != str(row.id):
            raise InputError(
                f"{journal.path} has been edited: its line {count} is not for the input's row {count}. "
                "Delete that line and those after it, and run again."
            )
    return count


def _start_afresh(run: Run, data: _Input) -> None:
    with writing(run.output):
        run.output.write_bytes(b"")
        run.beside(".retry").unlink(missing_ok=True)
    if not data.is_version_1:
        write_json(run.beside(".settings.json"), data.settings)


def _retry(run: Run, data: _Input, stop: int) -> None:
    """Write a new output beside the old one, which stays until the new is whole. The new one resumes too."""
    draft = Journal(run.beside(".retry"))
    lines = _output_lines(run, data, _count_finished(draft, data.rows), stop, earlier=Journal(run.output))
    with writing(draft.path):
        draft.path.touch(0o600)
    _write(lines, draft)
    with writing(run.output):
        copy_permissions(run.output, draft.path)
        shutil.move(draft.path, run.output.resolve())


def _output_lines(
    run: Run, data: _Input, start: int, stop: int, earlier: Iterable[Line] = ()
) -> Iterator[Line]:
    """Load the model at once, and return these rows' lines. An `earlier` line with no error is kept."""

    def pending() -> Iterator[tuple[RowRequest, Line | Request | CheckRequest]]:
        """Yield each row with its finished line, or else with the request to run."""
        for row, line in islice(zip(data.rows, chain(earlier, repeat(None)), strict=False), start, stop):
            if line and not line.get("error"):
                yield row, line
            elif isinstance(row.request, str):
                yield row, {"id": row.id, "error": row.request}
            else:
                yield row, row.request

    # The rows are gone through twice over, so that the engine can run ahead with no queue between the two.
    requests: Iterable[Any] = (work for _, work in pending() if not isinstance(work, dict))
    if data.is_version_1:
        requests = map(with_version_1_defaults, requests)
    answers = _answer(run, requests, data.row_specs)

    def finish(row: RowRequest, work: Line | Request | CheckRequest) -> Line:
        if isinstance(work, dict):
            return work
        fields = next(answers)
        error = fields.pop("error")
        return {"id": row.id} | ({"error": f"{row.place}: {error}"} if error else fields)

    return with_progress((finish(row, work) for row, work in pending()), run.source.stem, stop, start)


def _answer(run: Run, requests: Iterable[Any], row_specs: Iterable[str]) -> Iterator[Line]:
    method = None if run.defaults.get("method") is None else parse_method(run.defaults["method"])
    loading = loading_for([method], run.loading)
    for spec in row_specs:
        with suppress(InputError):  # the rows that name it fail alone
            loading = loading_for([spec], loading)
    specs = [str(method)] if method else []
    assignment = Assignment(run.model, loading, specs, type(run).answer)
    if run.cluster:
        return run.cluster.spread(assignment, requests)
    llm = assignment.load()
    checkers: dict[str, Any] = {name: run.defaults.get(name) for name in ("probe", "verifier")}
    if any(checkers.values()):
        llm.check("", **checkers)  # one that does not load is no fault of a row
    return run.answer(llm, requests)


def _write(lines: Iterable[Line], journal: Journal) -> None:
    for line in lines:
        journal.append(line)


def _summarise(journal: Journal, kept: int) -> RunSummary:
    """Count the output's rows, and warn of answers that were cut off and of gates that never opened."""
    summary = RunSummary(kept=kept)
    highest_gate_rates: dict[str, float] = {}
    cut_off = 0
    for line in journal:
        summary.rows += 1
        summary.failed += bool(line.get("error"))
        summary.first_error = summary.first_error or line.get("error")
        cut_off += line.get("finish_reason") == "length"
        if line.get("gate_rate") is not None:
            method = line["method"]
            highest_gate_rates[method] = max(highest_gate_rates.get(method, 0), line["gate_rate"])
    for method, rate in highest_gate_rates.items():
        if not rate:
            warn_of_idle_gate(method)
    if cut_off:
        warn(f"{cut_off} of {summary.rows} answers were cut off by max_tokens or the model's window.")
    return summary
