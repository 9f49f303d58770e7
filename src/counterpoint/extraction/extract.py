"""LGCD's extraction: a low-rank adapter that takes a fine-tune back towards its base."""

import math
import os
import typing
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

from counterpoint.errors import InputError, warn
from counterpoint.extraction.calibrate import train_factors
from counterpoint.extraction.calibration_data import calibration_data
from counterpoint.extraction.check import DivergenceCheck, check_adapter
from counterpoint.extraction.checkpoint import Checkpoint, WeightSource
from counterpoint.extraction.destination import check_destination, staged
from counterpoint.extraction.existing import read_existing
from counterpoint.extraction.forgetting import ForgettingCheck
from counterpoint.extraction.losses import measure_losses, remedies
from counterpoint.extraction.model_pair import ModelPair
from counterpoint.extraction.progress import counted
from counterpoint.extraction.scopes import clear_keys, layers_in_scope
from counterpoint.extraction.svd import low_rank
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import (
    FORMAT_VERSION,
    RECORD,
    AdapterRecord,
    Factors,
    MatrixRecord,
    ModelRecord,
    write_adapter,
)
from counterpoint.models.loading import LoadSettings, choose_device, choose_dtype
from counterpoint.models.matrices import fingerprint

DEFAULT_RANK = 32
DEFAULT_SCOPE: Scope = "ffn"
DEFAULT_STEPS = 200


@dataclass(frozen=True)
class Extraction:
    """What `extract` wrote or found: the `folder`, its `record`, and the checks if there was a text."""

    folder: Path
    record: AdapterRecord
    check: DivergenceCheck | None = None
    """How close the adapter takes the fine-tune to its base."""
    forgetting: ForgettingCheck | None = None
    """Whether the fine-tune forgot, and what to run."""
    written: bool = True
    """False if the adapter was already there, and was only checked."""

    @property
    def kept(self) -> float | None:
        """The share of the squared difference that the adapter holds, or `None` if there was none."""
        return _share(self.record.matrices.values())

    @property
    def kept_by_matrix(self) -> dict[str, float | None]:
        """The same share for each matrix, by its name."""
        return {name: _share([matrix]) for name, matrix in self.record.matrices.items()}


