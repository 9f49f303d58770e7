"""Turns a client's `reasoning_effort` into the nearest thing that a model's chat template can do."""

from typing import Any, Literal

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def nearest_effort(effort: Effort, template: str, can_reason: bool) -> tuple[dict[str, Any], str | None]:
    """Return the template's arguments for this effort, and a note if they only come near to it."""
    has_levels, has_switch = "reasoning_effort" in template, "enable_thinking" in template
    if has_levels and effort != "none":
        return {"reasoning_effort": effort}, None
    if has_switch and effort == "none":
        return {"enable_thinking": False}, None
    if has_switch:
        thinks = effort != "minimal"
        state = "on" if thinks else "off"
        return {
            "enable_thinking": thinks
        }, f"This model has no levels of reasoning, so its thinking is {state}."
    if has_levels:
        return {"reasoning_effort": "low"}, "This model cannot stop reasoning, so its effort is low."
    if can_reason:
        return {}, "This model decides for itself how much to reason."
    return {}, "This model never reasons, so it answered directly."
