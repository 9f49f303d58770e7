"""Words the questions for the judge, caches its replies, and reads the values in them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from counterpoint.errors import warn
from counterpoint.evaluation.measures.tools import Inputs, Tools

# A reply's JSON is looked for at this many of its brackets.
MAX_BRACKETS = 200
_REASONING = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_REASONING_START = re.compile(rf"\s*(?:<{_REASONING}>|\[THINK\]|◁think▷|<\|channel\|>analysis)")
_REASONING_END = re.compile(rf"</{_REASONING}>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>")


def question(instruction: str, material: Mapping[str, Any]) -> Inputs:
    """Return a question for `ask`. The material goes in as JSON, so it cannot pass for the instruction."""
    return instruction, json.dumps(material, ensure_ascii=False, indent=1, default=str)


def ask(tools: Tools, questions: Sequence[Inputs], key: str, kind: Mapping[str, Any]) -> dict[Inputs, str]:
    """Return the judge's reply to each question.

    A reply should be a JSON object that holds `key`, and `kind` is the JSON schema of that value. A reply
    that was refused, filtered or cut off has no answer in it, and is asked for again on the next run.
    """
    # OpenAI's client takes a second to import, and most evaluations have no judge.
    from counterpoint.evaluation.measures.judge_client import JudgeClient

    scorers = tools.scorers
    judge = JudgeClient(str(scorers.judge_url), str(scorers.judge_model), scorers.judge_workers)
    settings: list[object] = [judge.url, scorers.judge_model]
    options = {}
    if scorers.judge_schema:
        schema = {
            "type": "object",
            "properties": {key: kind},
            "required": [key],
            "additionalProperties": False,
        }
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": key, "schema": schema}}
        settings.append(schema)

    def send(missing: list[Inputs]) -> Iterator[str]:
        return judge.replies(["\n\n".join(parts) for parts in missing], options)

    replies = tools.remembered("replies", settings, questions, send, keep=final_answer)
    if judge.refusal:
        if not any(replies.values()):
            raise judge.failure(f"It refused every question. {judge.refusal}")
        warn(f"The judge refused some questions, whose rows are left out. One reason: {judge.refusal}")
    if not judge.takes_temperature:
        warn("The judge does not take temperature 0, so it was asked at its own temperature.")
    return replies


def final_answer(reply: str) -> str:
    """Return what follows the reply's reasoning. That is nothing if the reasoning never ends."""
    answer = _REASONING_END.split(reply)[-1]
    return "" if "<think>" in answer or _REASONING_START.match(answer) else answer.strip()


def json_value(reply: str, key: str) -> Any:
    """Return what the reply's JSON holds under `key`, or `None` if it has no such value or several."""
    answer = final_answer(reply)
    found = []
    for bracket in list(re.finditer(r"\{", answer))[:MAX_BRACKETS]:
        try:
            value = json.JSONDecoder().raw_decode(answer, bracket.start())[0]
        except (ValueError, RecursionError):
            continue
        if key in value and value[key] not in found:
            found.append(value[key])
    return found[0] if len(found) == 1 else None


def string_list(reply: str, key: str) -> list[str] | None:
    """Return the strings that the reply lists under `key`, or `None` if it has no such list."""
    value = json_value(reply, key)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return [item.strip() for item in value if item.strip()]
    return None


def one_of(reply: str, key: str, options: Sequence[str]) -> str | None:
    """Return the lower-case option that the reply gives, under `key` or as its only word, or else `None`."""
    value = json_value(reply, key)
    word = str(final_answer(reply) if value is None else value).strip(" \n.\"'`*[]").lower()
    return word if word in options else None
