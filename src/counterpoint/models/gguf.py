"""Finds a GGUF model's files, on disk or on the hub. Nothing here needs llama.cpp."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub

from counterpoint.errors import InputError, first_line

MAGIC = b"GGUF"
DEFAULT_QUANTISATION = "Q4_K_M"

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w.-]+)|(\w[\w.-]*/[\w.-]+-gguf)", re.IGNORECASE)
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_QUANTISATION = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F\d\d|MXFP4\w*))$", re.IGNORECASE)


def is_gguf(name: object) -> bool:
    """Return whether this names a GGUF model: a file, or `OWNER/NAME-GGUF:Q4_K_M` on the hub."""
    if not isinstance(name, str | os.PathLike):
        return False
    text = os.fspath(name)
    path = Path(text).expanduser()
    if path.is_dir():
        return False
    # Some programs store a GGUF file under its hash, with no suffix.
    if path.suffix.lower() == ".gguf" or (path.is_file() and _starts_as_gguf(path)):
        return True
    return bool(_HUB_NAME.fullmatch(text))


def locate_gguf(name: str | os.PathLike[str]) -> str:
    """Return a GGUF file's absolute path, or else the hub name as it is. A missing file is refused."""
    text = os.fspath(name)
    path = Path(text).expanduser()
    if path.is_file():
        # Only the folder is resolved: the hub's cache links each part to a file with another name.
        return str(path.parent.resolve() / path.name)
    if path.suffix.lower() == ".gguf":
        raise InputError(f"There is no file {text!r}. Check the path, or give a hub name: OWNER/NAME:Q4_K_M.")
    return text


def gguf_files(name: str, revision: str | None) -> list[Path]:
    """Return the model's file, or all parts of a split one in order, downloaded if need be."""
    path = Path(locate_gguf(name))
    if not path.is_file():
        return _download(name, revision)
    if revision:
        raise InputError(f"{name} is a file, so it has no revisions. Leave out the revision.")
    files = [path.with_name(part) for part in _parts(path.name)]
    for file in files:
        if not file.is_file():
            raise InputError(f"{name} is split into {len(files)} files, and {file.name} is not beside it.")
        if not _starts_as_gguf(file):
            raise InputError(
                f"{file} is not a GGUF file: it does not begin with the letters GGUF. If its download "
                "failed, or it is a Git LFS pointer, download it again."
            )
    return files


def _starts_as_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _parts(file: str) -> list[str]:
    """The names of all parts of the model that this file belongs to."""
    part = _PART.fullmatch(file)
    if part is None:
        return [file]
    count = max(int(part["count"]), 1)
    return [f"{part['stem']}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _download(name: str, revision: str | None) -> list[Path]:
    repository, _, wanted = name.partition(":")
    try:
        first = _find_on_hub(repository, revision, wanted or DEFAULT_QUANTISATION)
        return [
            Path(huggingface_hub.hf_hub_download(repository, part, revision=revision))
            for part in _parts(first)
        ]
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its own errors, and those of its HTTP library
        raise InputError(
            f"Cannot download the model {name}: {first_line(error)}\nCheck the name, the revision, your "
            "connection and your disk space. A gated model needs `hf auth login`."
        ) from error


def _find_on_hub(repository: str, revision: str | None, wanted: str) -> str:
    """Where the hub cannot be reached, it looks among the files that were downloaded before."""
    try:
        files = huggingface_hub.list_repo_files(repository, revision=revision)
    except Exception as unreachable:
        try:
            folder = huggingface_hub.snapshot_download(
                repository, revision=revision, local_files_only=True, ignore_patterns="*"
            )
            files = [file.relative_to(folder).as_posix() for file in Path(folder).rglob("*.gguf")]
            return _choose(repository, files, wanted)
        except (OSError, InputError):
            raise unreachable from None
    return _choose(repository, files, wanted)


def _choose(repository: str, files: Iterable[str], wanted: str) -> str:
    """The one model that has the wanted quantisation or name. Of a split model, its first part."""
    models: dict[str, str] = {}  # by name, without the suffix and the part's number
    for file in sorted(files):
        if file.endswith(".gguf") and "mmproj" not in file.lower():  # that is an image encoder
            part = _PART.fullmatch(file)
            models.setdefault(part["stem"] if part else file.removesuffix(".gguf"), file)
    tags = {stem: _tag(stem) for stem in models}
    asked = wanted.lower()
    found = [stem for stem, tag in tags.items() if asked in (tag.lower(), Path(stem).name.lower())]
    if len(found) == 1:
        return models[found[0]]
    if found:
        names = ", ".join(Path(stem).name for stem in found)
        raise InputError(f"{repository} has several {wanted} models. Put one name after the colon: {names}.")
    offered = ", ".join(sorted(set(tags.values()))) or "no GGUF files"
    raise InputError(f"{repository} has no {wanted} model. It has: {offered}.")


def _tag(stem: str) -> str:
    quantisation = _QUANTISATION.search(stem)
    return quantisation[1] if quantisation else Path(stem).name
