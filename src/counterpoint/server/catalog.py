"""The model names and methods that the server offers, and the operator's names for adapters and models.

Clients know an adapter or a second model only by the name that the operator gave it. The catalog puts the
real path in place of each name before a method reaches the `LLM`, and takes paths out of what goes back.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from counterpoint.errors import InputError
from counterpoint.llm import LLM
from counterpoint.methods import CD, LGCD, Auto, Combined, Method, Plain, known_methods, parse_method
from counterpoint.methods.base import AdapterFolder, ExtractedFrom
from counterpoint.methods.syntax import read_spec, split_spec, write_spec
from counterpoint.models.gguf import is_gguf, locate_gguf
from counterpoint.planning.checks import needs_context, outline_branches
from counterpoint.server.errors import ApiError
from counterpoint.server.settings import ServerSettings

UNVERIFIED = ",verify=false"
_FLAGS = {"model": "--amateur NAME=MODEL", "adapter": "--adapter NAME=DIR", "base": "--adapter NAME=DIR"}

M = TypeVar("M", bound=Method)


class WeightsName(NamedTuple):
    """How a method's option refers to another model, an adapter, or a base to extract an adapter from."""

    kind: Literal["model", "adapter", "base"]
    name: str
    extraction: str = ""
    """A base's rank and scope, as any others would extract a new adapter."""

    def __str__(self) -> str:
        return self.name + self.extraction


@dataclass(frozen=True)
class MethodChoice:
    """The method that a request asks for, with the operator's names in it."""

    method: Method
    required: bool
    """Whether the request named it in `method`, so that nothing else may run in its place."""

    def to_run(self, has_context: bool) -> Method:
        """The method itself, or what is left of it when it needs a context and the request has none."""
        if has_context or self.required or not needs_context(outline_branches(self.method)):
            return self.method
        return self.method.recall if isinstance(self.method, Combined) else Plain()


