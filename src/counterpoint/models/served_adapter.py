"""A served model that is itself a PEFT adapter on a base, and that base."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel

from counterpoint.errors import InputError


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
    return model.get_base_model()


class Unadapted:
    """The served model with its adapter switched off."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._layers = adapter_layers(module)
        configs = getattr(module, "peft_config", {}).values()
        if any(getattr(config, "bias", "none") != "none" for config in configs):
            raise InputError(
                "The served adapter changed the base's biases, so switching it off does not give the base. "
                "Use lgcd:base=MODEL,rank=full."
            )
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