def extract(
    base: str | os.PathLike[str],
    adapted: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    rank: int | None = None,
    scope: Scope | None = None,
    check: str | None = None,
    check_new: str | None = None,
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
    """Write a LoRA for the fine-tune `adapted` that takes it back towards `base`, into the folder `output`.

    Each model is a hub id or a folder, and is read one matrix at a time. The difference in each matrix of
    `scope` (`ffn`, the default, `qv` or `all`) is approximated at `rank` (default 32). `overwrite` replaces
    an earlier adapter.

    `calibrate` is a text on which the adapter is then trained for `steps` steps (default 200), and `check` a
    text on which it is measured. Both are of the base's domain, and `check_new` is one of the fine-tune's.
    They load both models, with `dtype` and `device`. With `check` alone, an adapter that is already in
    `output` is measured as it is.
    """
    _check_choices(rank, scope)
    if steps is not None and (calibrate is None or not isinstance(steps, int) or steps < 1):
        raise InputError(
            f"steps cannot be {steps!r}. It is a positive whole number, and goes with calibrate."
        )
    has_text = check is not None or calibrate is not None
    if check_new is not None and not has_text:
        raise InputError(
            "check_new goes with check, a text of the kind that the fine-tune may have forgotten."
        )
    if (dtype or device) and not has_text:
        raise InputError("dtype and device apply only with check or calibrate, which load the models.")
    folder = Path(output).expanduser().resolve()
    only_check = check is not None and calibrate is None and not overwrite and (folder / RECORD).is_file()
    if not only_check:
        check_destination(folder, overwrite)
    sources = (
        Checkpoint(os.fspath(base), base_revision, trust_remote_code),
        Checkpoint(os.fspath(adapted), adapted_revision, trust_remote_code),
    )
    new_rank, new_scope = rank or DEFAULT_RANK, scope or DEFAULT_SCOPE
    if not has_text:
        factors, record = approximate_difference(*sources, new_rank, new_scope, progress)
        return save_adapter(folder, factors, record, sources[1], overwrite)

    # All that can be refused is refused before any weights are read.
    choose_dtype(dtype, choose_device(device))
    settings = LoadSettings(dtype=dtype, device=device, trust_remote_code=trust_remote_code)
    steps = 0 if calibrate is None else steps or DEFAULT_STEPS
    data = calibration_data(
        *sources, settings, check=check, calibrate=calibrate, steps=steps, check_new=check_new
    )

    pair, start = None, None
    if only_check:
        factors, record = read_existing(folder, *sources, rank, scope)
        extraction = Extraction(folder, record, written=False)
    else:
        factors, record = approximate_difference(*sources, new_rank, new_scope, progress)
        if steps:
            pair, start = ModelPair(*sources, settings, data.vocabulary), factors
            factors = train_factors(pair, new_scope, start, data.training, steps, progress)
            record.calibration_steps = steps
        # Saved first, so that the adapter is kept even if the two models do not fit in memory for the check.
        extraction = save_adapter(folder, factors, record, sources[1], overwrite)
    pair = pair or ModelPair(*sources, settings, data.vocabulary)
    divergence = check_adapter(pair, record, factors, start, data.checked)
    tried = remedies(os.fspath(output), os.fspath(base))
    old = measure_losses(pair, factors, tried, data.checked, progress)
    new = measure_losses(pair, factors, tried, data.new, progress) if data.new else None
    return replace(extraction, check=divergence, forgetting=ForgettingCheck.of(old, new))


def _check_choices(rank: int | None, scope: Scope | None) -> None:
    if rank is not None and (not isinstance(rank, int) or rank < 1):
        raise InputError(f"rank cannot be {rank!r}. Give a positive whole number, such as 32.")
    if scope not in (None, *typing.get_args(Scope)):
        raise InputError(f"Unknown scope {scope!r}. Use ffn, qv or all.")


def approximate_difference(
    base: WeightSource, adapted: WeightSource, rank: int, scope: Scope, progress: bool
) -> tuple[dict[str, Factors], AdapterRecord]:
    """Return the factors of `base - adapted` for each matrix in the scope, and their record."""
    layers = layers_in_scope(adapted.module, scope, adapted.name)
    _check_shapes(base, adapted, layers, layers_in_scope(base.module, scope, base.name))
    longest_side = max(max(adapted.shapes[layer]) for layer in layers)
    if rank > max(longest_side, DEFAULT_RANK):
        raise InputError(f"rank is {rank}, but no matrix has a side above {longest_side}. Lower it.")

    factors: dict[str, Factors] = {}
    matrices: dict[str, MatrixRecord] = {}
    for layer in counted(layers, "Extracted", "matrices") if progress else layers:
        factors[layer], matrices[layer] = _extract_matrix(base, adapted, layer, rank, scope)
    digests = adapted.digests()
    record = AdapterRecord(
        format_version=FORMAT_VERSION,
        adapted=ModelRecord(name=adapted.name, fingerprint=fingerprint(digests)),
        base=ModelRecord(name=base.name, fingerprint=fingerprint(base.digests())),
        rank=rank,
        scope=scope,
        matrices=matrices,
        digests=digests,
    )
    return factors, record


def save_adapter(
    folder: Path, factors: dict[str, Factors], record: AdapterRecord, adapted: WeightSource, overwrite: bool
) -> Extraction:
    """Write the adapter for the model `adapted` into `folder`, and warn if it changes nothing."""
    conv1d = isinstance(adapted.module.get_submodule(next(iter(factors))), Conv1D)
    with staged(folder, overwrite) as staging:
        write_adapter(staging, factors, record, conv1d, adapted.revision)
    extraction = Extraction(folder, record)
    if extraction.kept is None and not record.calibration_steps:
        warn(
            f"{record.base.name} and {adapted.name} have identical {record.scope} matrices, so the adapter "
            "changes nothing. Check that the base is the checkpoint that the fine-tune started from."
        )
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


def _share(matrices: Collection[MatrixRecord]) -> float | None:
    energy = sum(matrix.energy for matrix in matrices)
    return sum(matrix.kept for matrix in matrices) / energy if energy else None
