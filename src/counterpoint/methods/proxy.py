"""Proxy-tuning and DExperts: a large model steered by two small ones."""

from dataclasses import dataclass

from counterpoint.errors import InputError
from counterpoint.methods.base import Branch, Contrast, Ruling, Step, option


@dataclass(frozen=True, kw_only=True)
class Proxy(Contrast):
    """Steers a large model by what tuning changed in a small one (Liu et al. 2021, 2024)."""

    name = "proxy"

    expert: str = option("", "The small tuned model. Required.")
    anti: str = option("", "The small model before tuning. Required.")
    alpha: float = option(1.0, "The weight of their difference.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.expert and self.anti):
            raise InputError("proxy needs two small models. Write proxy:expert=MODEL,anti=MODEL.")

    def branches(self) -> tuple[Branch, ...]:
        """Return the main model, the expert and the anti-expert, each with its own chat template."""
        return (
            Branch(),
            Branch("expert", model=self.expert, own_template=True),
            Branch("anti-expert", model=self.anti, own_template=True),
        )

    def rule(self, step: Step) -> Ruling:
        """Add `alpha` times the difference between the expert and the anti-expert."""
        main, expert, anti = step.logprobs
        return Ruling(main + self.alpha * (expert - anti), weight=self.alpha)
