"""The folder that `extract` writes: a PEFT LoRA adapter, and a record of what it is for."""

import errno
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from counterpoint.errors import InputError, first_line

FORMAT_VERSION = 1
RECORD = "counterpoint.json"
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_KEY = "base_model.model.{}.lora_{}.weight"


class Factors(NamedTuple):
    """The change to a matrix is `up @ down`."""

    down: Tensor  # [rank, inputs]: PEFT's lora_A
    up: Tensor  # [outputs, rank]: PEFT's lora_B


class ModelRecord(BaseModel):
    """A model's folder or hub id, and the fingerprint of its weights."""

    name: str
    fingerprint: str


class MatrixRecord(BaseModel):
    """How well the adapter fits the difference between the two models in one matrix."""

    energy: float
    """The squared norm of the difference."""
    kept: float
    """The part of that energy which the adapter holds."""


class _Versioned(BaseModel):
    format_version: int


class AdapterRecord(_Versioned):
    """The contents of counterpoint.json: what the adapter is for, and how it was made."""

    adapted: ModelRecord
    """The model that the adapter is for."""
    base: ModelRecord
    rank: int
    scope: str
    matrices: dict[str, MatrixRecord]
    digests: dict[str, str]
    """Of the adapted model's matrices, whether or not they are in the scope."""
    calibration_steps: int = 0
    """If there were any, `matrices` describes the SVD that they started from."""


def write_adapter(
    folder: Path, factors: Mapping[str, Factors], record: AdapterRecord, conv1d: bool, revision: str | None
) -> None:
    """Write the three files into `folder`. A failed write raises `OSError`.

    `conv1d` says that the model stores its matrices transposed, as GPT-2 does. `revision` is that of the
    fine-tune, on which PEFT loads the adapter.
    """
    tensors = {}
    for name, (down, up) in factors.items():
        tensors[_KEY.format(name, "A")] = down.contiguous()
        tensors[_KEY.format(name, "B")] = up.contiguous()
    try:
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.EIO, first_line(error)) from error
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": record.adapted.name,
        "revision": revision,
        "r": record.rank,
        "lora_alpha": record.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": conv1d,
        "inference_mode": True,
        "target_modules": list(factors),
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (folder / RECORD).write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
    # safetensors makes its file private, which would hide the adapter from a server run by another user.
    (folder / WEIGHTS).chmod((folder / RECORD).stat().st_mode)


def read_record(folder: Path) -> AdapterRecord:
    """Read an adapter folder's counterpoint.json. A missing, damaged or newer one is refused."""
    if not folder.is_dir():
        raise InputError(f"There is no adapter folder {folder}. Make one with `counterpoint extract`.")
    if not (folder / RECORD).is_file():
        raise InputError(
            f"{folder} has no {RECORD}, so `counterpoint extract` did not write it. If it is your "
            "fine-tune's own LoRA, load it as the model and use lgcd with no adapter."
        )
    try:
        text = (folder / RECORD).read_text(encoding="utf-8-sig")
        version = _Versioned.model_validate_json(text).format_version
        if version != FORMAT_VERSION:
            raise InputError(
                f"The adapter {folder} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade Counterpoint."
            )
        return AdapterRecord.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _damaged(folder, ": ".join([RECORD, *map(str, problem["loc"]), problem["msg"]])) from None
    except (OSError, UnicodeError) as error:
        raise _damaged(folder, f"{RECORD}: {error}") from None


def read_factors(folder: Path, record: AdapterRecord) -> dict[str, Factors]:
    """Read the factors of each matrix that the `record` lists, by layer name."""
    factors = {}
    try:
        tensors = load_file(folder / WEIGHTS)
        for name in record.matrices:
            down, up = tensors[_KEY.format(name, "A")], tensors[_KEY.format(name, "B")]
            # Cloned, so that a loaded adapter does not depend on a file that may be rewritten.
            factors[name] = Factors(down.clone(), up.clone())
    except KeyError as error:
        raise _damaged(folder, f"{WEIGHTS} lacks {error}") from None
    except (OSError, SafetensorError) as error:
        raise _damaged(folder, f"{WEIGHTS}: {first_line(error)}") from None
    if not factors:
        raise _damaged(folder, f"{RECORD} lists no matrices")
    return factors


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"The adapter {folder} is damaged ({cause}). Run `counterpoint extract` again.")
