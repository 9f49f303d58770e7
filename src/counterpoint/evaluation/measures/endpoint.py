"""Asks the user's OpenAI-compatible endpoint, and reads its replies."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from counterpoint.errors import CounterpointError, InputError, first_line
from counterpoint.evaluation.measures.tools import Inputs, Tools

KEY_VARIABLE = "COUNTERPOINT_JUDGE_KEY"
RETRIES = 4
TIMEOUT_SECONDS = 600
# A reply's JSON is looked for at this many of its brackets.
MAX_BRACKETS = 200


def question(instruction: str, material: Mapping[str, str]) -> Inputs:
    """Users' and models' text goes in as JSON strings, so none of it can pass for the instruction."""
    return instruction, json.dumps(material, ensure_ascii=False, indent=1)


def ask(tools: Tools, questions: Sequence[Inputs], key: str, kind: Mapping[str, Any]) -> dict[Inputs, str]:
    """Each question's reply, which is empty if the endpoint refused that question alone.

    The reply should hold `key`, and `kind` is the JSON schema of its value.
    """
    settings: tuple[object, ...] = tools.scorers.judge_url, tools.scorers.judge_model
    options: dict[str, Any] = {"temperature": 0}
    if tools.scorers.judge_schema:
        schema = {
            "type": "object",
            "properties": {key: kind},
            "required": [key],
            "additionalProperties": False,
        }
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": key, "schema": schema}}
        settings += (schema,)
    return tools.remembered("replies", settings, questions, lambda missing: _replies(missing, tools, options))


def _replies(questions: list[Inputs], tools: Tools, options: Mapping[str, Any]) -> Iterator[str]:
    import openai

    url, model = tools.scorers.judge_url, str(tools.scorers.judge_model)
    if not str(url).startswith(("http://", "https://")):
        raise InputError(f"--judge-url must be a base URL such as http://127.0.0.1:8000/v1, not {url!r}.")
    # A variable of its own, so that a key for OpenAI is never sent to another host.
    key = os.environ.get(KEY_VARIABLE) or "none"
    client = openai.OpenAI(base_url=url, api_key=key, max_retries=RETRIES, timeout=TIMEOUT_SECONDS)

    def reply(asked: Inputs) -> str:
        content = "\n\n".join(asked)
        try:
            response = client.chat.completions.create(
                model=model, messages=[{"role": "user", "content": content}], **options
            )
        except openai.BadRequestError as error:
            if error.code == "context_length_exceeded" or "context" in error.message.lower():
                return ""
            raise
        if not getattr(response, "choices", None):
            raise InputError(
                f"{url} did not answer as OpenAI's API does. Check --judge-url, which often ends in /v1."
            )
        return response.choices[0].message.content or ""

    pool = ThreadPoolExecutor(tools.scorers.judge_workers)
    try:
        yield from pool.map(reply, questions)
    except openai.OpenAIError as error:
        raise CounterpointError(
            f"The judge at {url} failed: {first_line(error)} Check the URL, the model and {KEY_VARIABLE}. "
            "Predictions and earlier replies are saved, so the same command goes on from here."
        ) from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        client.close()


def json_value(reply: str, key: str) -> Any:
    """What the reply's JSON holds under `key`. It is `None` if there is none, or more than one."""
    reply = reply.rpartition("</think>")[2]
    found = []
    for bracket in list(re.finditer(r"\{", reply))[:MAX_BRACKETS]:
        try:
            value = json.JSONDecoder().raw_decode(reply, bracket.start())[0]
        except (ValueError, RecursionError):
            continue
        if key in value and value[key] not in found:
            found.append(value[key])
    return found[0] if len(found) == 1 else None


def string_list(reply: str, key: str) -> list[str] | None:
    value = json_value(reply, key)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return [item.strip() for item in value if item.strip()]
    return None


def one_of(reply: str, key: str, options: Sequence[str]) -> str | None:
    """A reply that is just one of the options counts too."""
    value = json_value(reply, key)
    word = str(reply if value is None else value).strip(" \n.\"'`*[]").lower()
    return word if word in options else None
