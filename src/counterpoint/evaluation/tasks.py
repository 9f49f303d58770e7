"""A data set's task, and what each system is asked for each of its rows."""

from dataclasses import dataclass, replace
from typing import Any

from counterpoint.batch.identity import digest
from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError
from counterpoint.evaluation.choices import ExamplePool, choice_query
from counterpoint.evaluation.config import DataSettings, Prompting, System
from counterpoint.evaluation.runs import Dataset
from counterpoint.methods import Combined, Method, Plain, parse_method
from counterpoint.planning.checks import check_request, check_scores, needs_context, outline_branches
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.released import with_released_delimiters
from counterpoint.prompts.templates import find_template
from counterpoint.request import Query, Request

# The tasks that generate, with the papers' limits. A chat model writes whole sentences, and gets more room.
MAX_TOKENS: dict[str, int] = {"qa": 32, "summary": 100, "open": 256, "long": 2048}
CHAT_MAX_TOKENS: dict[str, int] = {"qa": 1024, "summary": 1024, "open": 1024, "long": 4096}
DEFAULT_SHOTS = 5
SCORING_OPTIONS = ("truncate", "retrieve", "chat_template_kwargs")


@dataclass(frozen=True)
class WholeText:
    """Text to score from its start, in as many windows as it needs."""

    text: str
    method: str | None = None
    """Takes the place of the system's."""


Ask = Request | Query | WholeText


@dataclass(frozen=True)
class Task:
    """A data set, with all that is needed to put its rows to a system."""

    dataset: Dataset
    settings: DataSettings
    examples: ExamplePool

    def asks(self, system: System) -> list[Ask | str]:
        """For each row, what to ask, or why it cannot be asked. Raises if the system can run no row."""
        overrides = system.model_dump(include=set(Prompting.model_fields), exclude_none=True)
        prompting = self.settings.model_copy(update=overrides)
        method = parse_method(system.spec)
        if self.dataset.task not in MAX_TOKENS:
            check_scores(method)
        asks: list[Ask | str] = []
        for row in self.dataset.rows:
            try:
                asks.append(row.error or self._ask(row, system, prompting))
            except InputError as error:
                asks.append(f"{row.place}: {error}")

        rows = self.dataset.rows
        checked = [_checked(ask, row, method) for ask, row in zip(asks, rows, strict=True)]
        if all(isinstance(ask, str) for ask in checked):
            raise InputError(f"The system {system.name} can run no row of {self.dataset.name}. {checked[0]}")
        if not needs_context(outline_branches(method)):
            return checked
        # As on the server, a row with no context runs without the context method.
        stand_in = method.recall if isinstance(method, Combined) else Plain()
        for index, ask in enumerate(asks):
            if isinstance(checked[index], str) and not isinstance(ask, str):
                checked[index] = _checked(_under(ask, stand_in), rows[index], stand_in)
        return checked

    def _ask(self, row: Row, system: System, prompting: DataSettings) -> Ask:
        task = self.dataset.task
        options = {name: value for name, value in system.options.items() if name in SCORING_OPTIONS}
        if task == "choice":
            default_shots = DEFAULT_SHOTS if self.examples.rows else 0
            examples = self.examples.pick(row, default_shots if prompting.shots is None else prompting.shots)
            query = choice_query(row, examples, prompting, prompting.by_letter)
            return replace(query, request=replace(query.request, **options))
        if task == "likelihood":
            return _likelihood(row, prompting, options, is_released=bool(system.released_method))

        options = {"max_tokens": MAX_TOKENS[task], **system.options}
        if options.get("temperature"):
            # One seed for all would give every row the same noise.
            options["seed"] = int(digest([options.get("seed", 0), str(row.id)]), 16)
        if task == "qa" and not (row.answers or row.reference or row.unanswerable):
            raise InputError("it has no answer to compare with. If the right reply is to decline, write [].")
        request = _worded(row, task, prompting, options)
        if system.released_method:
            request = with_released_delimiters(request)
        return RequestContext(request).without() if prompting.no_context else request


def request_of(ask: Ask) -> Request:
    """The request inside an ask. A whole text has an empty one."""
    if isinstance(ask, WholeText):
        return Request(prompt="")
    return ask.request if isinstance(ask, Query) else ask


def _checked(ask: Ask | str, row: Row, method: Method) -> Ask | str:
    """The ask, or why no model could run it under `method`."""
    try:
        if not isinstance(ask, str):
            check_request(replace(request_of(ask), method=method))
    except InputError as error:
        return f"{row.place}: {error}"
    return ask


def _under(ask: Ask, method: Method) -> Ask:
    if isinstance(ask, Query):
        return replace(ask, request=replace(ask.request, method=str(method)))
    return replace(ask, method=str(method))


def _worded(row: Row, task: str, prompting: Prompting, options: dict[str, Any]) -> Request:
    if row.prompt or row.messages:
        if prompting.template and not (row.messages and row.context):
            raise InputError("it has a prompt or messages, so a template cannot apply. Leave out --template.")
        return row.request(template=prompting.template, **options)
    topic = row.topic or prompting.topic
    name = prompting.template or (("summary-topic" if topic else "summary") if task == "summary" else None)
    template = find_template(name)
    question = row.question
    if question and task == "qa":
        question += f" (unit: {row.unit})" if row.unit else ""
        question += f"\nOptions: {'; '.join(row.choices)}" if row.choices else ""
    return row.request(
        question=question if template.uses("question") or task != "summary" else None,
        context=row.context or (row.text if task == "summary" else None),
        template=name,
        topic=topic if template.uses("topic") else None,
        chat=prompting.chat,
        **options,
    )


def given_text(row: Row) -> str:
    """The text that a likelihood task scores."""
    return row.text or row.reference or ""


def _likelihood(row: Row, prompting: Prompting, options: dict[str, Any], *, is_released: bool) -> Ask:
    text = given_text(row)
    if not text:
        raise InputError("it has no text to score.")
    if row.prompt or row.messages or row.question or (row.context and not prompting.no_context):
        request = _worded(row, "long" if row.question else "summary", prompting, options)
    else:
        return WholeText(text)
    if is_released:
        request = with_released_delimiters(request)
    return Query(RequestContext(request).without() if prompting.no_context else request, [text])
