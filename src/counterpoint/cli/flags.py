"""Flags that several commands take, in groups."""

import functools
import inspect
from collections.abc import Callable, Set
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import typer
from pydantic import BaseModel

from counterpoint.cli.derived_flags import flag_for, read_flag
from counterpoint.cli.reading import read_pairs
from counterpoint.config import EngineConfig
from counterpoint.errors import InputError
from counterpoint.options import (
    ABSTAIN_THRESHOLD,
    CHECKER_OPTIONS,
    CITE_THRESHOLD,
    EXPLAINING_OPTIONS,
    DecodingOptions,
)

if TYPE_CHECKING:
    from counterpoint.batch.cluster import Cluster

# Arguments of `LLM` that no command needs.
PYTHON_ONLY = frozenset({"max_step_tokens", "compact_weights", "prefix_memory", "output_memory"})


def panel(title: str) -> Callable[..., Any]:
    """Returns a maker of flags that `--help` lists under this title. It takes a help text, then any names."""
    return lambda help, *names, **settings: typer.Option(*names, help=help, rich_help_panel=title, **settings)


model_flag, prompt_flag, cite_flag, check_flag, file_flag, ray_flag = map(
    panel, ("Model", "Prompt", "Citations", "Checking", "Reading files", "Ray")
)

Model = Annotated[str, typer.Option(help="A hub id, a folder or a GGUF file.")]
MethodSpec = Annotated[
    str | None, typer.Option(help="Such as cad:alpha=0.5. By default auto with a context, else plain.")
]
MethodFiles = Annotated[
    list[Path] | None, typer.Option("--method-file", help="A Python file with your own method. Repeatable.")
]
ContextTexts = Annotated[list[str] | None, prompt_flag("A document to answer from. Repeatable.")]
ContextFiles = Annotated[
    list[Path] | None, prompt_flag("A file or a folder to answer from: text, PDF, Word or HTML. Repeatable.")
]
ContextEncoding = Annotated[str, prompt_flag("The encoding of the context files.")]
SystemText = Annotated[str | None, prompt_flag("A system message, for a chat model.")]
Dtype = Annotated[str | None, model_flag(EngineConfig.model_fields["dtype"].description)]
Device = Annotated[str | None, model_flag(EngineConfig.model_fields["device"].description)]
TrustRemoteCode = Annotated[
    bool | None, model_flag(EngineConfig.model_fields["trust_remote_code"].description, "--trust-remote-code")
]


@dataclass
class Group:
    """Flags that a command takes together. Each field of the dataclass is one flag."""

    @classmethod
    def flags(cls) -> list[inspect.Parameter]:
        """The group's flags, as the parameters that Typer reads."""
        keyword = inspect.Parameter.KEYWORD_ONLY
        return [
            inspect.Parameter(field.name, keyword, default=field.default, annotation=field.type)
            for field in fields(cls)
        ]

    def given(self) -> dict[str, Any]:
        """The flags that the user set, by their names in Python."""
        return {name: value for name, value in vars(self).items() if value is not None}


