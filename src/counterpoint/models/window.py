"""Reads a model's context window from its transformers config."""

from typing import Any

WINDOW_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def context_window(config: Any) -> int | None:
    """Return the most tokens that the model can read, or `None` if its config sets no limit.

    RoPE scaling stretches the window by its `factor`. Model cards tell users to add such scaling to
    config.json and to leave `max_position_embeddings` as it is, so that field alone can be too small.
    """
    config = config.get_text_config(decoder=True)
    sizes = [getattr(config, name, None) for name in WINDOW_FIELDS]
    stated = next((size for size in sizes if isinstance(size, int) and size > 0), None)
    if stated is None:
        return None

    # Gemma 3 scales only some layers linearly, and states the window that results.
    by_layer_type = "rope_type" not in (getattr(config, "rope_parameters", None) or {})
    # Two kinds are left out. Llama 3's configs state the whole window, which its factor overshoots. Dynamic
    # scaling past the stated window takes its frequencies from the longest text in a pass, so requests in
    # one batch would change each other's answers.
    stretching = ("yarn", "longrope") if by_layer_type else ("yarn", "longrope", "linear")
    window = stated
    for rope in rope_settings(config):
        if rope["rope_type"] in stretching:
            trained = rope.get("original_max_position_embeddings") or stated
            window = max(window, int(trained * (rope.get("factor") or 1)))
    return window


def rope_settings(text_config: Any) -> list[dict[str, Any]]:
    """Return the model's RoPE parameters: one set, one for each type of layer, or none."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [entry for entry in (rope, *rope.values()) if isinstance(entry, dict) and "rope_type" in entry]
