"""LGCD's control: the same rule with no base. It shows what the rule's sharpening does by itself."""

from collections.abc import Sequence
from contextlib import suppress

from counterpoint.errors import InputError
from counterpoint.evaluation.config import System
from counterpoint.evaluation.runs import SystemRun
from counterpoint.methods import LGCD, Method, parse_method
from counterpoint.methods.combined import parts_of


def with_controls(systems: Sequence[System]) -> list[System]:
    """Adds LGCD's control, `lgcd:base=self` with the same options, wherever the comparison lacks it."""

    def behaviour(system: System) -> object:
        return system.model_dump(exclude={"name", "method"}), parse_method(system.method)

    complete = list(systems)
    for system in systems:
        spec = _control_spec(parse_method(system.method))
        if spec is None:
            continue
        named_by_spec = system.name == system.method and all(other.name != spec for other in complete)
        name = spec if named_by_spec else f"{system.name} control"
        control = system.model_copy(update={"name": name, "method": spec})
        if behaviour(control) not in map(behaviour, complete):
            complete.append(control)
    return complete


def link_controls(runs: Sequence[SystemRun]) -> None:
    """Sets `control` on each LGCD run that has its control among `runs`, which share a data set."""
    methods = {}
    for run in runs:
        with suppress(InputError):  # an earlier command may have run a user's method that is not loaded now
            methods[run] = parse_method(run.settings["method"])
    for run, method in methods.items():
        spec = _control_spec(method)
        if spec is None or parse_method(spec) == method:
            continue
        alike = (other for other in methods if _other_settings(other) == _other_settings(run))
        run.control = next((other for other in alike if methods[other] == parse_method(spec)), None)


def _control_spec(method: Method) -> str | None:
    *context, last = parts_of(method)
    return " + ".join(map(str, [*context, last.control()])) if isinstance(last, LGCD) else None


def _other_settings(run: SystemRun) -> dict[str, object]:
    return {key: value for key, value in run.settings.items() if key not in ("name", "method")}
