"""Sends questions to the judge, an OpenAI-compatible endpoint that the user names."""

import base64
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

from counterpoint.errors import CounterpointError, InputError, first_line
from counterpoint.evaluation.urls import check_judge_url, public_url

# A variable of its own, so that a key for OpenAI is never sent to another host.
KEY_VARIABLE = "COUNTERPOINT_JUDGE_KEY"
OPENAI_URL = "https://api.openai.com/v1"
RETRIES = 4
TIMEOUT_SECONDS = 600
# Endpoints use these statuses for a question that is too long, or that a content filter stops.
REFUSALS = (400, 403, 413, 422, 451)


class _Client(openai.OpenAI):
    """OpenAI's client, which adds headers from `OPENAI_*` variables only at the host that they are for."""

    authorization: str

    @property
    def default_headers(self) -> dict[str, Any]:
        openai_url = public_url(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
        is_openai = urlsplit(str(self.base_url))[:2] == urlsplit(openai_url)[:2]
        headers = super().default_headers if is_openai else {"User-Agent": self.user_agent}
        json_type = "application/json"
        return headers | {"Accept": json_type, "Content-Type": json_type, "Authorization": self.authorization}


class JudgeClient:
    """Asks `model` at `url`, `workers` questions at a time.

    A name and password in the URL are sent as basic authentication, and its query goes with every request.
    Neither appears in a message.
    """

    def __init__(self, url: str, model: str, workers: int) -> None:
        check_judge_url(url)
        self.url = public_url(url)
        self.refusal: str | None = None
        """The reason that the endpoint gave for a question that it refused, if it refused any."""
        self.takes_temperature = True
        self._model, self._workers = model, workers

        parts = urlsplit(url)
        self._query = dict(parse_qsl(parts.query))
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._authorization = f"Bearer {key or 'none'}"
        self._secrets = [key, *self._query.values()]
        if parts.username or parts.password:
            name, password = unquote(parts.username or ""), unquote(parts.password or "")
            credentials = base64.b64encode(f"{name}:{password}".encode()).decode()
            self._authorization = f"Basic {credentials}"
            self._secrets += [credentials, password or name]

    def replies(self, questions: Sequence[str], options: Mapping[str, Any]) -> Iterator[str]:
        """Yield each question's reply in order. It is empty if it was refused, filtered or cut off.

        `options` are further fields of each request. A failure of the endpoint as a whole is raised.
        """
        client = _Client(
            base_url=self.url,
            api_key="none",
            default_query=self._query,
            max_retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
        )
        client.authorization = self._authorization
        pool = ThreadPoolExecutor(self._workers)
        try:
            yield from pool.map(lambda question: self._reply(client, question, options), questions)
        except openai.OpenAIError as error:
            raise self.failure(self._redacted(error)) from None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            client.close()

    def failure(self, reason: str) -> CounterpointError:
        """Return the error to raise when the judge cannot be used."""
        return CounterpointError(
            f"The judge at {self.url} failed: {reason} Check the URL, the model and {KEY_VARIABLE}. "
            "Predictions and earlier replies are saved, so the same command goes on from here."
        )

    def _reply(self, client: _Client, question: str, options: Mapping[str, Any]) -> str:
        request = {"model": self._model, "messages": [{"role": "user", "content": question}], **options}
        try:
            response = self._complete(client, request)
        except openai.APIStatusError as error:
            if error.status_code not in REFUSALS:
                raise
            self.refusal = self._redacted(error)
            return ""
        choices = getattr(response, "choices", None)
        if choices is None:
            raise InputError(
                f"{self.url} did not answer as OpenAI's API does. Check --judge-url, which often ends in /v1."
            )
        if not choices or not choices[0].message or choices[0].finish_reason in ("length", "content_filter"):
            return ""
        content = choices[0].message.content or ""
        if isinstance(content, list):
            # Some endpoints give the reasoning and the answer as separate parts.
            return "".join(part["text"] for part in content if part.get("type") == "text")
        return str(content)

    def _complete(self, client: _Client, request: Mapping[str, Any]) -> Any:
        """Ask at temperature 0, or at the endpoint's own if it takes no other, as reasoning models do."""
        if self.takes_temperature:
            try:
                return client.chat.completions.create(**request, temperature=0)
            except openai.APIStatusError as error:
                if error.status_code not in REFUSALS or "temperature" not in str(error.body).lower():
                    raise
        response = client.chat.completions.create(**request)
        self.takes_temperature = False
        return response

    def _redacted(self, error: Exception) -> str:
        """Endpoints often repeat the key that they refuse."""
        message = first_line(error)
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            message = message.replace(secret, "***")
        return message
