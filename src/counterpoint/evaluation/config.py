"""What an evaluation compares, on what, and by which measures. Flags and YAML both end up here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_serializer

from counterpoint.config import EngineConfig, read_engine_config
from counterpoint.datasets.source import Reading
from counterpoint.errors import InputError, invalid_value
from counterpoint.evaluation.config_file import read_yaml
from counterpoint.evaluation.urls import public_url
from counterpoint.options import EXPLAINING_OPTIONS, DecodingOptions, read_options

S = TypeVar("S", bound="CheckedSettings")
TaskName = Literal["qa", "summary", "choice", "likelihood", "open", "long"]
AnswerStyle = Literal["index", "number", "letter", "text"]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
ALL_ROWS = "all"
RowLimit = Annotated[
    Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda value: None if value == ALL_ROWS else value)
]

# A system's fields that the program fills, and that no user writes.
_DERIVED_KEYS = ("loading", "options", "released_method")
OPTION_KEYS = tuple(name for name in DecodingOptions.model_fields if name not in EXPLAINING_OPTIONS)


class CheckedSettings(BaseModel):
    """A group of checked settings. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def read(cls: type[S], given: Mapping[str, Any], where: str) -> S:
        """Checks `given`. `where` names the group in a message, such as `system 2`."""
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            if problem["type"] == "missing":
                raise InputError(f"{where} needs a {name}.") from None
            if problem["type"] == "extra_forbidden":
                known = ", ".join(key for key in cls.model_fields if key not in _DERIVED_KEYS)
                raise InputError(f"{where} has an unknown key {name!r}. Its own keys are: {known}.") from None
            raise invalid_value(f"In {where}, {name}", problem["input"], error) from None


class Prompting(CheckedSettings):
    """How a row becomes a prompt. A data set has these settings, and a system's win over them."""

    template: str | None = None
    topic: str | None = None
    chat: bool | None = None
    no_context: bool | None = None


class DataSettings(Prompting):
    """One data set: where it is, how to read it, which rows to take, and what to measure."""

    path: str
    name: str | None = None
    task: TaskName | None = None
    limit: RowLimit = None
    skip: int = Field(default=0, ge=0)
    shuffle: bool = False
    text_chars: int | None = Field(default=None, ge=1)
    measures: Names | None = None
    examples: str | None = None
    examples_encoding: str = Reading.encoding
    shots: int | None = Field(default=None, ge=0)
    by_letter: bool = False
    answer_is: AnswerStyle | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    encoding: str = Reading.encoding
    sheet: str | None = None
    subset: str | None = None
    split: str | None = None
    list_separator: str | None = None
    context_between: Names = Field(default_factory=list)

    @property
    def reading(self) -> Reading:
        """The settings that the file's reader takes."""
        return Reading(**self.model_dump(include=set(Reading.__dataclass_fields__)))

    def prompting(self) -> dict[str, Any]:
        """The settings that the user gave for how the rows are put to the model."""
        names = {*Prompting.model_fields, "examples", "shots", "by_letter"}
        return self.model_dump(include=names, exclude_defaults=True)


LOADING_KEYS = tuple(EngineConfig.model_fields)
_DECIDING_LOADING_KEYS = ("revision", "dtype", "quantization", "max_model_len")


class Merge(CheckedSettings):
    """The system's model merged with its base, by mergekit."""

    method: str
    base: str
    weight: float = Field(default=0.5, gt=0, le=1)
    parameters: dict[str, float | bool] = Field(default_factory=dict)


class System(Prompting):
    """One of the things that are compared: a model, a method and their options."""

    name: str
    model: str
    method: str = "plain"
    merge: Merge | None = None
    mask_floor: float | None = Field(default=None, le=0)
    loading: dict[str, Any] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    released_method: str | None = Field(default=None, exclude=True)
    """In a folder that was begun in format 1: what `method` meant then, as a spec of today."""

    @property
    def spec(self) -> str:
        """The method to run. `method` stays as the user typed it."""
        return self.released_method or self.method

    def is_called(self, *names: str) -> bool:
        """Whether the user means this system by one of `names`."""
        return self.name in names or (self.name == self.released_method and self.method in names)

    def summary(self) -> dict[str, Any]:
        """The settings that decide its answers, in one flat mapping."""
        fields = self.model_dump(mode="json", exclude_none=True)
        loading, options = fields.pop("loading"), fields.pop("options")
        deciding = {key: loading[key] for key in _DECIDING_LOADING_KEYS if key in loading}
        return {**fields, **deciding, **options, "method": self.spec}


class Scorers(CheckedSettings):
    """The models, the judge and the user's functions that score answers."""

    bertscore_model: str = "FacebookAI/roberta-large"
    bertscore_layer: int | None = Field(default=None, ge=0)
    entailment_model: str = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    mauve_model: str = "openai-community/gpt2-large"
    judge_url: str | None = Field(default=None, repr=False)
    judge_model: str | None = None
    judge_schema: bool = False
    judge_workers: int = Field(default=4, ge=1, le=256)
    rubric: str = (
        "Prefer the answer that is more factually correct, then the one that is more complete and clear."
    )
    metrics: Names = Field(default_factory=list)

    @field_serializer("judge_url")
    def _public_url(self, url: str | None) -> str | None:
        return url and public_url(url)


