"""What the measures share: their settings, their cache, and the texts that they read from a row."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from counterpoint.batch.identity import digest
from counterpoint.batch.progress import with_progress
from counterpoint.datasets.output import Journal
from counterpoint.datasets.rows import Row
from counterpoint.evaluation.config import Scorers
from counterpoint.evaluation.runs import SystemRun
from counterpoint.prompts.context import RequestContext
from counterpoint.words import UNSPACED

_CHARACTER_OR_WORD = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]|[^\s{UNSPACED}\p{{Hangul}}]+")

Inputs = tuple[str, ...]
"""The texts from which a scorer or the judge makes one result."""


@dataclass(frozen=True)
class Tools:
    """What every measure is given: the scorers' settings, the output folder, and the device for models."""

    scorers: Scorers
    folder: Path
    device: str

    def remembered(
        self,
        kind: str,
        settings: object,
        inputs: Sequence[Inputs],
        compute: Callable[[list[Inputs]], Iterable[Any]],
        keep: Callable[[Any], object] = lambda result: True,
    ) -> dict[Inputs, Any]:
        """Return each input's result, from the cache file named `kind` where it is there.

        `settings` is all else that decides a result. `compute` yields the results of the missing inputs,
        and is not called if none is missing. A result is cached only if `keep` is true of it.
        """
        journal = Journal(self.folder / "cache" / f"{kind}.jsonl")
        results = {line["key"]: line["value"] for line in journal if keep(line["value"])}
        keys = {item: digest([settings, item]) for item in inputs}
        missing = [item for item, key in keys.items() if key not in results]
        if missing:
            computed = with_progress(compute(missing), kind, len(missing))
            for result, item in zip(computed, missing, strict=True):
                results[keys[item]] = result
                if keep(result):
                    journal.append({"key": keys[item], "value": result})
        return {item: results[key] for item, key in keys.items()}


def all_inputs(inputs: Mapping[SystemRun, Mapping[int, Sequence[Inputs]]]) -> list[Inputs]:
    """Flatten the inputs of every system's every row into one list."""
    flat: list[Inputs] = []
    for rows in inputs.values():
        for items in rows.values():
            flat += items
    return flat


def asked(row: Row) -> str:
    """Return the row's question, prompt or last user message, without any context that stands in it."""
    request = RequestContext(row.request()).without()
    turns = [str(turn["content"]) for turn in request.messages or [] if turn["role"] == "user"]
    return request.question or request.prompt or "".join(turns[-1:])


def conversation(row: Row) -> list[dict[str, Any]]:
    """Return all of the row's messages, without their context. It is empty for a single question."""
    messages = RequestContext(row.request()).without().messages or []
    return [dict(message) for message in messages] if len(messages) > 1 else []


def conversation_text(row: Row) -> str:
    """Return all that the row asks, for a person to read: each message after its role, or the question."""
    turns = []
    for message in conversation(row):
        calls = message.get("tool_calls")
        written = json.dumps(calls, ensure_ascii=False, default=str) if calls else ""
        turns.append(f"{message['role']}: {message['content']}{written}")
    return "\n\n".join(turns) or asked(row)


def source(row: Row) -> str:
    """Return the text that an answer to the row should be faithful to."""
    whole_prompt = row.prompt if row.contrast_prompt is not None else None
    return RequestContext(row.request()).text() or whole_prompt or row.text or ""


def reference(row: Row) -> str:
    """Return the row's reference text, or else its first gold answer."""
    return row.reference or "".join(row.answers[:1])


def units(text: str) -> list[str]:
    """Split into words, or into characters in Korean and in the scripts that are written without spaces."""
    return list(_CHARACTER_OR_WORD.findall(text))
