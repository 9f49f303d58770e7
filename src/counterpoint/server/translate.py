"""Turns a body into the library's requests, or refuses it."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from transformers import PreTrainedTokenizerBase

from counterpoint.backends.base import Backend
from counterpoint.errors import PromptTooLongError
from counterpoint.methods.base import Lookahead
from counterpoint.options import DecodingOptions
from counterpoint.prompts.inline import STOCK_DELIMITERS
from counterpoint.prompts.templates import Template
from counterpoint.request import Message, Request, TokenPrompt
from counterpoint.sampling.grammar import format_as_lark
from counterpoint.server.catalog import Catalog, Wish
from counterpoint.server.errors import ApiError, over_limit, refusal
from counterpoint.server.schemas import AllowedTools, Body, ChatBody, ChatMessage, Document, TextBody, Tool
from counterpoint.server.settings import Settings
from counterpoint.server.tools import ToolFormat

# These steer the rendering itself. `chat_template` would run a client's own program.
RENDERING_ARGUMENTS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {
    "continue_final_message"
}
# Unlike the standard library's parser, it refuses nesting that would overflow the stack later.
_JSON: TypeAdapter[Any] = TypeAdapter(Any)


@dataclass(frozen=True)
class AfterDocuments(Template):
    """A verbatim prompt behind a context, which the library can then cut or replace."""

    with_context: str = "{context}"
    without_context: str = ""
    prompt: str = ""

    def fill(self, values: Mapping[str, str]) -> str:
        return f"{values['context']}\n\n{self.prompt}" if values["context"] else self.prompt


@dataclass(frozen=True)
class Item:
    """One prompt of a body."""

    request: Request
    context_source: str | None
    lacked_context: bool
    """Whether it runs without the context method that was wished for."""
    prompt: str = ""
    """As the client sent it, for a text completion."""
    echoes: bool = False

    @property
    def notes(self) -> list[str]:
        ran = f"No context was found, so this request ran as {self.request.method}."
        return [ran] if self.lacked_context else []


@dataclass(frozen=True)
class Order:
    items: list[Item]
    tools: list[Any] = field(default_factory=list)
    """Those that the model is shown."""
    must_call: bool = False
    notes: list[str] = field(default_factory=list)


class Translator:
    def __init__(self, backend: Backend, settings: Settings, catalog: Catalog, tools: ToolFormat) -> None:
        self._library = backend.library
        self._settings, self._limits = settings, settings.limits
        self._catalog = catalog
        self._tools = tools
        self._sources = dict.fromkeys(settings.delimiters, "delimiters")
        self._sources |= {pair: name for pair, name in STOCK_DELIMITERS.items() if pair not in self._sources}

    def order(self, body: ChatBody | TextBody) -> Order:
        wish = self._catalog.wish(body.model, body.method)
        options = self._options(body, wish)
        self._check_documents(len(body.documents or []))
        documents = [_document(own, index) for index, own in enumerate(body.documents or [])]
        # Blank ones stay among the others, as citations count from the start of the list.
        documents = documents if any(map(str.strip, documents)) else []
        if isinstance(body, ChatBody):
            return self._chat(body, wish, options, documents)
        return self._text(body, wish, options, documents)

    def _options(self, body: ChatBody | TextBody, wish: Wish) -> dict[str, Any]:
        given = body.model_dump(include=set(DecodingOptions.model_fields), exclude_none=True, by_alias=True)
        # OpenAI's top_p of 0 keeps the best token, and other servers' top_k of -1 keeps all.
        given |= {"top_p": 1e-9} if body.top_p == 0 else {}
        given |= {"top_k": 0} if body.top_k == -1 else {}
        if (wanted := body.response_format) and wanted.json_schema and wanted.type != "json_schema":
            raise refusal("response_format.json_schema", "needs the type json_schema. Set it, or drop this.")
        length = "max_tokens"
        if isinstance(body, ChatBody):
            if body.top_logprobs and not body.logprobs:
                raise ApiError(400, "top_logprobs needs logprobs set to true.", param="top_logprobs")
            given["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
            if body.max_completion_tokens:
                length, given["max_tokens"] = "max_completion_tokens", body.max_completion_tokens
        limits = self._limits
        options = {"max_tokens": limits.max_output_tokens, **self._settings.options, **given}
        width = wish.method.width if isinstance(wish.method, Lookahead) else 1
        for name, size, limit, flag in (
            (length, options["max_tokens"], limits.max_output_tokens, "--max-output-tokens"),
            ("beams", options.get("beams", 1), limits.max_beams, "--max-beams"),
            ("candidates", width, limits.max_beams, "--max-beams"),
        ):
            if size > limit:
                raise over_limit(name, size, limit, flag)
        return options

    def _check_documents(self, count: int) -> None:
        if count > self._limits.max_documents:
            raise over_limit("documents", count, self._limits.max_documents, "--max-documents")

    def _item(self, request: Request, wish: Wish, source: str | None) -> Item:
        if source is None and not isinstance(request.prompt, TokenPrompt):
            request = replace(request, context_between=list(self._sources), context_in_tools=True)
            self._check_documents(len(request.passages))
            found = (self._sources[own.delimiters] if own.delimiters else "tools" for own in request.passages)
            source = ", ".join(dict.fromkeys(found)) or None
        method = wish.given(source is not None)
        return Item(replace(request, method=method), source, lacked_context=method is not wish.method)

    def _chat(self, body: ChatBody, wish: Wish, options: dict[str, Any], documents: list[str]) -> Order:
        if body.contrast_prompt is not None:
            raise refusal("contrast_prompt", "goes with a prompt. Use /v1/completions, or send documents.")
        if not self._library.main.tokenizer.chat_template:
            raise refusal("messages", "need a chat template, and this model has none. Use /v1/completions.")
        tools, must_call, notes = self._offered_tools(body)
        shown = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        options["chat_template_kwargs"] = self._template_arguments(body) | ({"tools": shown} if shown else {})
        answer_format = options.get("response_format", {"type": "text"})
        formatted = answer_format["type"] != "text"
        if must_call or (tools and (formatted or any(tool.function.strict for tool in tools))):
            otherwise = None if must_call else format_as_lark(answer_format) if formatted else ""
            several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            if isinstance(body.tool_choice, Tool):
                tools = [tool for tool in tools if tool.function.name == body.tool_choice.function.name]
            param = "tool_choice" if must_call else "tools"
            grammar = self._tools.grammar(tools, several=several, otherwise=otherwise, param=param)
            options["response_format"] = {"type": "lark", "grammar": grammar}
        messages = [_message(own, index) for index, own in enumerate(body.messages)]
        request = Request(messages=messages, context=documents, **options)
        return Order([self._item(request, wish, "documents" if documents else None)], shown, must_call, notes)

    def _offered_tools(self, body: ChatBody) -> tuple[list[Tool], bool, list[str]]:
        tools, choice = body.tools or [], body.tool_choice
        names = [tool.function.name for tool in tools]
        if isinstance(choice, AllowedTools):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            if not allowed <= set(names):
                raise ApiError(400, "tool_choice allows a tool that is not among tools.", param="tool_choice")
            tools = [tool for tool in tools if tool.function.name in allowed]
            choice = choice.allowed_tools.mode
        must_call = choice not in ("none", "auto")
        if must_call and not self._tools.can_call:
            raise refusal(
                "tool_choice", "requires a call, and this model cannot call tools. Use another model."
            )
        if must_call and not (choice.function.name in names if isinstance(choice, Tool) else tools):
            raise ApiError(400, "tool_choice requires a tool that is not among tools.", param="tool_choice")
        if choice == "none" or not tools:
            return [], False, []
        if not self._tools.can_call:
            return [], False, ["This model cannot call tools, so the tools were left out."]
        return tools, must_call, []

    def _template_arguments(self, body: ChatBody) -> dict[str, Any]:
        given = body.chat_template_kwargs or {}
        if reserved := sorted(given.keys() & RENDERING_ARGUMENTS):
            raise refusal(f"chat_template_kwargs.{reserved[0]}", "cannot be set by a request. Drop it.")
        arguments = {**self._settings.options.get("chat_template_kwargs", {}), **given}
        template, effort = str(self._library.main.tokenizer.chat_template), body.reasoning_effort
        if effort is None:
            return arguments
        if "reasoning_effort" in template and effort != "none":
            return arguments | {"reasoning_effort": effort}
        thinks = self._library.builder.can_think or self._tools.parses_reasoning
        if effort == "none" and ("enable_thinking" in template or not thinks):
            return arguments | {"enable_thinking": False}
        raise refusal("reasoning_effort", f"of {effort} has no meaning to this model's template. Drop it.")

    def _text(self, body: TextBody, wish: Wish, options: dict[str, Any], documents: list[str]) -> Order:
        if body.suffix:
            raise refusal("suffix", "is not supported: this server only continues a text.")
        if (body.best_of or body.n) != body.n:
            raise refusal("best_of", "other than n is not supported. Use n with logprobs, or beams.")
        if body.echo and body.logprobs is not None:
            raise refusal("echo", "with logprobs is not supported. Score given text with LLM.score.")
        if documents and body.contrast_prompt is not None:
            raise refusal("contrast_prompt", "and documents each give the contrast. Send one of them.")
        options.pop("chat_template_kwargs", None)
        items = []
        for prompt in map(self._prompt, prompts_of(body)):
            if documents and isinstance(prompt, TokenPrompt):
                raise refusal("documents", "need a prompt given as text.")
            if documents:
                request = Request(context=documents, template=AfterDocuments(prompt=prompt), chat=False)
                source = "documents"
            else:
                request = Request(prompt=prompt, contrast_prompt=body.contrast_prompt)
                source = "" if body.contrast_prompt is None else "contrast_prompt"
            item = self._item(replace(request, **options), wish, source or None)
            items.append(replace(item, prompt=prompt, echoes=body.echo))
        return Order(items)

    def _prompt(self, given: str | Sequence[int]) -> str:
        if isinstance(given, str):
            return given
        main = self._library.main
        if main.window and len(given) > main.window:
            raise PromptTooLongError(
                f"The prompt has {len(given)} tokens, and the window holds {main.window}. Shorten it."
            )
        if max(given) >= main.vocabulary_size:
            message = f"prompt holds {max(given)}, but token ids end at {main.vocabulary_size - 1}."
            raise ApiError(400, message, param="prompt")
        prompt = TokenPrompt(main.tokenizer.decode(list(given)))
        prompt.tokens = given
        return prompt


def prompts_of(body: TextBody) -> Sequence[str | Sequence[int]]:
    given: Any = body.prompt
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def count_choices(body: Body) -> int:
    return body.n * (len(prompts_of(body)) if isinstance(body, TextBody) else 1)


def _document(document: str | Document, index: int) -> str:
    if isinstance(document, str):
        return document
    if document.text is None and document.data is None:
        message = f"documents.{index} must be a string, or have text or data."
        raise ApiError(400, message, param=f"documents.{index}")
    data = document.data
    if isinstance(data, dict):
        written = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in data.items()
            if value is not None and str(value).strip()
        }
        # So that {data: {title, text}} reads as {title, text} does.
        lines = [written.pop(name) for name in ("title", "text") if name in written]
        data = "\n".join([*lines, *(f"{name}: {value}" for name, value in written.items())])
    text = "\n".join(filter(None, (document.text, data)))
    return f"{document.title}\n{text}" if document.title and text.strip() else text


def _message(message: ChatMessage, index: int) -> Message:
    place = f"messages.{index}"
    for name in ("audio", "images", "function_call"):
        if getattr(message, name):
            raise refusal(f"{place}.{name}", "is not supported. Send text, and calls as tool_calls.")
    content = message.refusal if message.content is None else message.content
    if isinstance(content, list):
        texts = [part.refusal if part.text is None else part.text for part in content]
        if None in texts:
            kind = content[texts.index(None)].type
            raise refusal(
                f"{place}.content", f"has a part of type {kind!r:.40} with no text. Only text is read."
            )
        content = "\n".join(map(str, texts))
    if content is None and message.role != "assistant":
        raise ApiError(400, f"{place} needs content.", param=f"{place}.content")
    # Llama's templates, among others, take a message with an empty list of calls for a call.
    turn = {name: own for name, own in message.model_dump(exclude_none=True).items() if own != []}
    turn.pop("refusal", None)
    for call in turn.get("tool_calls", []):
        # OpenAI's arguments are JSON text, and chat templates expect the object.
        if isinstance(arguments := call["function"]["arguments"], str):
            try:
                call["function"]["arguments"] = _JSON.validate_json(arguments or "{}")
            except ValidationError:
                raise ApiError(
                    400, f"{place} has a call whose arguments are not JSON.", param=place
                ) from None
    return turn | {
        "role": "system" if message.role == "developer" else message.role,
        "content": content or "",
    }
