"""What an evaluation compares, on what, and by which measures. Flags and YAML both end up here."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from counterpoint.datasets.source import Reading
from counterpoint.errors import InputError, invalid_value
from counterpoint.options import DecodingOptions, read_options
from counterpoint.text_files import open_text

S = TypeVar("S", bound="Settings")
TaskName = Literal["qa", "summary", "choice", "likelihood", "open", "long"]
AnswerStyle = Literal["index", "number", "letter", "text"]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

# YAML would read these keys' values as numbers, dates or truth values: 1.10 as 1.1, 007 as 7, no as false.
_TEXT_KEYS = (
    "name", "model", "revision", "base", "baseline", "also_against", "path", "data", "sheet", "subset",
    "split", "columns", "group_by", "conflicting", "agreeing", "topic", "stop", "rubric", "judge_model",
    "encoding",
)  # fmt: skip
_EXPLANATIONS = ("trace", "trace_top", "logprobs", "cite", "cite_threshold")
OPTION_KEYS = tuple(name for name in DecodingOptions.model_fields if name not in _EXPLANATIONS)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def read(cls: type[S], given: Mapping[str, Any], where: str) -> S:
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            if problem["type"] == "missing":
                raise InputError(f"{where} needs a {name}.") from None
            if problem["type"] == "extra_forbidden":
                known = ", ".join(key for key in cls.model_fields if key not in ("loading", "options"))
                raise InputError(f"{where} has an unknown key {name!r}. Its own keys are: {known}.") from None
            raise invalid_value(f"In {where}, {name}", problem["input"], error) from None


class Prompting(Settings):
    """A data set has these, and a system's own win."""

    template: str | None = None
    topic: str | None = None
    chat: bool | None = None
    no_context: bool | None = None


class DataSettings(Prompting):
    path: str
    name: str | None = None
    task: TaskName | None = None
    limit: int | None = Field(default=None, ge=1)
    skip: int = Field(default=0, ge=0)
    shuffle: bool = False
    text_chars: int | None = Field(default=None, ge=1)
    measures: Names | None = None
    examples: str | None = None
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
        return Reading(**self.model_dump(include=set(Reading.__dataclass_fields__)))


class Loading(Settings):
    """Typed, because `LLM` would take the text "false" for true."""

    revision: str | None = None
    dtype: str | None = None
    device: str | int | None = None
    device_map: str | dict[str, Any] | None = None
    max_model_len: int | None = None
    kv_memory: int | str | None = None
    trust_remote_code: bool | None = None
    runner: str | None = None
    quantization: str | None = None
    speculation: bool | None = None
    max_batch: int | None = None
    backend: str | None = None
    engine_args: dict[str, Any] | None = None


LOADING_KEYS = tuple(Loading.model_fields)


class Merge(Settings):
    """The system's model merged with its base, by mergekit."""

    method: str
    base: str
    weight: float = Field(default=0.5, gt=0, le=1)
    parameters: dict[str, float | bool] = Field(default_factory=dict)


class System(Prompting):
    name: str
    model: str
    method: str = "plain"
    merge: Merge | None = None
    mask_floor: float | None = Field(default=None, le=0)
    loading: dict[str, Any] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)


class Scorers(Settings):
    bertscore_model: str = "FacebookAI/roberta-large"
    bertscore_layer: int | None = Field(default=None, ge=0)
    entailment_model: str = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    mauve_model: str = "openai-community/gpt2-large"
    judge_url: str | None = None
    judge_model: str | None = None
    judge_schema: bool = False
    judge_workers: int = Field(default=4, ge=1, le=256)
    rubric: str = (
        "Prefer the answer that is more factually correct, then the one that is more complete and clear."
    )
    metrics: Names = Field(default_factory=list)


class Comparison(Settings):
    baseline: str | None = None
    also_against: Names = Field(default_factory=list)
    group_by: Names = Field(default_factory=list)
    conflicting: str | None = None
    agreeing: str | None = None
    method_files: Names = Field(default_factory=list)
    together: bool = False


class Evaluation(Settings):
    data: list[DataSettings]
    systems: list[System]
    scorers: Scorers
    comparison: Comparison


_SYSTEM_DEFAULTS = ("model", "mask_floor", *LOADING_KEYS, *OPTION_KEYS)
_DATA_DEFAULTS = tuple(name for name in DataSettings.model_fields if name not in ("path", "name"))


def read_evaluation(flags: Mapping[str, Any], config: Path | None = None) -> Evaluation:
    """`flags` has the keys of a YAML file's top level, and wins over `config`. `None` means not given."""
    top = (read_yaml(config) if config else {}) | {
        key: value for key, value in flags.items() if value is not None
    }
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

    data = [
        DataSettings.read(part(_DATA_DEFAULTS) | entry, f"data set {number}")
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
    given = {key: value for key, value in flags.items() if value is not None}
    top = (read_yaml(config) if config else {}) | given
    return DataSettings.read(
        {key: top[key] for key in _DATA_DEFAULTS if key in top} | {"path": ""}, "the settings"
    )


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
    loading = {key: value for key in LOADING_KEYS if (value := entry.pop(key, None)) is not None}
    options = {key: value for key in OPTION_KEYS if (value := entry.pop(key, None)) is not None}
    loading = Loading.read(loading, f"system {number}").model_dump(exclude_none=True)
    checked = read_options(options)
    options = {key: getattr(checked, key) for key in options}
    return System.read({"name": name} | entry | {"loading": loading, "options": options}, f"system {number}")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys may be written as flags are. One that is repeated would otherwise replace the first unseen."""
        written = Counter(str(key.value).lower().replace("-", "_") for key, _ in node.value)
        if repeated := [key for key, count in written.items() if count > 1]:
            raise yaml.MarkedYAMLError(
                problem=f"the key {repeated[0]} is repeated", problem_mark=node.start_mark
            )
        for key, value in node.value:
            if (name := str(key.value).lower().replace("-", "_")) in _TEXT_KEYS:
                _keep_as_typed(value, is_columns=name == "columns")
        return super().construct_mapping(node, deep)


def _keep_as_typed(node: yaml.Node, *, is_columns: bool) -> None:
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if is_columns and isinstance(node, yaml.MappingNode):
        parts = [value for _, value in node.value]
    for part in parts:
        unset = part.tag.endswith(":null") and (part is node or not is_columns)
        if isinstance(part, yaml.ScalarNode) and not unset:
            part.tag = _Loader.DEFAULT_SCALAR_TAG


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with open_text(path.expanduser(), "utf-8") as file:
            document = yaml.load(file, _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except InputError:
        raise InputError(f"{path} is not UTF-8 text. Save it in UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    document = {"systems": document} if isinstance(document, list) else document
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys such as systems: and data:.")
    top = _flag_keys(document)
    for key in ("data", "systems"):
        if isinstance(top.get(key), list):
            top[key] = [_flag_keys(entry) if isinstance(entry, dict) else entry for entry in top[key]]
    return top


def _flag_keys(entry: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).lower().replace("-", "_"): value for key, value in entry.items() if value is not None}