class Comparison(CheckedSettings):
    """What the systems are set against, and how they are run."""

    baseline: str | None = None
    decide_by: str | None = None
    also_against: Names = Field(default_factory=list)
    group_by: Names = Field(default_factory=list)
    conflicting: str | None = None
    agreeing: str | None = None
    method_files: Names = Field(default_factory=list)
    together: bool = False


class Evaluation(CheckedSettings):
    """All the settings of one `eval` command."""

    data: list[DataSettings]
    systems: list[System]
    scorers: Scorers
    comparison: Comparison


_SYSTEM_DEFAULTS = ("model", "mask_floor", *LOADING_KEYS, *OPTION_KEYS)
_DATA_DEFAULTS = tuple(name for name in DataSettings.model_fields if name not in ("path", "name"))


def read_evaluation(flags: Mapping[str, Any], config: Path | None = None) -> Evaluation:
    """Reads the flags and the YAML file `config`.

    `flags` has the keys of the file's top level, and wins over it. `None` means not given.
    """
    top = _top_level(flags, config)
    known = (
        "data",
        "systems",
        *_SYSTEM_DEFAULTS,
        *_DATA_DEFAULTS,
        *Scorers.model_fields,
        *Comparison.model_fields,
    )
    if unknown := [key for key in top if key not in known]:
        raise InputError(f"{config} has an unknown key {unknown[0]!r}. The keys are: {', '.join(known)}.")

    def part(keys: Any) -> dict[str, Any]:
        return {key: top[key] for key in keys if key in top}

    # `--limit all` alone wins even over a data set's own setting.
    no_limit = {"limit": None} if flags.get("limit") == ALL_ROWS else {}
    data = [
        DataSettings.read(part(_DATA_DEFAULTS) | entry | no_limit, f"data set {number}")
        for number, entry in enumerate(_entries(top, "data", "path"), 1)
    ]
    entries = [part(_SYSTEM_DEFAULTS) | entry for entry in _entries(top, "systems", "method")]
    if not entries:
        raise InputError(
            "Name the systems to compare: --method plain --method adacad, or --config FILE.yaml."
        )
    several_models = len({str(entry.get("model")) for entry in entries}) > 1
    systems = [_system(entry, number, several_models) for number, entry in enumerate(entries, 1)]
    if repeated := [name for name, count in Counter(system.name for system in systems).items() if count > 1]:
        raise InputError(f"Two systems are named {repeated[0]!r}. Give each once, or each its own name.")
    return Evaluation(
        data=data,
        systems=systems,
        scorers=Scorers.read(part(Scorers.model_fields), "the settings"),
        comparison=Comparison.read(part(Comparison.model_fields), "the settings"),
    )


def read_shared_data_settings(flags: Mapping[str, Any], config: Path | None) -> DataSettings:
    """What the top of a YAML file and the flags say of every data set."""
    top = _top_level(flags, config)
    shared = {key: top[key] for key in _DATA_DEFAULTS if key in top}
    return DataSettings.read(shared | {"path": ""}, "the settings")


def _top_level(flags: Mapping[str, Any], config: Path | None) -> dict[str, Any]:
    given = {key: value for key, value in flags.items() if value is not None}
    return (read_yaml(config) if config else {}) | given


def _entries(top: Mapping[str, Any], key: str, short_for: str) -> list[dict[str, Any]]:
    entries = top.get(key) or []
    entries = [entries] if isinstance(entries, str) else entries
    if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
        raise InputError(f"{key} must be a list, with a dash before each entry.")
    return [{short_for: entry} if isinstance(entry, str) else entry for entry in entries]


def _system(entry: dict[str, Any], number: int, several_models: bool) -> System:
    if "model" not in entry:
        raise InputError(f"System {number} has no model. Give --model, or a model in the YAML file.")
    name = str(entry.get("method", "plain"))
    if isinstance(entry.get("merge"), dict):
        name = f"{entry['merge'].get('method')} merge" + ("" if name == "plain" else f", {name}")
    if several_models:
        name = f"{Path(str(entry['model'])).name} {name}"
    loading = _take(entry, LOADING_KEYS, read_engine_config)
    options = _take(entry, OPTION_KEYS, read_options)
    derived = {"loading": loading, "options": options, "released_method": None}
    return System.read({"name": name} | entry | derived, f"system {number}")


def _take(
    entry: dict[str, Any], keys: Sequence[str], read: Callable[[dict[str, Any]], Any]
) -> dict[str, Any]:
    """Removes `keys` from `entry`, and returns those that were set, with the values that `read` checked."""
    given = {key: entry.pop(key) for key in keys if key in entry}
    checked = read(given)
    return {key: getattr(checked, key) for key, value in given.items() if value is not None}