class Catalog:
    """Loads every adapter and model that the operator named, and lets requests use those alone."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self._llm = llm
        local = Path(settings.model).expanduser().exists()
        if local:
            self.names = list(settings.names) or [Path(_location(settings.model)).name]
        else:
            self.names = list(dict.fromkeys([*settings.names, settings.model]))
        self._accepted_names = [*self.names, settings.model]

        self._locations: dict[WeightsName, str] = {}
        self._unverified: set[str] = set()
        for name, model in settings.amateurs.items():
            self._locations[WeightsName("model", name)] = _location(model)
        for name, folder in settings.adapters.items():
            self._locations[WeightsName("adapter", name)] = _location(folder.removesuffix(UNVERIFIED))
            if folder.endswith(UNVERIFIED):
                self._unverified.add(name)
        self.default = Auto() if settings.method is None else self._adopt(parse_method(settings.method))

        self._names_of_paths = {
            location: weights.name
            for weights, location in self._locations.items()
            if location != weights.name
        }
        if local:
            self._names_of_paths[_location(settings.model)] = self.names[0]
        self.specs = self._load_methods(settings)

    @property
    def model_ids(self) -> list[str]:
        """What `/v1/models` lists: the model's names, and `MODEL@METHOD` for each method."""
        return [*self.names, *(f"{self.names[0]}@{spec}" for spec in self.specs)]

    def choose(self, model: str | None, method: str | None) -> MethodChoice:
        """The method of a request with these fields: `method`, else the model's suffix, else the default."""
        suffix = None if model is None else self._suffix(model)
        param, spec = ("model", suffix) if method is None else ("method", method)
        try:
            chosen = self.default if spec is None else self._parse(spec)
        except InputError as error:
            raise ApiError(400, str(error), param=param) from None
        return MethodChoice(chosen, required=method is not None)

    def check_served(self, model: str) -> None:
        """Raises a 404 unless a request for this model id could run."""
        spec = self._suffix(model)
        if spec is None:
            return
        try:
            self._llm.prepare(self.resolve(self._parse(spec)))
        except InputError as error:
            raise ApiError(404, str(error), param="model", code="model_not_found") from None

    def resolve(self, method: M) -> M:
        """The method with real paths in place of the operator's names. Refuses any other name, unread."""
        if isinstance(method, Combined):
            return replace(method, context=self.resolve(method.context), recall=self.resolve(method.recall))
        wanted = _weights_in(method)
        for weights in wanted:
            if weights not in self._locations:
                raise self._unknown(weights)
        if isinstance(method, LGCD) and method.adapter in self._unverified:
            method = replace(method, verify=False)
        resolved = _renamed(method, {weights: self._locations[weights] for weights in wanted})
        for weights, found in zip(wanted, _weights_in(resolved), strict=True):
            if found.name != self._locations[weights]:
                raise InputError(f"{method.name} must take the name {weights.name} as one of its options.")
        return resolved

    def public_spec(self, asked: Method, ran: Method) -> str:
        """The spec that ran, with the names of the method that was asked for in place of their paths."""
        names = {
            weights._replace(name=self._locations[weights]): weights.name for weights in _weights_in(asked)
        }
        return str(_renamed(ran, names))

    def hide_paths(self, message: str) -> str:
        """A message of the library's, with the operator's names in place of the paths on this machine."""
        for path in sorted(self._names_of_paths, key=len, reverse=True):
            whole_path = re.compile(rf"(?<![\w./-]){re.escape(path)}(?![\w-])")
            message = self._names_of_paths[path].join(whole_path.split(message))
        return message

    def _parse(self, spec: str) -> Method:
        """`lgcd` and `cd` that name no weights get the operator's, if there is no choice."""
        parts = []
        for part in split_spec(spec):
            name, options = read_spec(part)
            if name == "lgcd" and not ({"adapter", "base"} & options.keys() or self._llm.info.serves_adapter):
                part = write_spec(name, {"adapter": self._only("adapter", "lgcd:adapter"), **options})
            elif name == "cd" and "amateur" not in options:
                part = write_spec(name, {"amateur": self._only("model", "cd:amateur"), **options})
            parts.append(part)
        return parse_method(" + ".join(parts))

    def _only(self, kind: str, option: str) -> str:
        names = [weights.name for weights in self._locations if weights.kind == kind]
        if len(names) == 1:
            return names[0]
        if names:
            raise InputError(f"Write {option}=NAME, with one of this server's: {', '.join(names)}.")
        raise InputError(
            f"This server has no {kind} for {option}. The operator adds one with {_FLAGS[kind]}."
        )

    def _adopt(self, default: Method) -> Method:
        """Names the weights that the operator's own method loads, and returns it with those names in it."""
        names = {}
        for weights in _weights_in(default):
            if weights not in self._locations:
                names[weights] = self._add(weights)
        default = _renamed(default, names)
        for weights in _weights_in(default):
            # Left over where a custom method has the name in its code, and not in an option.
            self._locations.setdefault(weights, weights.name)
        return default

    def _add(self, weights: WeightsName) -> str:
        location = _location(weights.name)
        name = Path(location).name if Path(location).is_absolute() else location
        while self._locations.setdefault(weights._replace(name=name), location) != location:
            name += "_"
        return name

    def _load_methods(self, settings: ServerSettings) -> list[str]:
        named = [
            *(LGCD(adapter=name) for name in settings.adapters),
            *(CD(amateur=name) for name in settings.amateurs),
        ]
        for method in (*named, self.default):
            self._llm.prepare(self.resolve(method))
        others = []
        for spec in known_methods():
            # A method that needs an option, or that this model cannot run, is not listed.
            with suppress(InputError):
                method = parse_method(spec)
                self._llm.prepare(self.resolve(method))
                others.append(method)
        return list(dict.fromkeys(map(str, [self.default, *others, *named])))

    def _suffix(self, model: str) -> str | None:
        if model in self._accepted_names:
            return None
        for name in self._accepted_names:
            if model.startswith(f"{name}@"):
                return model.removeprefix(f"{name}@")
        raise ApiError(
            404,
            f"The model {model!r:.80} is not served here. Ask for {self.names[0]!r}, or start the server "
            "with this name as --served-model-name.",
            param="model",
            code="model_not_found",
        )

    def _unknown(self, weights: WeightsName) -> InputError:
        known = ", ".join(str(other) for other in self._locations if other.kind == weights.kind) or "none"
        return InputError(
            f"This server has no {weights.kind} named {str(weights)!r:.80}, and loads none on request. "
            f"It has: {known}. The operator adds one with {_FLAGS[weights.kind]}."
        )


def _location(name: str) -> str:
    """A folder's or a GGUF file's absolute path, or else the name as it is, such as a hub id."""
    if is_gguf(name):
        return locate_gguf(name)
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def _weights_in(method: Method) -> list[WeightsName]:
    """The other weights that a method's branches name. No file is read."""
    found = []
    for branch in outline_branches(method):
        adapter = branch.adapter
        if branch.model is not None:
            found.append(WeightsName("model", branch.model))
        if isinstance(adapter, AdapterFolder):
            found.append(WeightsName("adapter", adapter.path))
        elif isinstance(adapter, ExtractedFrom):
            found.append(WeightsName("base", adapter.base, f",rank={adapter.rank},scope={adapter.scope}"))
    return found


def _renamed(method: M, names: Mapping[WeightsName, str]) -> M:
    """The method with a new value in each option through which it names one of these weights."""
    if isinstance(method, Combined):
        return replace(method, context=_renamed(method.context, names), recall=_renamed(method.recall, names))
    renamed = method
    for option in fields(method):
        for weights, name in names.items():
            if str(getattr(method, option.name)) != weights.name:
                continue
            # An option that only happens to hold the same text, such as a passage, stays as it is.
            with suppress(InputError):
                changed = replace(method, **{option.name: name})
                if _weights_in(changed).count(weights) < _weights_in(method).count(weights):
                    renamed = replace(renamed, **{option.name: name})
    return renamed
