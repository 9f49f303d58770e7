"""Anthropic's Messages API, `POST /v1/messages`, with its documents and citations."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from counterpoint.completion import Citation
from counterpoint.prompts.reasoning_formats import THINK_TAGS
from counterpoint.server.blocks import Block, CitableBlock, TextBlock, read_citable
from counterpoint.server.body import LenientModel, List, Stops
from counterpoint.server.choices import ChoiceDelta
from counterpoint.server.conversation import MAX_MESSAGES, MAX_TOOLS, ConversationBody, ConversationHandler
from counterpoint.server.errors import ApiError, refusal
from counterpoint.server.handler import Json
from counterpoint.server.service import ServedPrompt
from counterpoint.server.thinking import Effort
from counterpoint.server.uploads import Uploads

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Turn(LenientModel):
    """One message."""

    role: Literal["system", "user", "assistant"]
    content: str | List[Block]


class ClientTool(LenientModel):
    """A tool that the client runs."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(LenientModel):
    """Whether a tool must be called, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(LenientModel):
    """Whether to think before answering."""

    type: str
    budget_tokens: int | None = None


class OutputConfig(LenientModel):
    """The answer's JSON schema, and the effort of any thinking."""

    effort: Effort | None = None
    format: dict[str, Any] | None = None


class MessagesBody(ConversationBody):
    """A request for a message."""

    n: Literal[1] = 1
    messages: Annotated[List[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | List[TextBlock] = ""
    stop_sequences: Stops | None = None
    tools: Annotated[List[ClientTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    container: Any = None
    context_management: Any = None

    # These cannot change an answer, and are ignored.
    cache_control: Any = None
    inference_geo: Any = None
    speed: Any = None


class MessagesHandler(ConversationHandler[MessagesBody]):
    """One request for a message."""

    body_type = MessagesBody
    id_prefix = "msg_"

    def _translate(self, body: MessagesBody) -> list[ServedPrompt]:
        if body.container:
            raise refusal("container", "names something stored, and this server stores nothing. Drop it.")
        if body.context_management:
            self._notes.append("context_management is not applied, so the model read the whole conversation.")
        self._uploads = Uploads(self._service.settings.limits, self._notes)
        self._blocks: list[CitableBlock] = []
        self._total, self._open_type, self._block_count = ChoiceDelta(), "", 0
        system = body.system if isinstance(body.system, str) else "\n".join(part.text for part in body.system)
        messages = [{"role": "developer", "content": system}] if system else []
        for index, turn in enumerate(body.messages):
            messages += self._messages(turn, f"messages.{index}.content")
        documents = [*(block.document for block in self._blocks), *(body.given_documents or [])]
        is_cited = any(block.is_cited for block in self._blocks)
        choice, schema = body.tool_choice, (body.output_config.format or {}).get("schema")
        named_choice = {"any": "required", "tool": {"function": {"name": choice.name}}}
        chat = body.as_chat(
            messages=messages,
            cite="sentence" if is_cited and body.cite is None else None,
            stop=body.stop_sequences,
            tools=[
                {"function": tool.model_dump() | {"parameters": tool.input_schema}} for tool in body.tools
            ],
            tool_choice=named_choice.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=None
            if schema is None
            else {"type": "json_schema", "json_schema": {"schema": schema}},
            continue_final_message=messages[-1]["role"] == "assistant",
            **self._thinking(body),
        )
        if self._blocks:
            chat = chat.model_copy(update={"documents": documents, "context": None})
        return self._translate_chat(chat)

    def _thinking(self, body: MessagesBody) -> Json:
        if body.thinking is None:
            return {"reasoning_effort": body.output_config.effort}
        if body.thinking.budget_tokens:
            self._notes.append(
                "budget_tokens is not enforced. max_tokens limits thinking and answer together."
            )
        thinks = body.thinking.type != "disabled"
        return {"enable_thinking": thinks, "reasoning_effort": body.output_config.effort if thinks else None}

    def _messages(self, turn: Turn, place: str) -> list[Json]:
        """The turn in OpenAI's form, where each tool's result is a message of its own."""
        if isinstance(turn.content, str):
            return [{"role": turn.role, "content": turn.content}]
        results, texts = [], []
        message: Json = {"role": turn.role, "tool_calls": []}
        for index, block in enumerate(turn.content):
            if block.type == "tool_use":
                function = {"name": block.name, "arguments": block.input}
                message["tool_calls"].append({"id": block.id, "function": function})
            elif block.type == "tool_result":
                content = self._result_text(block, f"{place}.{index}.content")
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
            elif block.type == "thinking":
                message["reasoning_content"] = block.thinking
            elif block.type != "redacted_thinking":
                texts.append(self._text(block, f"{place}.{index}"))
        # An answer with citations comes back in blocks that part anywhere.
        message["content"] = ("" if turn.role == "assistant" else "\n").join(filter(None, texts))
        return [*results, message] if message["content"] or not results else results

    def _result_text(self, result: Block, place: str) -> str:
        content = result.content
        if not isinstance(content, str):
            # A document goes with the others, so its title stands for it here.
            texts = [
                self._text(block, f"{place}.{index}") or block.title for index, block in enumerate(content)
            ]
            content = "\n".join(filter(None, texts))
        return f"Error: {content}" if result.is_error else content

    def _text(self, block: Block, place: str) -> str:
        """A block's text. A document is put aside as context, and leaves none."""
        if block.type == "text":
            return block.text
        if block.type not in ("document", "search_result"):
            raise refusal(place, f"has the type {block.type!r:.40}. Only text, documents and tools are read.")
        self._blocks.append(read_citable(block, place, self._uploads))
        return ""

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        """The message, in which each cited sentence is a block of its own."""
        total = self._total = deltas[0]
        content = (
            [{"type": "thinking", "thinking": total.reasoning, "signature": ""}] if total.reasoning else []
        )
        text_blocks: list[Json] = []
        position = 0
        for sentence in self._readers[0].citations or []:
            if citations := self._citations(sentence):
                text_blocks.append({"type": "text", "text": total.text[position : sentence.start]})
                text_blocks.append({"type": "text", "text": sentence.text, "citations": citations})
                position = sentence.end
        text_blocks.append({"type": "text", "text": total.text[position:]})
        calls = [
            _tool_use(call) | {"input": json.loads(call["function"]["arguments"])} for call in total.calls
        ]
        blocks = [*content, *(block for block in text_blocks if block["text"]), *calls]
        return self._message() | self._ending() | {"content": blocks}

    def events(self, index: int, delta: ChoiceDelta) -> Iterator[Json]:
        """The text streams as one block, and its citations follow once it is whole."""
        if not self._total.token_ids and not self._block_count:
            yield {"type": "message_start", "message": self._message()}
        self._total.extend(delta)
        if delta.reasoning:
            yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta(type="thinking_delta", thinking=delta.reasoning)
        if delta.text:
            yield from self._open({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=delta.text)
        for sentence in self._readers[0].citations or []:
            for citation in self._citations(sentence):
                yield from self._open({"type": "text", "text": ""})
                yield self._delta(type="citations_delta", citation=citation)
        for call in delta.calls:
            yield from self._open(_tool_use(call))
            yield self._delta(type="input_json_delta", partial_json=call["function"]["arguments"])
            yield from self._close()
        if delta.finish_reason:
            yield from self._close()
            ending = {"usage": self._usage(), "counterpoint": self._report_with_tokens(self._total)}
            yield {"type": "message_delta", "delta": self._ending(), **ending}
            yield {"type": "message_stop"}

    def error_event(self, error: ApiError) -> Json:
        """Anthropic's error object."""
        return error.anthropic_body

    def _open(self, block: Json) -> Iterator[Json]:
        """Starts the block, unless one of its type is open."""
        if block["type"] != self._open_type:
            yield from self._close()
            self._open_type, self._block_count = block["type"], self._block_count + 1
            yield {"type": "content_block_start", "index": self._block_count - 1, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._open_type:
            self._open_type = ""
            yield {"type": "content_block_stop", "index": self._block_count - 1}

    def _delta(self, **delta: Any) -> Json:
        return {"type": "content_block_delta", "index": self._block_count - 1, "delta": delta}

    def _citations(self, sentence: Citation) -> list[Json]:
        """What the sentence depends on, or else what bears on it. Search results are numbered apart."""
        counts: Counter[bool] = Counter()
        numbers = []
        for block in self._blocks:
            is_search = block.location == "search_result_location"
            numbers.append(counts[is_search])
            counts[is_search] += 1
        citations = []
        for span in sentence.sources or sentence.evidence:
            if span.document < len(self._blocks):
                citation = self._blocks[span.document].citation(span, numbers[span.document])
                citations += [citation] if citation and citation not in citations else []
        return citations

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._service.catalog.names[0],
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "counterpoint": self._report_with_tokens(self._total),
        }

    def _ending(self) -> Json:
        if self._total.finish_reason == "stop":
            texts = self._service.token_texts
            written = texts.decode(self._total.token_ids)
            answer = written[(texts.reasoning or THINK_TAGS).answer_offset(written) :]
            if met := [stop for stop in self._readers[0].choice.options.stop if stop in answer]:
                return {"stop_reason": "stop_sequence", "stop_sequence": min(met, key=answer.index)}
        return {"stop_reason": STOP_REASONS[self._total.finish_reason or "stop"], "stop_sequence": None}

    def _usage(self) -> Json:
        counts = self._token_counts()
        return {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.written,
            "output_tokens_details": {"thinking_tokens": counts.reasoning},
        }


def _tool_use(call: Json) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}
