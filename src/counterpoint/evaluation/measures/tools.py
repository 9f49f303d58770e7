"""What the measures share: their settings, their cache, and the reading of rows."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import py3langid
import regex

from counterpoint.batch.identity import digest, weights_identity
from counterpoint.batch.progress import with_progress
from counterpoint.datasets.output import Journal
from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError, warn
from counterpoint.evaluation.config import Scorers
from counterpoint.evaluation.runs import Cell, Dataset
from counterpoint.models.hub import loading, locate

LANGUAGE_SAMPLE = 50
_ENGLISH_FAMILIES = re.compile(
    r"(^|[-_])((distil)?(ro)?berta?|deberta|bart|(distil)?gpt2|minilm2?|mpnet)\b", re.I
)
_OTHER_LANGUAGES = re.compile(
    r"multi|xlm|xnli|labse|german|chinese|japanese|korean|arabic|spanish|portug", re.I
)
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_CHARACTER_OR_WORD = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]|[^\s{UNSPACED}\p{{Hangul}}]+")

Inputs = tuple[str, ...]


@dataclass(frozen=True)
class Tools:
    scorers: Scorers
    folder: Path
    device: str

    def remembered(
        self,
        kind: str,
        settings: object,
        inputs: Sequence[Inputs],
        compute: Callable[[list[Inputs]], Iterable[Any]],
    ) -> dict[Inputs, Any]:
        """Each input's result. `compute` is given only those not yet on disk, and is not called for none."""
        journal = Journal(self.folder / "cache" / f"{kind}.jsonl")
        saved = {line["key"]: line["value"] for line in journal}
        keys = {item: digest([settings, item]) for item in inputs}
        if missing := [item for item, key in keys.items() if key not in saved]:
            for value, item in zip(with_progress(compute(missing), kind, len(missing)), missing, strict=True):
                journal.append({"key": keys[item], "value": value})
                saved[keys[item]] = value
        return {item: saved[key] for item, key in keys.items()}


def scorer_identity(measure: str, model: str, cells: Sequence[Cell]) -> str:
    """Also warns where the scorer cannot read a data set's language."""
    name = Path(model).name
    if _ENGLISH_FAMILIES.search(name) and not _OTHER_LANGUAGES.search(name):
        for dataset in dict.fromkeys(cell.dataset for cell in cells):
            if others := _languages(dataset) - {"en"}:
                warn(
                    f"{model} knows only English, and {dataset.name} has text in "
                    f"{', '.join(sorted(others))}, so its {measure} figures mean little. Choose a "
                    "multilingual scorer."
                )
    return weights_identity(model)


def load_scorer(model: str, load: Callable[[str], Any]) -> Any:
    with loading(model):
        return load(locate(model))


@functools.lru_cache(maxsize=64)
def _languages(dataset: Dataset) -> set[str]:
    rows = [row for row in dataset.rows if not row.error]
    if stated := {code for row in rows if (code := stated_language(row))}:
        return stated
    sample = []
    for row in rows[:LANGUAGE_SAMPLE]:
        with suppress(InputError):  # such a row has failed alone already
            sample.append(f"{asked(row)} {source(row)}"[:500])
    return {detected_language(" ".join(sample))}


def stated_language(row: Row) -> str | None:
    """The `language` column counts if it holds a code such as de or pt-BR."""
    code = re.split(r"[-_]", row.language or "")[0].lower()
    return code if len(code) == 2 else None


def detected_language(text: str) -> str:
    return str(py3langid.classify(text)[0])


def asked(row: Row) -> str:
    """The row's question or prompt, without the context that stands in it."""
    request = row.request().without_context()
    turns = [str(turn["content"]) for turn in request.messages or [] if turn["role"] == "user"]
    return request.question or request.prompt or "".join(turns[-1:])


def source(row: Row) -> str:
    """What an answer should be faithful to."""
    whole_prompt = row.prompt if row.contrast_prompt is not None else None
    return row.request().context_text or whole_prompt or row.text or ""


def reference(row: Row) -> str:
    return row.reference or "".join(row.answers[:1])


def units(text: str) -> list[str]:
    """Words, or characters in Korean and in the scripts that are written without spaces."""
    return list(_CHARACTER_OR_WORD.findall(text))
