"""Fingerprints of all that decides an answer, taken without loading a model."""

import ast
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from counterpoint.checking.probe import Probe
from counterpoint.datasets.output import json_line
from counterpoint.methods import Method
from counterpoint.methods.base import AdapterFolder, ExtractedFrom
from counterpoint.methods.combined import parts_of
from counterpoint.models.gguf import gguf_files, is_gguf
from counterpoint.models.hub import find_file, locate, read_config
from counterpoint.models.loading import LoadSettings
from counterpoint.models.peft_folder import peft_base
from counterpoint.planning.checks import outline_branches

_MODEL_FILE = re.compile(
    r".*(\.safetensors|\.bin|\.model|\.jinja|config\.json)|(tokenizer|vocab|merges|.*_tokens).*"
)
# The other arguments of `LLM` change how an answer is computed, and not what it is.
_DECIDING_ARGUMENTS = ("dtype", "max_model_len", "quantization")
_DECIDING_ENGINE_ARGUMENTS = ("quantization", "kv_cache_dtype", "hf_overrides", "load_format", "tokenizer")


def digest(value: object) -> str:
    """Return 16 hex digits that stand for a JSON-like value. Stored files are keyed on them."""
    return hashlib.sha256(json_line(value)).hexdigest()[:16]


def model_identity(model: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights' fingerprint, with those `arguments` of `LLM` that can change an answer."""
    settings = LoadSettings(
        arguments.get("revision"), trust_remote_code=bool(arguments.get("trust_remote_code"))
    )
    deciding = {name: arguments.get(name) for name in _DECIDING_ARGUMENTS}
    engine = arguments.get("engine_args", {})
    deciding |= {f"vllm {name}": engine[name] for name in _DECIDING_ENGINE_ARGUMENTS if name in engine}
    return {"weights": weights_identity(model, settings), **deciding}


def weights_identity(model: str, settings: LoadSettings | None = None) -> str:
    """Return a hub model's commit, or a digest of a folder's or a GGUF model's files, wherever they are."""
    settings = settings or LoadSettings()
    if is_gguf(model):
        return digest([_content_digest(file) for file in gguf_files(model, settings.revision)])
    name = locate(model)
    base = peft_base(name, settings.revision)
    if Path(name).is_dir():
        weights = _folder_digest(Path(name))
    else:
        config = find_file(name, "adapter_config.json" if base else "config.json", settings.revision)
        if config is None:
            read_config(name, settings.revision, settings.trust_remote_code)  # raises, with the cause
        weights = config.parent.name if config else name
    if base is None:
        return weights
    return digest([weights, weights_identity(base.name, LoadSettings(base.revision))])


def method_identity(method: Method) -> dict[str, Any]:
    """Return a method's spec, with fingerprints of the models, adapters and user's code that it uses."""
    uses = []
    for branch in outline_branches(method):
        other = branch.adapter.base if isinstance(branch.adapter, ExtractedFrom) else branch.model
        if other:
            uses.append(weights_identity(other))
        if isinstance(branch.adapter, AdapterFolder):
            uses.append(_folder_digest(Path(branch.adapter.path).expanduser()))
    classes = [kind for part in parts_of(method) for kind in type(part).__mro__ if issubclass(kind, Method)]
    code = [source_digest(kind) for kind in classes if not kind.__module__.startswith("counterpoint.")]
    return {"spec": str(method), "uses": uses, "code": code}


def checkers_identity(options: Mapping[str, Any]) -> dict[str, str]:
    """Return fingerprints of the probe and the verifier that these decoding options name, if any."""
    found = {}
    if options.get("probe"):
        found["probe"] = digest(Probe.load(Path(options["probe"]).expanduser()).model_dump())
    if options.get("verifier"):
        found["verifier"] = weights_identity(options["verifier"])
    return found


def source_digest(definition: Any) -> str:
    """Digest the file around a class or function, less comments and the methods that it does not use."""
    module = sys.modules[definition.__module__]
    try:
        source = getattr(module, "__source__", None) or Path(inspect.getfile(module)).read_bytes()
    except (OSError, TypeError):
        # A notebook has no file, so the compiled functions stand in for it.
        members = vars(definition).values() if isinstance(definition, type) else [definition]
        codes = [member.__code__ for member in members if inspect.isfunction(member)]
        return digest([(code.co_code.hex(), code.co_names, repr(code.co_consts)) for code in codes])
    tree = ast.parse(source)
    named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | {definition.__name__}
    methods = {
        name for name, value in vars(module).items() if isinstance(value, type) and issubclass(value, Method)
    }
    kept = (node for node in tree.body if getattr(node, "name", None) not in methods - named)
    return digest([ast.unparse(node) for node in kept])


def _folder_digest(folder: Path) -> str:
    files = sorted(path for path in folder.glob("*") if _MODEL_FILE.fullmatch(path.name) and path.is_file())
    if _has_template_only_in_json(folder):
        files.append(folder / "chat_template.json")
    return digest([(path.name, _content_digest(path)) for path in files])


def _has_template_only_in_json(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    if not (folder / "chat_template.json").is_file() or (folder / "chat_template.jinja").exists():
        return False
    return not (config.is_file() and re.search(rb'"chat_template":\s*["[]', config.read_bytes()))


def _content_digest(path: Path) -> str:
    return _file_digest(path, path.stat().st_mtime_ns, path.stat().st_size)


@functools.cache
def _file_digest(path: Path, *stamp: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
