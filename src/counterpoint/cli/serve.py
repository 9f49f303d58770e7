"""`counterpoint serve`: the flags of the HTTP server."""

import os
import re
from dataclasses import dataclass
from typing import Annotated

import typer

from counterpoint.cli import flags
from counterpoint.errors import InputError, needing_extra
from counterpoint.options import check_combination, read_options
from counterpoint.prompts.layouts import read_delimiters
from counterpoint.prompts.templates import find_template
from counterpoint.server.settings import Limits, ServerSettings

KEY_VARIABLE = "COUNTERPOINT_API_KEY"

server_flag, limit_flag = map(flags.panel, ("Server", "Limits"))


@dataclass
class LimitFlags(flags.Group):
    """A flag for each of the server's `Limits`."""

    max_body_bytes: Annotated[int, limit_flag("The size of a request.", min=1)] = Limits.max_body_bytes
    max_documents: Annotated[int, limit_flag("Documents in a request.", min=1)] = Limits.max_documents
    max_output_tokens: Annotated[int, limit_flag("Tokens in an answer.", min=1)] = Limits.max_output_tokens
    max_choices: Annotated[int, limit_flag("A request's n, times its prompts.", min=1)] = Limits.max_choices
    max_beams: Annotated[int, limit_flag("Beams, or search candidates.", min=1)] = Limits.max_beams
    max_queue: Annotated[int, limit_flag("Choices that wait beyond --max-batch.", min=0)] = Limits.max_queue


@flags.with_groups
def serve(
    model: flags.Model,
    method: Annotated[str | None, typer.Option(help="For requests that name none. Default auto.")] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(help="NAME=DIR, for lgcd:adapter=NAME. Repeatable.")
    ] = None,
    amateur: Annotated[
        list[str] | None, typer.Option(help="NAME=MODEL, for cd:amateur=NAME and the like. Repeatable.")
    ] = None,
    method_files: flags.MethodFiles = None,
    context_between: Annotated[
        list[str] | None, flags.prompt_flag("More delimiters of context, as '<docs>...</docs>'. Repeatable.")
    ] = None,
    template: Annotated[
        str | None, flags.prompt_flag("The wording around a request's documents, as in eval and generate.")
    ] = None,
    host: Annotated[str, server_flag("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, server_flag("0 takes any free port.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, server_flag("The key that clients must send.", envvar=KEY_VARIABLE)
    ] = None,
    no_api_key: Annotated[
        bool, server_flag("Let anyone who can reach the server use it, on any --host.", "--no-api-key")
    ] = False,
    share_prefixes: Annotated[
        bool,
        server_flag(
            "Let requests with no cache_salt share cached prefixes. Faster, but response times then tell "
            "one client what another has sent.",
            "--share-prefixes",
        ),
    ] = False,
    served_model_name: Annotated[
        list[str] | None, server_flag("Another name that clients may call the model. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, server_flag("A site whose pages may call the server. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, server_flag("The host name of a proxy on this machine. Repeatable.")
    ] = None,
    shutdown_timeout: Annotated[
        int, server_flag("Seconds that requests in flight get after SIGTERM.", min=0)
    ] = 600,
    *,
    limits: LimitFlags,
    decoding: flags.Decoding,
    checkers: flags.Checkers,
    loading: flags.BatchLoading,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and an inspection page. Decoding flags set requests' defaults."""
    defaults = read_options(decoding.given())
    find_template(template)
    check_combination(defaults)
    if (defaults.max_tokens or 0) > limits.max_output_tokens or defaults.beams > limits.max_beams:
        raise InputError(
            "--max-tokens or --beams is over its limit. Raise --max-output-tokens or --max-beams."
        )
    settings = ServerSettings(
        model=model,
        names=served_model_name or [],
        method=method,
        adapters=_named("--adapter", "DIR", adapter),
        amateurs=_named("--amateur", "MODEL", amateur),
        delimiters=[read_delimiters(text) for text in context_between or []],
        template=template,
        options=decoding.given(),
        checking=checkers.given(),
        share_prefixes=share_prefixes,
        api_keys=_api_keys(api_key, no_api_key),
        origins=[origin.rstrip("/") for origin in allow_origin or []],
        hosts=[host, *(allow_host or [])],
        limits=Limits(**limits.given()),
    )

    with needing_extra("server", "serve"):
        from counterpoint.server.guard import is_loopback
        from counterpoint.server.listening import bind, listen
        from counterpoint.server.service import Service
    from counterpoint.backends.registry import loading_for
    from counterpoint.llm import LLM
    from counterpoint.methods import load_methods, parse_method
    from counterpoint.planning.checks import check_options

    for path in method_files or []:
        load_methods(path)
    if method is not None:
        check_options(parse_method(method), defaults)
    named = [
        *(f"lgcd:adapter={name}" for name in settings.adapters),
        *(f"cd:amateur={name}" for name in settings.amateurs),
    ]
    arguments = loading_for([method, *named], loading.given())
    with bind(host, port) as listener:
        if not (settings.api_keys or no_api_key or is_loopback(listener.getsockname()[0])):
            raise InputError(
                f"Other machines can reach --host {host}, and the server has no key. Set --api-key or "
                f"{KEY_VARIABLE}, or pass --no-api-key for an open server."
            )
        listen(Service(LLM(model, **arguments), settings), listener, shutdown_timeout)


def _api_keys(given: str | None, no_api_key: bool) -> list[str]:
    # Typer reads an empty variable as unset, but it is what a script gives when its secret is missing.
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and key.strip():
        if no_api_key:
            raise InputError(f"--no-api-key contradicts the key in --api-key or {KEY_VARIABLE}. Drop one.")
        return [key.strip()]
    if key is not None and not no_api_key:
        raise InputError(
            f"The key in --api-key or {KEY_VARIABLE} is blank. Give a key, or pass --no-api-key for an "
            "open server."
        )
    return []


def _named(flag: str, kind: str, pairs: list[str] | None) -> dict[str, str]:
    named: dict[str, str] = {}
    for pair in pairs or []:
        name, _, value = (part.strip() for part in pair.partition("="))
        if not (value and re.fullmatch(r"\w[\w.-]*", name)):
            raise InputError(f"{flag} takes NAME={kind}, with a name of letters and digits, not {pair!r}.")
        if name in named:
            raise InputError(f"{flag} gives the name {name} twice. Keep one.")
        named[name] = value
    return named
