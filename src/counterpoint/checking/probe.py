"""A probe: a linear reading of one model's hidden states, which finds unsupported sentences."""

import functools
import json
from pathlib import Path

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from counterpoint.atomic_files import replacing
from counterpoint.checking.support import ReadSentence
from counterpoint.errors import InputError
from counterpoint.models.info import ModelInfo
from counterpoint.text_files import open_text

FILE = "probe.json"
FORMAT_VERSION = 1
# How far up the model the layers are that a probe reads.
DEPTHS = (0.5, 0.66, 0.8)


class Probe(BaseModel):
    """All that `probe.json` holds. It is numbers and names only."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    model: str
    """The name of the model that it was fitted for, for messages."""
    fingerprint: str
    layers: tuple[int, ...]
    weights: tuple[float, ...]
    """One for each number in a sentence's `hidden` states."""
    signals_weight: float
    """The weight of the log-odds that the sentence has with no probe."""
    bias: float

    @classmethod
    def load(cls, folder: Path) -> "Probe":
        """Reads the probe in a folder. Raises `InputError` if there is none, or if it cannot be used."""
        path = folder if folder.name == FILE else folder / FILE
        if not path.is_file():
            raise InputError(f"{folder} holds no {FILE}. Give a folder that `counterpoint probe` wrote.")
        return _read(path, path.stat().st_mtime_ns, path.stat().st_size)

    def save(self, folder: Path) -> None:
        """Writes the probe into a folder, in one step."""
        with replacing(folder / FILE) as draft:
            draft.write_text(self.model_dump_json() + "\n", encoding="utf-8")

    def log_odds(self, claim: ReadSentence) -> float:
        """Return the log-odds that a claim is supported, by its signals and its hidden states together."""
        assert claim.hidden is not None
        if len(claim.hidden) != len(self.weights):
            raise InputError("The probe's weights do not fit the model's hidden states. Fit it again.")
        return (
            self.signals_weight * claim.log_odds
            + float(claim.hidden @ torch.tensor(self.weights))
            + self.bias
        )


def probe_layers(info: ModelInfo) -> tuple[int, ...]:
    """Return the layers that a new probe for this model reads."""
    if info.hidden_states == "none":
        raise InputError(f"A probe reads hidden states, and llama.cpp gives none for {info.name}.")
    if info.hidden_states == "last":
        return (info.layers,)
    return tuple(sorted({max(round(depth * info.layers), 1) for depth in DEPTHS}))


def check_is_probe_folder(folder: Path) -> None:
    """Refuses, before any fitting, a place where a probe could not be written."""
    if any(place.is_file() for place in (folder, *folder.parents)):
        raise InputError(f"The probe's output must be a folder, and {folder} is a file or lies under one.")


@functools.lru_cache(maxsize=8)
def _read(path: Path, *stamp: int) -> Probe:
    with open_text(path, "utf-8", None) as file:
        text = file.read()
    try:
        record = json.loads(text)
        version = int(record["format_version"])
        if version <= FORMAT_VERSION:
            return Probe.model_validate(record)
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or is no probe. Fit one with `counterpoint probe`.") from None
    raise InputError(
        f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Counterpoint."
    )
