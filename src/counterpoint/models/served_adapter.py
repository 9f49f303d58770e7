"""Switches off the PEFT adapter of a served model, so that `lgcd` can contrast it with its base."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel

from counterpoint.errors import InputError

# Ways to initialise a LoRA that leave the weights under it alone. PiSSA, OLoRA, CorDA, LoftQ and the rest
# move a part of those weights into the adapter, or round them.
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# These need arguments or hooks that only PEFT's wrapper supplies.
_NEED_THE_WRAPPER = ("XLORA", "POLY")
_OVERWRITTEN = "_counterpoint_overwritten"


def adapter_layers(module: PreTrainedModel) -> list[Any]:
    """Return the model's PEFT layers. A model with no adapter has none."""
    return [child for child in module.modules() if _is_peft_layer(child)]


def _is_peft_layer(child: object) -> bool:
    """PEFT is optional and slow to import, so its classes are known by their package."""
    from_peft = any(kind.__module__.startswith("peft.") for kind in type(child).__mro__)
    return from_peft and hasattr(type(child), "enable_adapters")


def unwrap_peft(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel`, with the adapter's layers, or else `model`."""
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            "This PEFT adapter acts through the prompt, which is not supported. Use one that changes "
            "weights, such as a LoRA."
        )
    if config.peft_type in _NEED_THE_WRAPPER:
        raise InputError(f"PEFT's {config.peft_type.value} adapters are not supported. Use a LoRA.")
    return model.get_base_model()


def note_overwritten(module: PreTrainedModel, parameter: str) -> None:
    """Record that loading the adapter replaced the base's parameter of this name."""
    setattr(module, _OVERWRITTEN, parameter)


def _change_to_base(module: PreTrainedModel) -> str | None:
    """How the adapter changed the model under it, if it did."""
    for config in getattr(module, "peft_config", {}).values():
        init = getattr(config, "init_lora_weights", True)
        if init not in _HARMLESS_INITS:
            return f"rewrote the base's weights (init_lora_weights={init})"
        if getattr(config, "kasa_config", None):
            return "rewrote the base's weights (kasa_config)"
        if getattr(config, "layer_replication", None):
            return "repeated the base's layers (layer_replication)"
        if getattr(config, "bias", "none") != "none":
            return "changed the base's biases"
    if hasattr(module, _OVERWRITTEN):
        return f"replaced the base's {getattr(module, _OVERWRITTEN)}"
    return None


class Unadapted:
    """The served model with its adapter switched off. It is refused unless that gives the true base."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._layers = adapter_layers(module)
        change = _change_to_base(module)
        if change:
            raise InputError(
                f"The served adapter {change}, so switching it off does not give the base. "
                "Use lgcd:base=MODEL,rank=full."
            )
        # Switching these off and on again would change the user's model.
        if any(getattr(layer, "merged", False) for layer in self._layers):
            raise InputError("The served adapter is merged into the weights. Call unmerge_adapter() first.")
        if any(layer.disable_adapters for layer in self._layers):
            raise InputError("The served adapter is switched off. Call enable_adapter_layers() first.")
        self._parameters = [parameter for layer in self._layers for parameter in layer.parameters()]

    @contextmanager
    def applied(self, tokens: slice) -> Iterator[None]:
        """Switch the adapter off inside this block. PEFT does so for a whole pass, whatever `tokens` is."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)
            # PEFT's switch also sets which weights train, and the model may be the user's.
            for parameter, flag in zip(self._parameters, trainable, strict=True):
                parameter.requires_grad_(flag)
