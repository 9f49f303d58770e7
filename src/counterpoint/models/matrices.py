"""Finds the weight matrices of a model's text layers, and tells models apart by them."""

import hashlib
import json
import re
from collections.abc import Mapping

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

SAMPLED_ROWS = 64

_IN_A_LAYER = re.compile(r"\.\d+\.")
_NOT_TEXT = re.compile(r"vision|visual|audio|image|multi_modal")


def in_text_layer(name: str) -> bool:
    """Return whether a module or parameter of this name lies in a transformer layer that reads text."""
    return bool(_IN_A_LAYER.search(name)) and not _NOT_TEXT.search(name)


def linear_layers(module: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Return the linear layers inside the model's text layers, by name."""
    return {
        name: child
        for name, child in module.named_modules()
        if isinstance(child, nn.Linear | Conv1D) and in_text_layer(name)
    }


def sample_step(rows: int) -> int:
    """Return the distance between the rows that are sampled from a matrix of this many rows."""
    return max(1, rows // SAMPLED_ROWS)


def sample_digest(sample: Tensor) -> str:
    """Hash the signs of some weights. No cast to another float type changes a sign, and training does."""
    signs = torch.signbit(sample.detach().float()).cpu().numpy()
    return hashlib.sha256(np.packbits(signs).tobytes()).hexdigest()[:12]


def matrix_digests(module: PreTrainedModel) -> dict[str, str]:
    """Return the digest of each linear layer's sampled rows, by the layer's name."""
    digests = {}
    for name, layer in linear_layers(module).items():
        with align_module_device(layer):  # an offloaded layer has no weights until it is asked for them
            digests[name] = sample_digest(layer.weight[:: sample_step(len(layer.weight))])
    return digests


def parameter_digests(module: PreTrainedModel) -> dict[str, str]:
    """Return a digest of a sample of each parameter, whether it holds floats or packed integers."""
    digests = {}
    for name, parameter in module.named_parameters():
        values = parameter.data.flatten()
        sample = values[:: max(1, len(values) // SAMPLED_ROWS**2)]
        if not sample.is_meta:
            digests[name] = sample_digest(
                sample if sample.is_floating_point() else -(sample % 2).float() + 0.5
            )
    return digests


def fingerprint(digests: Mapping[str, str]) -> str:
    """Return one short hash of all of a model's digests."""
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]
