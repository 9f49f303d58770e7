"""Telling languages apart, and choosing scorers that can read them."""

import pytest
from evaluating import script_answers
from files import read_lines, write_lines

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.config import Scorers
from counterpoint.evaluation.measures.language import detected_language
from counterpoint.evaluation.measures.scorer_models import MULTILINGUAL, fit_scorers
from counterpoint.evaluation.runs import Dataset

ENGLISH = "The old river flows to the far north of the country."
GERMAN = "Der alte Fluss fließt in den hohen Norden des Landes."


@pytest.mark.parametrize(
    ("text", "language"),
    [
        *((text, None) for text in ("the Bronx size", "ok", "IBM Cloud", "1984", "", "?!", "and in 2020?")),
        (ENGLISH, "en"),
        (GERMAN, "de"),
        ("这条河流向哪里？", "zh"),  # noqa: RUF001
        ("哪位德国将军出生于柏林?", "zh"),
    ],
)
def test_a_language_is_named_only_if_the_text_shows_it(text, language):
    assert detected_language(text) == language


def test_a_short_turn_takes_its_conversations_language_or_is_left_out(
    cli, chat_folder, tmp_path, out, monkeypatch
):
    def turns(*texts):
        roles = ["user", "assistant", "user"]
        return {
            "messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        }

    cases = [
        (turns("the Bronx size"), ENGLISH, None),
        (turns("Which boroughs does New York have?", "Five.", "the Bronx size"), ENGLISH, 1),
        (turns("Which boroughs does New York have?", "Five.", "the Bronx size"), GERMAN, 0),
        (turns("the Bronx size") | {"language": "de-AT"}, GERMAN, 1),
        (turns("Which boroughs does New York have?"), "Bronx", None),
        (turns("Which boroughs does New York have?"), "", 0),
    ]
    rows, answers, expected = zip(*cases, strict=True)
    script_answers(monkeypatch, {"plain": answers})
    flags = "--model", chat_folder, "--method", "plain", "--measure", "language", "--output", out
    assert cli("eval", write_lines(tmp_path / "a.jsonl", rows), *flags).status == 0
    scores = [row["systems"]["plain"]["scores"] for row in read_lines(out / "rows.jsonl")]
    assert tuple(row.get("same_language") for row in scores) == expected


def test_default_scorers_follow_the_language_and_named_ones_stay():
    english, german = (Dataset("a", "summary", [Row(1, "a", context=(text,))]) for text in (ENGLISH, GERMAN))
    given, measures = Scorers(bertscore_model="mine"), ["rouge", "bertscore", "entailment"]
    assert fit_scorers(given, {english: measures}) == given
    expected = given.model_dump() | {"entailment_model": MULTILINGUAL["entailment"]}
    assert fit_scorers(given, {english: measures, german: measures}).model_dump() == expected
