"""Cuts the texts that an adapter is calibrated and checked on into windows of tokens."""

from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from counterpoint.errors import InputError, warn
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.extraction.model_pair import Windows
from counterpoint.models.loading import LoadSettings, load_tokenizer
from counterpoint.prompts.encoder import TextEncoder

WINDOW = 256
LEAST_TOKENS = 64
CHECKED_WINDOWS = 16
# With no text to check on, one window in this many is kept out of the calibration.
HELD_OUT = 8


@dataclass(frozen=True)
class CalibrationData:
    """The windows to train on, if any, and others to check on. `vocabulary` is the base tokenizer's size."""

    training: Windows
    checked: Windows
    vocabulary: int
    new: Windows
    """From the text of the fine-tune's own domain, if there is one."""


def calibration_data(
    base: Checkpoint,
    adapted: Checkpoint,
    settings: LoadSettings,
    *,
    check: str | None,
    calibrate: str | None,
    steps: int,
    check_new: str | None = None,
) -> CalibrationData:
    """Tokenise the texts, for `steps` steps of training. `check` or `calibrate` must be given."""
    for purpose, text in [("check", check), ("calibrate", calibrate), ("check_new", check_new)]:
        if not isinstance(text, str | None):
            raise InputError(f"{purpose} takes the text itself, not {text!r:.80}. Read the file first.")
    if check_new and check_new.strip() in (text.strip() for text in (check, calibrate) if text):
        raise InputError(
            "check_new is the same text as check or calibrate. Those are of the base's domain, and check_new "
            "is of the kind that the fine-tune was trained on."
        )
    tokenizer = _shared_tokenizer(base, adapted, settings)

    # A check on text that the adapter was trained on would flatter it.
    check_label, calibrate_label = "check", "calibrate"
    if check and calibrate:
        if check.strip() == calibrate.strip():
            check = None
        elif check.strip() in calibrate:
            calibrate, calibrate_label = (
                calibrate.replace(check.strip(), ""),
                "calibrate, less that for check,",
            )
        elif calibrate.strip() in check:
            check, check_label = check.replace(calibrate.strip(), ""), "check, less that for calibrate,"

    training = []
    if calibrate is not None:
        training = _windows(tokenizer, calibrate, calibrate_label, steps + CHECKED_WINDOWS)
    if check is not None:
        checked = _windows(tokenizer, check, check_label, CHECKED_WINDOWS)
    else:
        training, checked = _hold_out(training)
    new = [] if check_new is None else _windows(tokenizer, check_new, "check_new", CHECKED_WINDOWS)
    return CalibrationData(training, checked, len(tokenizer), new)


def _hold_out(windows: Windows) -> tuple[Windows, Windows]:
    """The windows to train on, and those to check on."""
    if len(windows) < 2:
        raise InputError(
            f"The text for calibrate is too short to hold a part out. Give {2 * WINDOW} tokens or more."
        )
    spacing = max(HELD_OUT, -(-len(windows) // CHECKED_WINDOWS))
    held = range(1, len(windows), spacing)
    training = [window for index, window in enumerate(windows) if index not in held]
    return training, [windows[index] for index in held]


def _windows(tokenizer: PreTrainedTokenizerBase, text: str, purpose: str, most: int) -> Windows:
    """At most `most` windows, spread evenly over the text."""
    encoder = TextEncoder(tokenizer)
    tokens = encoder.encode(encoder.shield(text), add_special_tokens=False)
    if len(tokens) < LEAST_TOKENS:
        raise InputError(
            f"The text for {purpose} has {len(tokens)} tokens. Give {LEAST_TOKENS} at the least, and "
            "better some thousands."
        )
    bos = tokenizer.bos_token_id
    start = [bos] if encoder.encode("a", add_special_tokens=True)[0] == bos else []
    edges = range(0, len(tokens) - LEAST_TOKENS + 1, WINDOW)
    count = min(most, len(edges))
    chosen = [edges[index * len(edges) // count] for index in range(count)]
    return [[*start, *tokens[edge : edge + WINDOW]] for edge in chosen]


def _shared_tokenizer(
    base: Checkpoint, adapted: Checkpoint, settings: LoadSettings
) -> PreTrainedTokenizerBase:
    """The base's tokenizer, once it is known that the fine-tune reads its tokens alike."""
    base_tokenizer = load_tokenizer(base.name, replace(settings, revision=base.revision))
    adapted_tokenizer = load_tokenizer(adapted.name, replace(settings, revision=adapted.revision))
    adapted_ids = adapted_tokenizer.get_vocab()
    base_ids = _ordinary_tokens(base_tokenizer)
    moved = [token for token, index in base_ids.items() if adapted_ids.get(token) != index]
    if moved:
        raise InputError(
            f"{adapted.name} has another tokenizer than {base.name}: {len(moved)} tokens, such as "
            f"{moved[0]!r}, are missing or have other ids. Their predictions cannot be compared, so extract "
            "with no text to check or calibrate on."
        )
    size = len(base_tokenizer)
    added = sum(index >= size for index in _ordinary_tokens(adapted_tokenizer).values())
    if added:
        warn(
            f"{adapted.name} has {added} tokens that {base.name} lacks. The text is split into the base's "
            "tokens, and the two are compared on those alone."
        )
    return base_tokenizer


def _ordinary_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """A fine-tune often renames the base's reserved tokens, which no text holds."""
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return {token: index for token, index in tokenizer.get_vocab().items() if index not in special}
