"""Finds methods by name: the built-in ones, installed plugins and users' own files."""

import functools
import inspect
import re
from dataclasses import MISSING, fields
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from counterpoint.errors import InputError, first_line
from counterpoint.methods.base import Method
from counterpoint.methods.combined import Combined
from counterpoint.methods.lgcd import LGCD
from counterpoint.methods.syntax import read_spec, split_spec
from counterpoint.user_code import import_source, read_source

ENTRY_POINT_GROUP = "counterpoint.methods"
QUOTING = "Put a value that holds ' + ' in double quotes."

M = TypeVar("M", bound=type[Method])

_registered: dict[str, type[Method]] = {}
_sources: dict[str, bytes] = {}


def register(kind: M) -> M:
    """Make a method's class known by its `name`, so that specs can name it. It also works as a decorator."""
    name = getattr(kind, "name", "")
    if not (isinstance(kind, type) and issubclass(kind, Method)) or not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f'{kind!r} must subclass Method and set a name, such as name = "my-method".')
    if inspect.isabstract(kind):
        raise InputError(f"{kind.__name__} must define {', '.join(sorted(kind.__abstractmethods__))}.")
    if inspect.get_annotations(kind).keys() - {"name"} and "__dataclass_fields__" not in vars(kind):
        raise InputError(f"{kind.__name__} has options, so put @dataclass(frozen=True) above it.")
    # The same class, defined again in a notebook or a reloaded file, replaces itself.
    taken = _registered.get(name, kind)
    if (taken.__module__, taken.__qualname__) != (kind.__module__, kind.__qualname__):
        raise InputError(f"The method name {name!r} is taken by {taken.__module__}. Choose another.")
    _registered[name] = kind
    return kind


def load_methods(path: str | Path) -> None:
    """Run the Python file at `path`, and register each method in it that sets a `name`."""
    _load_source(*read_source(path))


def method_sources() -> dict[str, bytes]:
    """Return the source of each file that `load_methods` ran, by path, to send to another process."""
    return dict(_sources)


def load_method_sources(sources: dict[str, bytes]) -> None:
    """Register the methods in another process's `method_sources()`, unless they are loaded already."""
    for path, source in sources.items():
        if _sources.get(path) != source:
            _load_source(path, source)


def _load_source(path: str, source: bytes) -> None:
    module = import_source(path, source)
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    defined_here = [kind for kind in classes if kind.__module__ == module.__name__]
    found = [kind for kind in defined_here if issubclass(kind, Method) and "name" in vars(kind)]
    if not found:
        raise InputError(f'{path} defines no method. Subclass Method there, and set name = "my-method".')
    for kind in found:
        register(kind)
    _sources.pop(path, None)
    _sources[path] = source


def known_methods() -> dict[str, type[Method]]:
    """Return every method's class by its name, the installed plugins included."""
    for name in _plugin_names():
        _find(name)
    return dict(_registered)


def parse_method(spec: str | Method) -> Method:
    """Return the method that a spec such as `cad:alpha=0.5` names. A `Method` is returned as it is."""
    if isinstance(spec, Method):
        return spec
    if not isinstance(spec, str):
        raise InputError(f"A method is a spec such as 'adacad', or an object such as AdaCAD(), not {spec!r}.")
    first, *others = split_spec(spec)
    if not others:
        return _parse_one(first)
    if len(others) > 1:
        raise InputError(f"{spec!r} joins {len(others) + 1} methods, and only two combine. {QUOTING}")
    try:
        parts: list[Any] = [_parse_one(first), _parse_one(others[0])]
    except InputError as error:
        raise InputError(f"{error} Here ' + ' joins two methods. {QUOTING}") from None
    return Combined(*sorted(parts, key=lambda part: isinstance(part, LGCD)))


def has_spec(method: Method) -> bool:
    """Whether `str(method)` parses back to an equal method. It does not if the class is not registered."""
    try:
        return parse_method(str(method)) == method
    except InputError:
        return False


def _parse_one(spec: str) -> Method:
    name, options = read_spec(spec)
    kind = _find(name)
    known = [item.name for item in fields(kind)]
    unknown = [key for key in options if key not in known]
    if unknown:
        choices = f"Its options are: {', '.join(known)}." if known else "It takes none."
        raise InputError(f"{name} has no option {unknown[0]!r}. {choices}")
    for item in fields(kind):
        if item.default is MISSING and item.default_factory is MISSING and item.name not in options:
            raise InputError(f"{name} needs {item.name}. Write {name}:{item.name}=VALUE.")
    return kind(**options)


@functools.cache
def _plugin_names() -> tuple[str, ...]:
    return tuple(sorted(entry_points(group=ENTRY_POINT_GROUP).names))


def _find(name: str) -> type[Method]:
    # A plugin is imported only when it is named, so a broken one harms no other method.
    if name not in _registered and name in _plugin_names():
        plugin = entry_points(group=ENTRY_POINT_GROUP)[name]
        try:
            kind = register(plugin.load())
        except Exception as error:
            raise InputError(f"The plugin {plugin.value} failed to load: {first_line(error)}") from error
        if kind.name != name:
            raise InputError(f"The plugin {plugin.value} is named {kind.name!r}. Name its entry point so.")
    if name not in _registered:
        names = ", ".join(dict.fromkeys([*_registered, *_plugin_names()]))
        raise InputError(f"Unknown method {name!r}. The methods are: {names}.")
    return _registered[name]
