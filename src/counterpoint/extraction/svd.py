"""A randomised low-rank SVD that stays accurate when the spectrum is flat."""

import torch
from torch import Tensor

from counterpoint.models.adapter_folder import Factors

OVERSAMPLING = 16
# Iteration stops once a round adds less than this share of the energy. Later rounds add ever less.
TOLERANCE = 1e-3


def low_rank(matrix: Tensor, rank: int) -> tuple[Factors, float]:
    """Return the best factors of this rank, `U √S` and `√S Vᵀ`, and the squared norm that they hold.

    If the matrix has a lower rank, they are padded with zeros.
    """
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    basis, projected = _krylov_basis(wide, rank)
    _, directions = torch.linalg.eigh(_gram(projected))
    best = directions[:, -rank:].flip(1).to(wide.dtype)
    scaled_right = best.T @ projected  # S Vᵀ
    singular = scaled_right.double().norm(dim=1)
    root = singular.sqrt().to(wide.dtype)

    left, right = wide.new_zeros(len(wide), rank), wide.new_zeros(rank, wide.shape[1])
    left[:, : len(root)] = (basis @ best) * root
    right[: len(root)] = scaled_right / root.clamp_min(torch.finfo(root.dtype).tiny)[:, None]
    factors = Factors(down=left.T, up=right.T) if tall else Factors(down=right, up=left)
    return factors, float(singular.square().sum())


def _krylov_basis(wide: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """An orthonormal basis [rows, size] that holds the leading directions, and `basis.T @ wide`.

    This is block Krylov iteration (Musco and Musco 2015). Weight differences are close to noise, on which
    a fixed number of power iterations falls short.
    """
    rows, width = len(wide), rank + OVERSAMPLING
    if 4 * width >= rows:
        return torch.eye(rows, dtype=wide.dtype), wide
    basis, projected = wide.new_empty(rows, 0), wide.new_empty(0, wide.shape[1])
    block = torch.randn(width, wide.shape[1], generator=torch.Generator().manual_seed(0), dtype=wide.dtype)
    energy = -1.0
    while basis.shape[1] < rows:
        fresh = wide @ torch.nn.functional.normalize(block, dim=1, eps=1e-30).T
        # Householder QR of the whole basis stays orthonormal even when the matrix has a lower rank.
        fresh = torch.linalg.qr(torch.cat([basis, fresh], dim=1)).Q[:, basis.shape[1] :]
        block = fresh.T @ wide
        basis, projected = torch.cat([basis, fresh], dim=1), torch.cat([projected, block])
        before, energy = energy, float(torch.linalg.eigvalsh(_gram(projected))[-rank:].sum())
        if energy - before <= TOLERANCE * energy:
            break
    return basis, projected


def _gram(projected: Tensor) -> Tensor:
    gram = projected.new_zeros(len(projected), len(projected), dtype=torch.float64)
    for columns in projected.split(2048, dim=1):
        gram.addmm_(columns.double(), columns.double().T)
    return gram
