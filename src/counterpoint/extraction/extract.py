"""LGCD's extraction: a low-rank adapter that takes a fine-tune back towards its base."""

import math
import os
import typing
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

from counterpoint.errors import CounterpointWarning, InputError
from counterpoint.extraction.calibration_data import Study, plan_study
from counterpoint.extraction.check import Check
from counterpoint.extraction.checkpoint import Checkpoint, WeightSource
from counterpoint.extraction.destination import check_destination, staged
from counterpoint.extraction.progress import counted
from counterpoint.extraction.scopes import clear_keys, layers_in_scope
from counterpoint.extraction.svd import low_rank
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import (
    FORMAT_VERSION,
    AdapterRecord,
    Factors,
    MatrixRecord,
    ModelRecord,
    write_adapter,
)
from counterpoint.models.loading import LoadSettings
from counterpoint.models.matrices import fingerprint


@dataclass(frozen=True)
class Extraction:
    """Shares are of the squared difference, and `None` where there was no difference."""

    folder: Path
    record: AdapterRecord
    check: Check | None = None

    @property
    def kept(self) -> float | None:
        return _share(self.record.matrices.values())

    @property
    def kept_by_matrix(self) -> dict[str, float | None]:
        return {name: _share([matrix]) for name, matrix in self.record.matrices.items()}


def extract(
    base: str | os.PathLike[str],
    adapted: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    rank: int = 32,
    scope: Scope = "ffn",
    check: str | None = None,
    calibrate: str | None = None,
    steps: int | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    base_revision: str | None = None,
    adapted_revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Extraction:
    """Writes a PEFT folder for `adapted` that approximates `base`. Each is a hub id or a folder.

    `calibrate` is a text to train it on for `steps`, and `check` one to measure it on. Both load the models.
    """
    if not isinstance(rank, int) or rank < 1:
        raise InputError(f"rank cannot be {rank!r}. Give a positive whole number, such as 32.")
    if scope not in typing.get_args(Scope):
        raise InputError(f"Unknown scope {scope!r}. Use ffn, qv or all.")
    folder = Path(output).expanduser().resolve()
    check_destination(folder, overwrite)
    names = os.fspath(base), os.fspath(adapted)
    sources = (
        Checkpoint(names[0], base_revision, trust_remote_code),
        Checkpoint(names[1], adapted_revision, trust_remote_code),
    )
    settings = LoadSettings(adapted_revision, dtype, device, trust_remote_code=trust_remote_code)
    study = plan_study(*names, settings, base_revision, check=check, calibrate=calibrate, steps=steps)
    return extract_weights(
        *sources, folder, rank=rank, scope=scope, overwrite=overwrite, progress=progress, study=study
    )


def extract_weights(
    base: WeightSource,
    adapted: WeightSource,
    folder: Path,
    *,
    rank: int,
    scope: Scope,
    overwrite: bool,
    progress: bool,
    study: Study | None = None,
) -> Extraction:
    layers = layers_in_scope(adapted.module, scope, adapted.name)
    _check_shapes(base, adapted, layers, layers_in_scope(base.module, scope, base.name))
    if rank > (most := max(max(adapted.shapes[layer]) for layer in layers)) and rank > 32:
        raise InputError(f"rank is {rank}, but no matrix has a side above {most}. Lower it.")
    conv1d = isinstance(adapted.module.get_submodule(layers[0]), Conv1D)

    factors: dict[str, Factors] = {}
    matrices: dict[str, MatrixRecord] = {}
    for layer in counted(layers, "Extracted", "matrices") if progress else layers:
        factors[layer], matrices[layer] = _extract_matrix(base, adapted, layer, rank, scope)
    start = None
    if study and study.steps:
        start, factors = factors, study.calibrate(scope, factors, progress)

    digests = adapted.digests()
    record = AdapterRecord(
        format_version=FORMAT_VERSION,
        adapted=ModelRecord(name=adapted.name, fingerprint=fingerprint(digests)),
        base=ModelRecord(name=base.name, fingerprint=fingerprint(base.digests())),
        rank=rank,
        scope=scope,
        matrices=matrices,
        digests=digests,
        calibration_steps=study.steps if study else 0,
    )
    with staged(folder, overwrite) as staging:
        write_adapter(staging, factors, record, conv1d, adapted.revision)
    extraction = Extraction(folder, record, study.check(scope, factors, start) if study else None)
    if extraction.kept is None and not start:
        message = (
            f"{base.name} and {adapted.name} have identical {scope} matrices, so the adapter changes "
            "nothing. Check that the base is the checkpoint that the fine-tune started from."
        )
        warnings.warn(message, CounterpointWarning, stacklevel=3)
    return extraction


def _check_shapes(
    base: WeightSource, adapted: WeightSource, layers: list[str], base_layers: list[str]
) -> None:
    remedy = "The base must be the checkpoint that the fine-tune started from."
    for layer in dict.fromkeys([*layers, *base_layers]):
        for source in (base, adapted):
            if layer not in source.shapes:
                raise InputError(f"{source.name} has no matrix {layer}. {remedy}")
        if base.shapes[layer] != adapted.shapes[layer]:
            raise InputError(
                f"The shapes differ: {layer} is {list(base.shapes[layer])} in {base.name} and "
                f"{list(adapted.shapes[layer])} in {adapted.name}. {remedy}"
            )


def _extract_matrix(
    base: WeightSource, adapted: WeightSource, layer: str, rank: int, scope: Scope
) -> tuple[Factors, MatrixRecord]:
    difference = base.read(layer).to(torch.float32, copy=True)
    # In slices, because a subtraction across types copies its operand.
    for rows, theirs in zip(difference.split(256), adapted.read(layer).split(256), strict=True):
        rows -= theirs
    del theirs
    if not math.isfinite(difference.sum()):
        culprit = adapted if base.read(layer).isfinite().all() else base
        raise InputError(f"{layer} in {culprit.name} holds NaN or infinity. Use an undamaged checkpoint.")
    if isinstance(adapted.module.get_submodule(layer), Conv1D):
        difference = difference.T  # [outputs, inputs]
    if scope == "qv":
        clear_keys(adapted.module, layer, difference)
    energy = float(torch.linalg.vector_norm(difference, dim=1).double().square().sum())
    factors, kept = low_rank(difference, rank)
    return factors, MatrixRecord(energy=energy, kept=min(kept, energy))


def _share(matrices: Iterable[MatrixRecord]) -> float | None:
    kept, energy = map(sum, zip(*((matrix.kept, matrix.energy) for matrix in matrices), strict=True))
    return kept / energy if energy else None
