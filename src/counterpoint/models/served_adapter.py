"""A served model that is itself a PEFT adapter on a base, and that base."""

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
    return [child for child in module.modules() if "peft" in _packages(child) and _can_switch(child)]


def _packages(child: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(child).__mro__}


def _can_switch(child: object) -> bool:
    return hasattr(type(child), "enable_adapters")


def unwrap_peft(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, which holds the adapter's layers."""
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
    """The served model with its adapter switched off."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._layers = adapter_layers(module)
        if change := _change_to_base(module):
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
        """It covers the whole of any pass made inside this block."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)
            # PEFT's switch also sets which weights train, and the model may be the user's own.
            for parameter, flag in zip(self._parameters, trainable, strict=True):
                parameter.requires_grad_(flag)
