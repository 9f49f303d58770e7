"""The settings that are tried for each method."""

from collections.abc import Iterable, Mapping
from itertools import product

from counterpoint.errors import InputError
from counterpoint.methods import Method, Plain, parse_method
from counterpoint.methods.registry import has_spec
from counterpoint.methods.syntax import read_spec, split_spec, write_spec

# The first is the favourite, which needs the least evidence.
CONTEXT_METHODS = ("auto", "adacad", "cad", "confcd", "coiecd", "arr")
# Each option's default comes first, and so wins a tie. `None` leaves the option unset.
GRIDS: Mapping[str, Mapping[str, tuple[object, ...]]] = {
    "adacad": {"floor": (0, 0.15, 0.3, 0.5)},
    "cad": {"alpha": (1, 0.5, 0.25), "plausibility": (None, 0.1)},
    "coiecd": {"alpha": (1, 0.5)},
    "cd": {"beta": (None, 0.5, 0.25)},
    "proxy": {"alpha": (1, 0.5)},
    "lgcd": {"threshold": (0.9, 0.8, 0.6, 0.4, 0.2, 0.1, "adaptive")},
    "dola": {"layers": ("low", "high")},
}


def candidates(methods: Iterable[str | Method]) -> list[str]:
    """`plain`, and then each method with every value of the options that its spec leaves unset."""
    found: list[Method] = [Plain()]
    for method in methods:
        parsed = parse_method(method)
        if isinstance(method, Method):
            if not has_spec(parsed):
                raise InputError(
                    f"tune gives its result as a spec, and {type(method).__name__} is not known by one. "
                    "Give it a name, and register it with counterpoint.methods.register."
                )
            found.append(parsed)
        else:
            for parts in product(*map(_settings, split_spec(method))):
                found.append(parse_method(" + ".join(parts)))
    return list(dict.fromkeys(map(str, found)))


def _settings(spec: str) -> list[str]:
    name, given = read_spec(spec)
    grid = {option: values for option, values in GRIDS.get(name, {}).items() if option not in given}
    specs = []
    for values in product(*grid.values()):
        chosen = {option: value for option, value in zip(grid, values, strict=True) if value is not None}
        specs.append(write_spec(name, given | chosen))
    return specs
