"""What can be decided about a request, and refused, before any model is loaded."""

from collections.abc import Sequence

from counterpoint.errors import InputError
from counterpoint.methods import AdaCAD, Auto, Branch, Method, Plain, Setting, parse_method
from counterpoint.methods.base import Lookahead
from counterpoint.options import DecodingOptions, check_combination, read_options
from counterpoint.prompts.builder import check_template_fields
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.inline import seems_to_carry_documents
from counterpoint.prompts.omissions import check_citable
from counterpoint.prompts.templates import find_template
from counterpoint.request import Request

UNMARKED_DOCUMENTS = (
    "This request seems to carry documents, but none was found, so it ran as plain. Give them as the "
    "context, or put them between <context> and </context> in a message."
)


def check_request(request: Request) -> Method:
    """Refuses what no model could run, and returns the request's method."""
    method = choose_method(request)
    check_options(method, read_options(request.options))
    check_has_context(method, outline_branches(method), request)
    return method


def choose_method(request: Request, *, scoring: bool = False) -> Method:
    """Checks a request's fields, and returns the method that it names, or else the default for it."""
    request.validate()
    if request.cite:
        check_citable(request)
    if request.check or read_options({"abstain": request.abstain}).abstain is not None:
        check_documents_are_marked(request)
    if request.prompt is None and (request.messages is None or request.template or request.topic):
        check_template_fields(request, find_template(request.template))
    if request.method is not None:
        return parse_method(request.method)
    if not RequestContext(request).has_context:
        return Plain()
    # `auto` raises only a few of the likeliest tokens, and a given text may hold any.
    return AdaCAD() if scoring else Auto()


def note_on_unmarked_documents(request: Request) -> list[str]:
    """Says so if a request that gets `plain` for want of a context seems to carry one all the same."""
    if request.method is not None or request.prompt is not None or request.find_context is False:
        return []
    source = RequestContext(request)
    texts = [
        request.question or "",
        *(turn["content"] for turn in source.turns if turn["role"] != "assistant"),
    ]
    return [UNMARKED_DOCUMENTS] if not source.has_context and seems_to_carry_documents(texts) else []


def check_documents_are_marked(request: Request) -> None:
    """Refuses to judge by the documents of a verbatim prompt in which they cannot be told from the rest."""
    if request.prompt is not None and not RequestContext(request).passages:
        raise InputError(
            "check and abstain need documents, and a verbatim prompt has none. Give a question and a "
            "context, or mark the documents with context_between."
        )


def outline_branches(method: Method) -> tuple[Branch, ...]:
    """A method's branches on a model that every method accepts, to see what they name before any loads."""
    return method.prepare(Setting(layers=1024, serves_adapter=True)).branches()


def needs_context(branches: Sequence[Branch]) -> bool:
    """Whether any branch drops or replaces the context, so that there must be one."""
    return any(branch.context is not True for branch in branches)


def check_has_context(method: Method, branches: Sequence[Branch], request: Request) -> None:
    """Refuses a context method on a request with no context."""
    if needs_context(branches) and not RequestContext(request).has_context:
        raise InputError(
            f"{method.name} contrasts a prompt with and without its context, and this request has no "
            "context. Give a context or a contrast_prompt, or use plain."
        )


def check_scores(method: Method) -> None:
    """Refuses a method that cannot score given text."""
    if isinstance(method, Lookahead):
        raise InputError(f"{method.name} gives no scores, so it cannot score text. Use another method.")


def check_options(method: Method, options: DecodingOptions) -> None:
    """Refuses options that contradict each other or the method."""
    check_combination(options)
    if isinstance(method, Lookahead):
        if options.temperature > 0:
            raise InputError(f"{method.name} is deterministic, so it cannot sample. Set temperature to 0.")
        if options.beams > 1 or options.logprobs is not None:
            raise InputError(f"{method.name} gives no scores, so it takes neither beams nor logprobs.")
