"""Flags that several commands take, in groups."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from counterpoint.cli.reading import read_json_object, read_pairs
from counterpoint.errors import InputError
from counterpoint.options import CITE_THRESHOLD

if TYPE_CHECKING:
    from counterpoint.batch.cluster import Cluster


def panel(title: str) -> Callable[..., Any]:
    return lambda help, *names, **settings: typer.Option(*names, help=help, rich_help_panel=title, **settings)


model_flag, prompt_flag, decoding_flag, cite_flag, file_flag, ray_flag = map(
    panel, ("Model", "Prompt", "Decoding", "Citations", "Reading files", "Ray")
)

Model = Annotated[str, typer.Option(help="A hub id or a folder.")]
MethodSpec = Annotated[
    str | None, typer.Option(help="Such as cad:alpha=0.5. By default adacad with a context, else plain.")
]
MethodFiles = Annotated[
    list[Path] | None, typer.Option("--method-file", help="A Python file with your own method. Repeatable.")
]
Dtype = Annotated[
    str | None,
    model_flag("float32, bfloat16 or float16. By default float32 on a CPU, else the checkpoint's."),
]
Device = Annotated[str | None, model_flag("cpu, cuda, cuda:1, mps... By default the accelerator, if any.")]
TrustRemoteCode = Annotated[
    bool | None, model_flag("Run code that comes with the model.", "--trust-remote-code")
]


@dataclass
class Group:
    def given(self) -> dict[str, Any]:
        """The flags that the user set, by their names in Python."""
        return {name: value for name, value in vars(self).items() if value is not None}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of a `Group` parameter as a flag, and hands the command the group."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: own.annotation
        for name, own in parameters.items()
        if isinstance(own.annotation, type) and issubclass(own.annotation, Group)
    }

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        made = {
            name: kind(**{own.name: values.pop(own.name) for own in fields(kind)})
            for name, kind in groups.items()
        }
        command(**values, **made)

    flat = [own for name, own in parameters.items() if name not in groups] + [
        inspect.Parameter(own.name, inspect.Parameter.KEYWORD_ONLY, default=own.default, annotation=own.type)
        for kind in groups.values()
        for own in fields(kind)
    ]
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {own.name: own.annotation for own in flat}
    return gathered


@dataclass
class Loading(Group):
    revision: Annotated[str | None, model_flag("A branch, tag or commit of the model.")] = None
    dtype: Dtype = None
    device: Device = None
    device_map: Annotated[
        str | None, model_flag("Spread the model over devices: auto, or a JSON object.")
    ] = None
    max_model_len: Annotated[int | None, model_flag("Use a smaller window than the model's, in tokens.")] = (
        None
    )
    kv_memory: Annotated[
        str | None, model_flag("The KV cache's budget, such as 4GB. By default from free memory.")
    ] = None
    trust_remote_code: TrustRemoteCode = None
    runner: Annotated[
        Literal["auto", "packed", "stock", "paged"] | None, model_flag("Which runner to use. Default auto.")
    ] = None
    quantization: Annotated[
        Literal["int8"] | None, model_flag("Round the weights, on a CPU. Changes some tokens.")
    ] = None
    speculation: Annotated[
        bool | None,
        model_flag(
            "Draft tokens ahead, as by default. Changes no token in float32.",
            "--speculation/--no-speculation",
        ),
    ] = None

    def given(self) -> dict[str, Any]:
        given = super().given()
        if self.device_map and self.device_map.lstrip().startswith("{"):
            given["device_map"] = read_json_object("--device-map", self.device_map)
        return given


@dataclass
class BackendLoading(Loading):
    backend: Annotated[
        Literal["counterpoint", "vllm"] | None, model_flag("What runs the model. Default counterpoint.")
    ] = None
    engine_args: Annotated[
        list[str] | None,
        model_flag("NAME=VALUE for vLLM, such as tensor_parallel_size=2. Repeatable.", "--engine-arg"),
    ] = None

    def given(self) -> dict[str, Any]:
        return super().given() | (
            {"engine_args": read_pairs("--engine-arg", self.engine_args)} if self.engine_args else {}
        )


@dataclass
class Ray(Group):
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
class BatchLoading(BackendLoading):
    max_batch: Annotated[int | None, model_flag("How many requests run at once. Default 64.")] = None


@dataclass
class Wording(Group):
    template: Annotated[
        str | None, prompt_flag("qa, summary, summary-short, summary-topic, or your own text with {context}.")
    ] = None
    topic: Annotated[str | None, prompt_flag("The topic, for summary-topic.")] = None
    chat: Annotated[bool | None, prompt_flag("Whether to use the chat template.", "--chat/--no-chat")] = None


@dataclass
class Citing(Group):
    cite: Annotated[bool | None, cite_flag("Say which sources each sentence depends on.", "--cite")] = None
    cite_by: Annotated[
        Literal["document", "sentence"] | None, cite_flag("What counts as a source. Default document.")
    ] = None
    cite_threshold: Annotated[
        float | None, cite_flag(f"The least dependence to cite, in nats. Default {CITE_THRESHOLD:g}.")
    ] = None

    def given(self) -> dict[str, Any]:
        given = super().given()
        return given and {"cite": self.cite_by or "document", "cite_threshold": self.cite_threshold}


@dataclass
class Decoding(Group):
    chat_template_kwargs: Annotated[str | None, prompt_flag("A JSON object for the chat template.")] = None
    truncate: Annotated[
        bool | None, prompt_flag("Cut the end of a context that does not fit.", "--truncate")
    ] = None
    max_tokens: Annotated[
        int | None,
        decoding_flag(
            "The most tokens to write. By default a chat answer runs to its end, and other text to 256."
        ),
    ] = None
    min_tokens: Annotated[int | None, decoding_flag("Do not stop before this many tokens.")] = None
    temperature: Annotated[float | None, decoding_flag("Above 0 samples. Default 0, greedy.")] = None
    top_k: Annotated[int | None, decoding_flag("Sample among this many best tokens.")] = None
    top_p: Annotated[float | None, decoding_flag("Sample within this much probability.")] = None
    min_p: Annotated[float | None, decoding_flag("Sample above this share of the best probability.")] = None
    repetition_penalty: Annotated[float | None, decoding_flag("Above 1 discourages tokens already seen.")] = (
        None
    )
    presence_penalty: Annotated[float | None, decoding_flag("Taken from tokens already written.")] = None
    frequency_penalty: Annotated[float | None, decoding_flag("The same, for each time written.")] = None
    logit_bias: Annotated[str | None, decoding_flag("A JSON object of token ids and biases.")] = None
    response_format: Annotated[str | None, decoding_flag("OpenAI's JSON object of that name.")] = None
    seed: Annotated[int | None, decoding_flag("Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, decoding_flag("Stop before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, decoding_flag("Stop at this token id. Repeatable.")] = None
    first_line: Annotated[
        bool | None, decoding_flag("Stop after the first line that has text.", "--first-line")
    ] = None
    beams: Annotated[int | None, decoding_flag("Search with this many beams.")] = None
    length_penalty: Annotated[float | None, decoding_flag("Rank beams by score / length ** this.")] = None
    ignore_eos: Annotated[bool | None, decoding_flag("Treat EOS as an ordinary token.", "--ignore-eos")] = (
        None
    )

    def given(self) -> dict[str, Any]:
        given = super().given()
        for name in given.keys() & {"chat_template_kwargs", "logit_bias", "response_format"}:
            given[name] = read_json_object(f"--{name.replace('_', '-')}", given[name])
        return given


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
        given = super().given()
        if self.columns:
            pairs = [text.partition("=") for text in self.columns]
            if wrong := [field for field, equals, _ in pairs if not equals]:
                raise InputError(f"--column takes FIELD=COLUMN, such as question=Frage, not {wrong[0]!r}.")
            given["columns"] = {
                field.strip().lower().replace("-", "_"): name.strip() for field, _, name in pairs
            }
        if self.list_separator:
            given["list_separator"] = self.list_separator.replace("\\n", "\n")
        return given
