"""The texts that an extraction is calibrated and checked on, and the two models that read them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from counterpoint.errors import InputError, warn
from counterpoint.extraction.calibrate import calibrate
from counterpoint.extraction.check import CHECKED_WINDOWS, Check, check_adapter
from counterpoint.extraction.pair import WINDOW, Pair, PairTokenizer, Windows
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import Factors
from counterpoint.models.loading import LoadSettings, choose_device, choose_dtype

DEFAULT_STEPS = 200
# With no text to check on, one window in this many is kept out of the calibration.
HELD_OUT = 8


@dataclass
class Study:
    load: Callable[[], Pair]
    training: Windows
    steps: int
    checked: Windows

    @cached_property
    def _pair(self) -> Pair:
        return self.load()

    def calibrate(self, scope: Scope, factors: Mapping[str, Factors], progress: bool) -> dict[str, Factors]:
        return calibrate(self._pair, scope, factors, self.training, self.steps, progress)

    def check(
        self, scope: Scope, factors: Mapping[str, Factors], start: Mapping[str, Factors] | None
    ) -> Check:
        return check_adapter(self._pair, scope, factors, start, self.checked)


def plan_study(
    base: str,
    adapted: str,
    settings: LoadSettings,
    base_revision: str | None,
    *,
    check: str | None,
    calibrate: str | None,
    steps: int | None,
) -> Study | None:
    """Refuses what it can before any weights are read."""
    if steps is not None and (calibrate is None or not isinstance(steps, int) or steps < 1):
        raise InputError(
            f"steps cannot be {steps!r}. It is a positive whole number, and goes with calibrate."
        )
    if check is None and calibrate is None:
        if settings.dtype or settings.device:
            raise InputError("dtype and device apply only with check or calibrate, which load the models.")
        return None
    choose_dtype(settings.dtype, choose_device(settings.device))
    tokenizer = PairTokenizer(base, adapted, settings, base_revision)
    steps = 0 if calibrate is None else steps or DEFAULT_STEPS
    training = [] if calibrate is None else tokenizer.windows(calibrate, "calibrate", steps + CHECKED_WINDOWS)
    if check is not None:
        checked = tokenizer.windows(check, "check", CHECKED_WINDOWS)
        if calibrate and (check in calibrate or calibrate in check):
            warn(
                "One of the two texts holds the other, so the check flatters the adapter. Use different ones."
            )
    elif len(training) < 2:
        raise InputError(
            f"The text for calibrate is too short to hold a part out. Give {2 * WINDOW} tokens or more."
        )
    else:
        held = range(1, len(training), max(HELD_OUT, -(-len(training) // CHECKED_WINDOWS)))
        checked = [training[index] for index in held]
        training = [window for index, window in enumerate(training) if index not in held]
    return Study(
        partial(Pair, base, adapted, settings, base_revision, tokenizer.size), training, steps, checked
    )
