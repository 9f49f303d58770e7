"""The methods that this server offers, and which of them a request asks for."""

from contextlib import suppress
from dataclasses import dataclass

from counterpoint.backends.base import Backend
from counterpoint.errors import InputError
from counterpoint.methods import CD, LGCD, AdaCAD, Combined, Method, Plain, known_methods, parse_method
from counterpoint.methods.base import AdapterFolder, Branch
from counterpoint.planning.names import Name, name_of
from counterpoint.planning.planner import needs_context, outline_branches
from counterpoint.server.errors import ApiError
from counterpoint.server.settings import Settings

UNVERIFIED = ",verify=false"


@dataclass(frozen=True)
class Wish:
    method: Method
    binding: bool
    """Whether the request named it in `method`, so that nothing else may run in its place."""

    def given(self, has_context: bool) -> Method:
        if has_context or self.binding or not needs_context(outline_branches(self.method)):
            return self.method
        return self.method.recall if isinstance(self.method, Combined) else Plain()


class Catalog:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        """Loads all that the operator named, and closes the backend to anything else."""
        self._names = settings.names
        self._planner = backend.planner
        self.default = AdaCAD() if settings.method is None else parse_method(settings.method)
        named = {Name("model", name): Branch(model=model) for name, model in settings.amateurs.items()}
        for name, folder in settings.adapters.items():
            adapter = AdapterFolder(folder.removesuffix(UNVERIFIED), verify=not folder.endswith(UNVERIFIED))
            named[Name("adapter", name)] = Branch(adapter=adapter)
        own = {key: branch for branch in outline_branches(self.default) if (key := name_of(branch))}
        backend.library.seal(own | named)
        backend.planner.prepare(self.default)

        offered = [self.default]
        for spec in known_methods():
            # A method that needs an option, or that this model cannot run, is not listed.
            with suppress(InputError):
                backend.planner.prepare(method := parse_method(spec))
                offered.append(method)
        offered += [LGCD(adapter=name) for name in settings.adapters]
        offered += [CD(amateur=name) for name in settings.amateurs]
        self.methods = list(dict.fromkeys(map(str, offered)))

    @property
    def model_ids(self) -> list[str]:
        return [*self._names, *(f"{self._names[0]}@{spec}" for spec in self.methods)]

    def wish(self, model: str | None, method: str | None) -> Wish:
        suffix = None if model is None else self._suffix(model)
        param, spec = ("model", suffix) if method is None else ("method", method)
        try:
            return Wish(self.default if spec is None else parse_method(spec), binding=method is not None)
        except InputError as error:
            raise ApiError(400, str(error), param=param) from None

    def check_served(self, model: str) -> None:
        try:
            if (spec := self._suffix(model)) is not None:
                self._planner.prepare(parse_method(spec))
        except InputError as error:
            raise ApiError(404, str(error), param="model", code="model_not_found") from None

    def _suffix(self, model: str) -> str | None:
        if model in self._names:
            return None
        for name in self._names:
            if model.startswith(f"{name}@"):
                return model.removeprefix(f"{name}@")
        raise ApiError(
            404,
            f"The model {model!r:.80} is not served here. Ask for {self._names[0]!r}, or start the server "
            "with this name as --served-model-name.",
            param="model",
            code="model_not_found",
        )
