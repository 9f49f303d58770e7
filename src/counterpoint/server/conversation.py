"""Translates a conversation for the library. Every chat protocol is first put into this one's form."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError
from transformers import PreTrainedTokenizerBase

from counterpoint.request import Request
from counterpoint.sampling.grammar import format_as_lark
from counterpoint.server.body import Count, List, RequestBody, StrictModel, TopTokens
from counterpoint.server.choices import ChoiceDelta, ChoiceReader, ParsingReader
from counterpoint.server.errors import ApiError, check_limit, invalid_body, refusal
from counterpoint.server.handler import B, Handler, Json
from counterpoint.server.service import ServedChoice, ServedPrompt
from counterpoint.server.thinking import Effort, nearest_effort
from counterpoint.server.tools import Tool, ToolFunction, ToolOffer
from counterpoint.server.translate import check_schema_size, decoding_options, read_documents, wording
from counterpoint.server.turns import ChatMessage, read_messages

# These steer the rendering itself. `chat_template` would run a client's own program.
RENDERING_ARGUMENTS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {
    "continue_final_message"
}
MAX_MESSAGES, MAX_TOOLS = 10_000, 1024


class ToolSubset(StrictModel):
    """Which of the request's tools may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    tools: List[Tool]


class AllowedTools(StrictModel):
    """The form of `tool_choice` that narrows the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ConversationBody(RequestBody):
    """The fields that every chat protocol takes."""

    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None

    def as_chat(self, **fields: Any) -> "ChatBody":
        """These shared fields, as a chat completion with those of the given others that are set."""
        shared = {
            name: getattr(self, name) for name in self.model_fields_set & ConversationBody.model_fields.keys()
        }
        try:
            return ChatBody.model_validate(
                shared | {name: value for name, value in fields.items() if value is not None}
            )
        except ValidationError as error:
            raise invalid_body(error) from None


class ChatBody(ConversationBody):
    """A conversation, and the tools that the model may call."""

    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopTokens | None = None
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    modalities: List[Literal["text"]] | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    functions: Annotated[List[ToolFunction], Field(max_length=MAX_TOOLS)] | None = None
    """With `function_call`, OpenAI's older form of `tools` and `tool_choice`."""
    function_call: Literal["none", "auto"] | ToolFunction | None = None


class ConversationHandler(Handler[B]):
    """One request to answer a conversation, in any protocol."""

    def _translate_chat(self, body: ChatBody) -> list[ServedPrompt]:
        service, limits = self._service, self._service.settings.limits
        service.check_choice_count(body.n, 1)
        method = service.catalog.choose(body.model, body.method)
        options = decoding_options(body, method.method, service.settings)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", param="top_logprobs")
        options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        if body.max_completion_tokens:
            length = options["max_tokens"] = body.max_completion_tokens
            check_limit("max_completion_tokens", length, limits.max_output_tokens, "--max-output-tokens")
        documents, notes = read_documents(body.given_documents or [], service.settings)
        self._notes += notes
        if body.contrast_prompt is not None:
            raise refusal("contrast_prompt", "goes with a prompt. Use /v1/completions, or send documents.")
        if not service.llm.tokenizer.chat_template:
            raise refusal("messages", "need a chat template, and this model has none. Use /v1/completions.")

        self._offer = self._tool_offer(body)
        options["chat_template_kwargs"] = self._template_arguments(body)
        if self._offer.tools:
            tools = options["chat_template_kwargs"]["tools"] = service.tool_format.shown(self._offer)
            check_schema_size("tools", tools)
            options["response_format"] = self._format_with_calls(options.get("response_format"))

        worded = wording(body, bool(documents), service.settings)
        request = Request(
            messages=read_messages(body.messages, limits), context=documents, **worded, **options
        )
        return [service.prompt(request, method, "documents" if documents else None, body.cache_salt)]

    def _tool_offer(self, body: ChatBody) -> ToolOffer:
        """The tools that the model is shown, after `tool_choice` and what the model can do."""
        tools, choice = body.tools or [], body.tool_choice
        names = {tool.function.name for tool in tools}
        if isinstance(choice, AllowedTools):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            if not allowed <= names:
                raise ApiError(400, "tool_choice allows a tool that is not among tools.", param="tool_choice")
            tools = [tool for tool in tools if tool.function.name in allowed]
            choice = choice.allowed_tools.mode
        can_call, must_call = self._service.tool_format.can_call, choice not in ("none", "auto")
        required_name = choice.function.name if isinstance(choice, Tool) else None
        if must_call and not can_call:
            raise refusal(
                "tool_choice", "requires a call, and this model cannot call tools. Use another model."
            )
        if must_call and not (required_name in names if required_name else tools):
            raise ApiError(400, "tool_choice requires a tool that is not among tools.", param="tool_choice")
        if choice == "none" or not tools:
            return ToolOffer()
        if not can_call:
            self._notes.append("This model cannot call tools, so the tools were left out.")
            return ToolOffer()
        return ToolOffer(tools, must_call, required_name, body.parallel_tool_calls)

    def _format_with_calls(self, answer_format: Json | None) -> Json | None:
        """A grammar for the calls, where a call is required, a tool is strict or the answer has a format."""
        answer_grammar = None
        if answer_format and answer_format["type"] != "text" and not self._offer.must_call:
            answer_grammar = format_as_lark(answer_format)
        if not (self._offer.must_call or self._offer.strict or answer_grammar):
            return answer_format
        grammar = self._service.tool_format.grammar(self._offer, answer_grammar)
        return {"type": "lark", "grammar": grammar, "with_answer_start": True}

    def _template_arguments(self, body: ChatBody) -> dict[str, Any]:
        service, given = self._service, body.chat_template_kwargs or {}
        reserved = sorted(given.keys() & RENDERING_ARGUMENTS)
        if reserved:
            raise refusal(f"chat_template_kwargs.{reserved[0]}", "cannot be set by a request. Drop it.")
        arguments = {**service.settings.options.get("chat_template_kwargs", {}), **given}
        template = str(service.llm.tokenizer.chat_template)

        if body.continue_final_message:
            if body.messages[-1].role != "assistant":
                raise refusal("continue_final_message", "needs a last message from the assistant.")
            arguments["continue_final_message"] = True
        if body.add_generation_prompt is bool(arguments.get("continue_final_message")):
            raise refusal(
                "add_generation_prompt", "is false just when continue_final_message is true. Drop it."
            )
        if body.verbosity != "medium" and "verbosity" in template:
            arguments["verbosity"] = body.verbosity
        elif body.verbosity != "medium":
            self._notes.append("This model has no setting for verbosity. Ask for a length in the prompt.")

        effort = body.reasoning_effort
        if body.enable_thinking is not None and "enable_thinking" in template:
            return arguments | {"enable_thinking": body.enable_thinking}
        if body.enable_thinking is not None and effort is None:
            effort = "medium" if body.enable_thinking else "none"
        if effort is None:
            return arguments
        nearest, note = nearest_effort(effort, template, service.tool_format.can_reason)
        self._notes += [note] if note else []
        return arguments | nearest

    def _reader(self, index: int, choice: ServedChoice) -> ChoiceReader:
        if self._offer.tools or self._service.tool_format.parses_reasoning:
            return ParsingReader(choice, self._service, self._offer)
        return ChoiceReader(choice, self._service)

    def _report_with_tokens(self, total: ChoiceDelta) -> Json:
        """The `counterpoint` object of a protocol that has no `choices` to hold the token ids."""
        return self._report(0, total) | (
            {"token_ids": list(total.token_ids)} if self._returns_token_ids else {}
        )
