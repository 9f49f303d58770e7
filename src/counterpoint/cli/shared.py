"""Flags that several commands take."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from counterpoint.errors import InputError

MAX_FILE_BYTES = 64 * 2**20


def model_flag(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Model", **settings)


Revision = Annotated[str | None, model_flag("A branch, tag or commit of the model.")]
Dtype = Annotated[
    str | None,
    model_flag("float32, bfloat16 or float16. By default float32 on a CPU, else the checkpoint's."),
]
Device = Annotated[str | None, model_flag("cpu, cuda, cuda:1, mps... By default the accelerator, if any.")]
DeviceMap = Annotated[str | None, model_flag("Spread the model over devices: auto, or a JSON object.")]
MaxModelLen = Annotated[int | None, model_flag("Use a smaller window than the model's, in tokens.")]
KVMemory = Annotated[
    str | None, model_flag("The KV cache's budget, such as 4GB. By default from free memory.")
]
TrustRemoteCode = Annotated[bool, model_flag("Run code that comes with the model.", "--trust-remote-code")]
Runner = Annotated[Literal["auto", "packed", "stock", "paged"], model_flag("Which runner to use.")]
Quantization = Annotated[
    Literal["int8"] | None, model_flag("Round the weights, on a CPU. Changes some tokens.")
]
Speculation = Annotated[bool, model_flag("Draft tokens ahead. Changes no token in float32.")]
MethodFiles = Annotated[
    list[Path] | None, typer.Option("--method-file", help="A Python file with your own method. Repeatable.")
]


def read_text(path: Path, encoding: str) -> str:
    """A text file, less what editors add unseen and a tokenizer would read."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Give a part of it.")
        text = data.decode(encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except LookupError:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-16 or cp1252.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{path} is not {encoding} text. Save it as plain text in UTF-8, or name its encoding with "
            "--encoding, such as utf-16 or cp1252."
        )
    lines = text.removeprefix("\ufeff").replace("\xa0", " ").splitlines()
    return "\n".join(line.rstrip() for line in lines).strip()


def read_json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"""{flag} takes a JSON object, such as '{{"key": false}}', not {text!r}.""")
    return value


def read_device_map(text: str | None) -> str | dict[str, Any] | None:
    return read_json_object("--device-map", text) if text and text.lstrip().startswith("{") else text
