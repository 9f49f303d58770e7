"""Collects facts that a base model can state in English, and asks for each in English and in Indonesian."""

import random
import re
import tomllib
from pathlib import Path
from typing import Any

from babel import Locale

from counterpoint import LLM, Request
from counterpoint.evaluation.measures.answers import contains

ANSWER_TOKENS = 6
STOP = (".", "\n")
TEST_SHARE = 0.6

Fact = list[dict[str, Any]]
"""One fact's rows: the English one, then the Indonesian one."""


def candidate_facts() -> list[Fact]:
    """Return every fact of `forgetting_facts.toml`. An answer counts in either language."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    facts = []
    for relation, entry in table["relations"].items():
        prompts = entry["prompts"]
        for subject, *answers in entry["facts"]:
            accepted = [_name(answer, language) for language in prompts for answer in answers]
            rows = [
                {
                    "id": f"{relation}/{subject}/{language}",
                    "prompt": prompt.format(_name(subject, language)),
                    "answers": list(dict.fromkeys(accepted)),
                    "asked_in": language,
                }
                for language, prompt in prompts.items()
            ]
            facts.append(rows)
    return facts


def known_facts(base: LLM, facts: list[Fact]) -> list[Fact]:
    """Return the facts that the model states when it is asked in English."""
    requests = [
        Request(prompt=english["prompt"], max_tokens=ANSWER_TOKENS, stop=STOP) for english, _ in facts
    ]
    return [
        fact
        for fact, completion in zip(facts, base.generate(requests), strict=True)
        if any(contains(completion.text, answer) for answer in fact[0]["answers"])
    ]


def split_facts(facts: list[Fact]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the development rows and the test rows. A fact's two rows stay together."""
    tested = set(random.Random(0).sample(range(len(facts)), round(TEST_SHARE * len(facts))))
    development = [row for index, fact in enumerate(facts) if index not in tested for row in fact]
    return development, [row for index in sorted(tested) for row in facts[index]]


def _name(name: str, language: str) -> str:
    return str(Locale(language).territories[name]) if re.fullmatch("[A-Z]{2}", name) else name
