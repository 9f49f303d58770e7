"""Builds one model's prompt for a request, with any context or with none."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from counterpoint.errors import InputError, first_line
from counterpoint.prompts.call_formats import CallFormat, call_format
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.encoder import TextEncoder
from counterpoint.prompts.reasoning_formats import reasoning_format
from counterpoint.prompts.templates import chat_wording, find_template, has_default_wording
from counterpoint.prompts.tool_turns import SAMPLE_TOOL, TurnForm, has_calls_or_reasoning, with_tools_listed
from counterpoint.request import Message, Request, Template, TokenPrompt

RESERVED_TEMPLATE_ARGUMENTS = ("tokenize", "add_generation_prompt", "conversation", "messages", "return_dict")
_ANSWER_FOLLOWS = "counterpoint_answer_follows"
ANSWER_FOLLOWS = {_ANSWER_FOLLOWS: True}
"""Added to the template's arguments where a given answer is read after the prompt, as in scoring.

The prompt then ends where the answer starts, even if the template leaves the model about to reason,
unless `enable_thinking` asks for that.
"""
_SAMPLE_DOCUMENT = "sample_document"


class PromptBuilder:
    """Writes and tokenises prompts with one model's tokenizer and chat template.

    `model_name` is for error messages. `has_encoder` says that the model is an encoder-decoder.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, model_name: str, has_encoder: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name
        self.encoder = TextEncoder(tokenizer, has_encoder=has_encoder)
        self._reasoning = reasoning_format(tokenizer)
        self.can_think = self._reasoning is not None

    def is_chat(self, request: Request) -> bool:
        """Whether the request goes through the chat template. Refuses one that needs a missing template."""
        if request.prompt is not None:
            return False
        has_template = bool(self._tokenizer.chat_template)
        if (request.messages is not None or request.chat) and not has_template:
            raise InputError(
                f"{self._model_name} has no chat template. Use its Instruct version, or send a question "
                "or a prompt."
            )
        return has_template and request.chat is not False

    def places_documents(self, request: Request) -> bool:
        """Whether a chat request's documents go to the template's own place for them, as Granite has."""
        if not has_default_wording(request) or "documents" in (request.chat_template_kwargs or {}):
            return False
        return self._has_place_for_documents and not RequestContext(request).passages

    def write(self, source: RequestContext, context: str, template_arguments: Mapping[str, Any]) -> str:
        """Return the prompt of a question or a conversation, with `context` in the place of its own.

        `template_arguments` go to the chat template. Users' text in the result is shielded, so the result
        is only fit for `tokens`.
        """
        request = source.request
        chat = self.is_chat(request)
        if chat and context and self.places_documents(request):
            template_arguments = {**template_arguments, "documents": _as_documents(source, context)}
            context = ""
        if request.messages is not None:
            return self._render(_conversation(source, context), template_arguments)
        template = find_template(request.template)
        values = {"context": context, "question": request.question or "", "topic": request.topic or ""}
        if not chat:
            return template.fill(self.encoder.shield(values))
        turn = {"role": "user", "content": chat_wording(request.template).fill(values)}
        return self._render([turn], template_arguments)

    def tokens(self, request: Request, text: str) -> list[int]:
        """Return the token ids of `text`, which is a prompt of this request. They are never empty."""
        if isinstance(text, TokenPrompt):
            return list(text.tokens)
        # A chat template writes its own BOS.
        tokens = self.encoder.encode(text, add_special_tokens=not self.is_chat(request))
        return tokens or [self.start_token()]

    def start_token(self) -> int:
        """Return the token that stands for an empty prompt: the BOS, or else the EOS."""
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if isinstance(token, int):
                return token
        raise InputError(f"The prompt is empty, and {self._model_name} has no BOS or EOS. Give some text.")

    @cached_property
    def _has_place_for_documents(self) -> bool:
        if "documents" not in str(self._tokenizer.chat_template):
            return False
        documents = [{"doc_id": 1, "text": _SAMPLE_DOCUMENT}]
        try:
            return _SAMPLE_DOCUMENT in self._render(
                [{"role": "user", "content": "?"}], {"documents": documents}
            )
        except InputError:  # the template wants its documents in another form
            return False

    @cached_property
    def _turn_form(self) -> TurnForm:
        apply: Any = self._tokenizer.apply_chat_template
        render = partial(apply, tools=[SAMPLE_TOOL], tokenize=False, add_generation_prompt=True)
        return TurnForm.of(render, call_format(str(self._tokenizer.chat_template)))

    @cached_property
    def _unlisted_calls(self) -> CallFormat | None:
        """The model's format of calls, if its template has no place for the tools."""
        template = str(self._tokenizer.chat_template)
        calls = call_format(template)
        return calls if calls and calls.needs_listing(template) else None

    def _render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        for name in RESERVED_TEMPLATE_ARGUMENTS:
            if name in arguments:
                raise InputError(f"chat_template_kwargs cannot set {name}. Leave it out.")
        try:
            shielded = [
                self.encoder.shield(turn, keep_markup=turn["role"] == "assistant") for turn in messages
            ]
            if any(map(has_calls_or_reasoning, shielded)):
                shielded = list(map(self._turn_form.written, shielded))
            if arguments.get("tools") and self._unlisted_calls:
                tools = self.encoder.shield(arguments["tools"])
                shielded = with_tools_listed(shielded, tools, self._unlisted_calls)
            prompt = str(
                self._tokenizer.apply_chat_template(
                    shielded,
                    tokenize=False,
                    add_generation_prompt=not arguments.get("continue_final_message"),
                    **self.encoder.shield(arguments),
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"The chat template of {self._model_name} refused the messages: {first_line(error)}"
            ) from error
        is_open = arguments.get("continue_final_message") or arguments.get("enable_thinking")
        if self._reasoning and _ANSWER_FOLLOWS in arguments and not is_open:
            return prompt + self._reasoning.skipping(prompt)
        return prompt


def _as_documents(source: RequestContext, context: str) -> list[dict[str, Any]]:
    """`context` as a chat template takes it: the request's documents as far as they are read, or one text."""
    if context != source.text(len(context)):
        return [{"doc_id": 1, "text": context}]
    parts = source.parts_within(len(context))
    return [{"doc_id": part.number, "text": part.text} for part in parts if part.text]


def _conversation(source: RequestContext, context: str) -> list[Message]:
    """The messages, with `context` where their passages stand, or else before the last user message."""
    if source.passages:
        return source.turns_with(context)
    request, turns = source.request, list(source.turns)
    if context or request.template is not None:
        asked = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        if not asked:
            raise InputError("The context goes into the last user message, and there is none. Add one.")
        turn = turns[asked[-1]]
        values = {"context": context, "question": turn["content"], "topic": request.topic or ""}
        content = chat_wording(request.template).fill(values)
        turns[asked[-1]] = {**turn, "content": content}
    return turns


def check_template_fields(request: Request, template: Template) -> None:
    """Refuse a request that lacks a field which the template needs, or gives one that it would drop."""
    source = RequestContext(request)
    for name, value in (("question", source.question), ("topic", request.topic or "")):
        given = bool(value.strip())
        if template.uses(name) and not given:
            others = ", messages or a prompt" if name == "question" and request.template is None else ""
            raise InputError(f"The request needs a {name}{others}.")
        if given and not template.uses(name):
            raise InputError(
                f"The template has no place for the {name}. Leave it out, or use a template with {{{name}}}."
            )
    if template.summary and not source.length:
        raise InputError("A summary needs a document. Give it as the context.")
