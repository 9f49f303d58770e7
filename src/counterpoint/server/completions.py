"""OpenAI's text completions, `POST /v1/completions`: the body, its translation and the response."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from counterpoint.errors import PromptTooLongError
from counterpoint.options import TokenId
from counterpoint.request import Request, Template, TokenPrompt
from counterpoint.server.body import Count, List, RequestBody, TopTokens
from counterpoint.server.choices import ChoiceDelta, ChoiceReader
from counterpoint.server.envelope import ChoicesHandler
from counterpoint.server.errors import ApiError, refusal
from counterpoint.server.handler import Json
from counterpoint.server.logprobs import ContentToken
from counterpoint.server.service import ServedChoice, ServedPrompt
from counterpoint.server.translate import decoding_options, read_documents, wording

TokenIds = Annotated[List[TokenId], Field(min_length=1)]


class CompletionBody(RequestBody):
    """One prompt or several, each a text or token ids."""

    prompt: (
        str
        | Annotated[List[str], Field(min_length=1)]
        | TokenIds
        | Annotated[List[TokenIds], Field(min_length=1)]
    )
    logprobs: TopTokens | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: str | None = None

    @property
    def prompts(self) -> Sequence[str | Sequence[int]]:
        """`prompt` as a list, whichever form it has."""
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given


@dataclass(frozen=True)
class AfterDocuments(Template):
    """A verbatim prompt behind a context, which the library can then cut or replace."""

    with_context: str = "{context}"
    without_context: str = ""
    prompt: str = ""

    def fill(self, values: Mapping[str, str]) -> str:
        """The context, if there is any, and then the prompt, in which braces are only text."""
        return f"{values['context']}\n\n{self.prompt}" if values["context"] else self.prompt


class CompletionHandler(ChoicesHandler[CompletionBody]):
    """One request to continue texts."""

    body_type = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _translate(self, body: CompletionBody) -> list[ServedPrompt]:
        service = self._service
        service.check_choice_count(body.n, len(body.prompts))
        method = service.catalog.choose(body.model, body.method)
        options = decoding_options(body, method.method, service.settings)
        options.pop("chat_template_kwargs", None)
        documents, self._notes = read_documents(body.given_documents or [], service.settings)
        worded = wording(body, bool(documents), service.settings)
        _check_supported(body, bool(documents))

        texts = [self._prompt_text(prompt) for prompt in body.prompts]
        self._prompt_lengths = [len(text) for text in texts]
        self._echoes = [text if body.echo else "" for text in texts]
        prompts = []
        for text in texts:
            source: str | None
            if worded["template"]:
                request = Request(text, context=documents, chat=False, **worded)
                source = "documents" if documents else None
            elif documents:
                request = Request(
                    context=documents, template=AfterDocuments(prompt=text), topic=body.topic, chat=False
                )
                source = "documents"
            else:
                request = Request(prompt=text, contrast_prompt=body.contrast_prompt, topic=body.topic)
                if body.given_documents is not None and body.contrast_prompt is None:
                    request = replace(request, context=[])
                source = None if body.contrast_prompt is None else "contrast_prompt"
            prompts.append(service.prompt(replace(request, **options), method, source, body.cache_salt))
        return prompts

    def _prompt_text(self, given: str | Sequence[int]) -> str:
        if isinstance(given, str):
            return given
        info = self._service.llm.info
        if info.window and len(given) > info.window:
            raise PromptTooLongError(
                f"The prompt has {len(given)} tokens, and the window holds {info.window}. Shorten it."
            )
        if max(given) >= info.vocabulary_size:
            message = f"prompt holds {max(given)}, but token ids end at {info.vocabulary_size - 1}."
            raise ApiError(400, message, param="prompt")
        prompt = TokenPrompt(self._service.llm.tokenizer.decode(list(given)))
        prompt.tokens = given
        return prompt

    def _reader(self, index: int, choice: ServedChoice) -> ChoiceReader:
        return ChoiceReader(choice, self._service, echo=self._echoes[index // self.n])

    def _content(self, index: int, delta: ChoiceDelta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, index: int, tokens: Sequence[ContentToken]) -> Json:
        prompt_length = self._prompt_lengths[index // self.n]
        contrasted = [entry.token.logprob for entry in tokens]
        return {
            "tokens": [entry.token.text for entry in tokens],
            "text_offset": [prompt_length + entry.offset for entry in tokens],
            "token_logprobs": contrasted,
            "contrasted_logprobs": contrasted,
            "model_logprobs": [entry.token.model_logprob for entry in tokens],
            "top_logprobs": [_top_logprobs(entry) for entry in tokens],
        }


def _check_supported(body: CompletionBody, has_documents: bool) -> None:
    if body.suffix:
        raise refusal("suffix", "is not supported: this server only continues a text.")
    if (body.best_of or body.n) != body.n:
        raise refusal("best_of", "other than n is not supported. Use n with logprobs, or beams.")
    if body.echo and body.logprobs is not None:
        raise refusal("echo", "with logprobs is not supported. Score given text with LLM.score.")
    if (has_documents or body.template) and body.contrast_prompt is not None:
        raise refusal("contrast_prompt", "and documents each give the contrast. Send one of them.")
    if (has_documents or body.template) and not isinstance(body.prompts[0], str):
        raise refusal("documents", "need a prompt given as text.")


def _top_logprobs(entry: ContentToken) -> dict[str, float]:
    """The best tokens and the chosen one, by their text. One whose text is taken goes by its id."""
    chosen = entry.token
    top: dict[str, float] = {}
    for token in entry.alternatives:
        if token.token_id == chosen.token_id:
            top[chosen.text] = chosen.logprob
        else:
            taken = token.text in top or token.text == chosen.text
            top[f"token_id:{token.token_id}" if taken else token.text] = token.logprob
    top.setdefault(chosen.text, chosen.logprob)
    return top