class DerivedGroup(Group):
    """A group with a flag for each field of a pydantic model, apart from those that are `left_out`."""

    model: ClassVar[type[BaseModel]]
    panel: ClassVar[str]
    left_out: ClassVar[Set[str]]

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    @classmethod
    def flags(cls) -> list[inspect.Parameter]:
        """A flag for each of the model's fields."""
        model_fields = cls.model.model_fields.items()
        return [flag_for(name, field, cls.panel) for name, field in model_fields if name not in cls.left_out]

    def given(self) -> dict[str, Any]:
        """The flags that the user set, with JSON objects parsed."""
        model_fields = self.model.model_fields
        return {
            name: value if name in self.left_out else read_flag(name, model_fields[name], value)
            for name, value in super().given().items()
        }


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the flags of each `Group` parameter, and hands the command the filled group."""
    flags: list[inspect.Parameter] = []
    groups: dict[str, type[Group]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Group):
            groups[name] = parameter.annotation
        else:
            flags.append(parameter)
    members = {name: group.flags() for name, group in groups.items()}
    for group_flags in members.values():
        flags += group_flags

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        filled = {}
        for name, group in groups.items():
            filled[name] = group(**{flag.name: values.pop(flag.name) for flag in members[name]})
        command(**values, **filled)

    gathered.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    gathered.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return gathered


class Loading(DerivedGroup):
    """How a model is loaded, for a command that runs it on the default backend."""

    model = EngineConfig
    panel = "Model"
    left_out = PYTHON_ONLY | {"backend", "engine_args", "max_batch"}


class BackendLoading(Loading):
    """The same, with a choice of backend."""

    left_out = Loading.left_out - {"backend"}

    @classmethod
    def flags(cls) -> list[inspect.Parameter]:
        """The derived flags, and `--engine-arg`, which takes one pair at a time."""
        help = "NAME=VALUE for vLLM, such as tensor_parallel_size=2. Repeatable."
        pairs = Annotated[list[str] | None, model_flag(help, "--engine-arg")]
        engine_args = inspect.Parameter(
            "engine_args", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=pairs
        )
        return [*super().flags(), engine_args]

    def given(self) -> dict[str, Any]:
        """The flags that the user set, with the `--engine-arg` pairs as one mapping."""
        given = super().given()
        if "engine_args" in given:
            given["engine_args"] = read_pairs("--engine-arg", given["engine_args"])
        return given


class BatchLoading(BackendLoading):
    """The same, for a command that runs many requests at once."""

    left_out = BackendLoading.left_out - {"max_batch"}


class Decoding(DerivedGroup):
    """The decoding options, apart from those that add to the result, which not every command can show."""

    model = DecodingOptions
    panel = "Decoding"
    left_out = frozenset({*EXPLAINING_OPTIONS, *CHECKER_OPTIONS, "check", "abstain"})


class Checkers(DerivedGroup):
    """What answers are checked with."""

    model = DecodingOptions
    panel = "Checking"
    left_out = DecodingOptions.model_fields.keys() - CHECKER_OPTIONS


@dataclass
class Checking(Group):
    """Whether to check an answer, and whether to decline. The last two flags give the option `abstain`."""

    check: Annotated[
        bool | None, check_flag(DecodingOptions.model_fields["check"].description, "--check")
    ] = None
    abstain: Annotated[
        bool | None, check_flag("Decline unless the documents answer the question.", "--abstain")
    ] = None
    abstain_below: Annotated[
        float | None, check_flag(f"Decline below this probability that they do. Default {ABSTAIN_THRESHOLD}.")
    ] = None

    def given(self) -> dict[str, Any]:
        """The options `check` and `abstain`, if they are set."""
        given = super().given()
        if "abstain_below" in given:
            given["abstain"] = given.pop("abstain_below")
        return given


@dataclass
class Ray(Group):
    """Whether to spread a run over a Ray cluster, and how."""

    ray_address: Annotated[str | None, ray_flag("Spread the rows over this cluster: HOST:PORT, or auto.")] = (
        None
    )
    workers: Annotated[int | None, ray_flag("How many engines to run. By default as many as fit.", min=1)] = (
        None
    )
    worker_cpus: Annotated[
        float | None, ray_flag("CPUs for each. By default 1 with GPUs, else a node's.", min=0.01)
    ] = None
    worker_gpus: Annotated[
        float | None, ray_flag("GPUs for each. By default the tensor-parallel size.", min=0)
    ] = None

    def cluster(self) -> "Cluster | None":
        """Connects to the cluster, if one is named."""
        if self.ray_address is None:
            if self.given():
                raise InputError(
                    "--workers, --worker-cpus and --worker-gpus need a cluster. Give --ray-address."
                )
            return None
        from counterpoint.batch.cluster import Cluster

        cluster = Cluster(self.ray_address.strip(), self.workers, self.worker_cpus, self.worker_gpus)
        cluster.connect()
        return cluster


@dataclass
class Wording(Group):
    """How a question becomes a prompt."""

    template: Annotated[
        str | None, prompt_flag("qa, summary, summary-short, summary-topic, or your own text with {context}.")
    ] = None
    topic: Annotated[str | None, prompt_flag("The topic, for summary-topic.")] = None
    chat: Annotated[bool | None, prompt_flag("Whether to use the chat template.", "--chat/--no-chat")] = None


@dataclass
class Citing(Group):
    """Citations. `--cite` and `--cite-by` together give the option `cite`."""

    cite: Annotated[bool | None, cite_flag("Say which sources each sentence depends on.", "--cite")] = None
    cite_by: Annotated[
        Literal["document", "sentence"] | None, cite_flag("What counts as a source. Default document.")
    ] = None
    cite_threshold: Annotated[
        float | None, cite_flag(f"The least dependence to cite, in nats. Default {CITE_THRESHOLD:g}.")
    ] = None

    def given(self) -> dict[str, Any]:
        """The options `cite` and `cite_threshold`, if any of these flags is set."""
        given = super().given()
        return given and {"cite": self.cite_by or "document", "cite_threshold": self.cite_threshold}


ContextBetween = Annotated[
    list[str] | None,
    file_flag("Delimiters around the context in a prompt, as '<docs>...</docs>'. Repeatable."),
]
AnswerIs = Annotated[
    Literal["index", "number", "letter", "text"] | None,
    file_flag("How the right choice is written: an index counts from 0, and a number from 1."),
]


@dataclass
class Files(Group):
    """How a file of rows is read."""

    columns: Annotated[
        list[str] | None, file_flag("FIELD=COLUMN, such as question=Frage. Repeatable.", "--column")
    ] = None
    encoding: Annotated[str | None, file_flag("The encoding of the file of rows. Default utf-8.")] = None
    sheet: Annotated[str | None, file_flag("The sheet of a workbook.")] = None
    subset: Annotated[str | None, file_flag("The subset of a Hugging Face data set.")] = None
    split: Annotated[str | None, file_flag("The split of a Hugging Face data set.")] = None
    list_separator: Annotated[
        str | None, file_flag("What parts answers or choices in one cell. Default | in CSV and xlsx.")
    ] = None
    context_between: ContextBetween = None

    def given(self) -> dict[str, Any]:
        """The flags that the user set, with the `--column` pairs as one mapping."""
        given = super().given()
        if self.columns:
            pairs = [text.partition("=") for text in self.columns]
            wrong = [field for field, equals, _ in pairs if not equals]
            if wrong:
                raise InputError(f"--column takes FIELD=COLUMN, such as question=Frage, not {wrong[0]!r}.")
            given["columns"] = {
                field.strip().lower().replace("-", "_"): name.strip() for field, _, name in pairs
            }
        if self.list_separator:
            given["list_separator"] = self.list_separator.replace("\\n", "\n")
        return given
