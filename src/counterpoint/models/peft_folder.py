"""Loads a PEFT adapter that is given as the model: finds its base, and puts the adapter on it."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import has_file

from counterpoint.errors import InputError, needing_extra
from counterpoint.models.hub import WEIGHT_FILES, loading, locate, read_json
from counterpoint.models.served_adapter import note_overwritten, unwrap_peft

# What PEFT adds to the name of a base model's parameter.
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|token_adapter)(?=\.)")


class PeftBase(NamedTuple):
    """The model that an adapter's config names: a folder or hub id, and its revision."""

    name: str
    revision: str | None


def peft_base(name: str, revision: str | None) -> PeftBase | None:
    """Return the base of the PEFT adapter `name`, or `None` if `name` is a whole model."""
    config = read_json(name, "adapter_config.json", revision)
    if config is None:
        return None
    with loading(name):
        candidates = [file + ending for file in WEIGHT_FILES for ending in ("", ".index.json")]
        weights = [file for file in candidates if has_file(name, file, revision=revision)]
    if weights:
        raise InputError(
            f"{name} holds both a whole model ({weights[0]}) and a PEFT adapter (adapter_config.json). If "
            "the adapter is merged into those weights, it would be applied twice. Move adapter_config.json "
            "and adapter_model.* to a folder of their own, then give the one folder that you mean."
        )
    named = str(config.get("base_model_name_or_path") or "")
    base = None
    with suppress(InputError):  # a path on the machine that trained the adapter
        base = PeftBase(locate(named), config.get("revision") or None)
    if base is None or base == (name, revision):
        raise InputError(
            f"{name} is a PEFT adapter, and there is no base model at {named!r}. Set base_model_name_or_path "
            "in its adapter_config.json to the base's folder or hub id."
        )
    return base


def read_adapter(name: str, revision: str | None) -> dict[str, Tensor]:
    """Return the weights of the PEFT adapter `name`, by the names that they have in its file."""
    with needing_extra("peft", f"The PEFT adapter {name}"):
        from peft import load_peft_weights

    with loading(name):
        return dict(load_peft_weights(name, device="cpu", revision=revision))


def is_for_multimodal_model(stored: Mapping[str, Tensor]) -> bool:
    """Whether an adapter was trained on a whole multimodal model, whose text layers have longer names."""
    return any(".language_model." in key for key in stored)


def attach_adapter(
    base: PreTrainedModel, name: str, revision: str | None, stored: Mapping[str, Tensor], tokens: int
) -> PreTrainedModel:
    """Put the PEFT adapter `name` on `base`, in place, and return the model that holds its layers.

    `stored` is what `read_adapter` gave. `tokens` is the size of the tokenizer that was saved with the
    adapter, or 0 if there is none. An adapter that does not apply in full is refused.
    """
    from peft import PeftModel

    saved = {_WRAPPERS.sub("", key): tensor for key, tensor in stored.items()}
    # Rows past these belong to added tokens, for which the base has no weights.
    base_rows = {key: len(parameter) for key, parameter in _named(base, saved).items()}
    _resize_embeddings(base, saved, tokens)
    # An adapter's file may also hold trained copies of the base's parameters, which PEFT loads over them.
    replaceable = _named(base, saved)
    originals = {
        key: replaceable[key].detach()[:rows].to("cpu", copy=True) for key, rows in base_rows.items()
    }

    with loading(name), warnings.catch_warnings(), _unused_weights(base) as unused:
        # PEFT leaves such layers untrained, and only warns.
        warnings.filterwarnings("error", ".*missing adapter keys")
        warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        try:
            wrapped = PeftModel.from_pretrained(base, name, revision=revision)
        except (RuntimeError, UserWarning) as error:
            raise _misfit(name, base, " ".join(str(error).split())) from error
    # Some releases of PEFT save a second copy of these weights, under the name that they had in training.
    copied = tuple(
        key for key, _ in wrapped.named_modules() if key.endswith(("modules_to_save", "token_adapter"))
    )
    unused = {key for key in unused if not key.startswith(copied)}
    if unused:
        raise _misfit(name, base, f"{len(unused)} of its weights, such as {min(unused)}, fit no layer.")
    module: PreTrainedModel = unwrap_peft(wrapped)
    for key, original in originals.items():
        loaded = replaceable[key].detach()[: len(original)].to(original)
        # The adapter may have been saved in bfloat16, which rounds.
        if not torch.allclose(loaded, original, rtol=2**-7, atol=1e-7):
            note_overwritten(module, key)
    return module


@contextmanager
def _unused_weights(base: PreTrainedModel) -> Iterator[set[str]]:
    """Collects the weights that find no place in `base`, which older releases of PEFT drop in silence."""
    unused: set[str] = set()
    with base.register_load_state_dict_post_hook(lambda _, keys: unused.update(keys.unexpected_keys)):
        yield unused


def _misfit(name: str, base: PreTrainedModel, cause: str) -> InputError:
    return InputError(
        f"The PEFT adapter {name} does not fit {base.name_or_path}: {cause:.300}\n"
        "Check base_model_name_or_path and target_modules in its adapter_config.json."
    )


def _named(base: PreTrainedModel, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base's parameters of which the adapter's file has a copy."""
    parameters = base.named_parameters(remove_duplicate=False)
    return {key: value for key, value in parameters if key in saved and value.ndim and not value.is_meta}


def _resize_embeddings(base: PreTrainedModel, saved: Mapping[str, Tensor], tokens: int) -> None:
    """Give the base as many embeddings as the adapter was trained with."""
    rows = len(base.get_input_embeddings().get_parameter("weight"))
    tables = (base.get_input_embeddings(), base.get_output_embeddings())
    keys = [f"{key}.weight" for key, child in base.named_modules() if child in tables]
    # The saved table comes first, because it may be padded past the tokenizer, or be smaller than the base's.
    wanted = next((len(saved[key]) for key in keys if key in saved), max(rows, tokens))
    if wanted != rows:
        # New rows are drawn at random, and the adapter need not replace them.
        with torch.random.fork_rng():
            torch.manual_seed(0)
            base.resize_token_embeddings(wanted)
