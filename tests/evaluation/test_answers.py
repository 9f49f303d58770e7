"""`match`, `exact` and `f1`, the papers' measures beside them, and the test of declining."""

import pytest

from counterpoint.checking.declining import declines
from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.answers import SCORES, contains, equals, token_f1
from counterpoint.evaluation.measures.squad import squad_exact, squad_f1, substring

DIFFERENT = [
    ("2.5 mg", "25 mg"), ("2.5 mg", "5 mg"), ("-5 °C", "5 °C"), ("\u22125", "5"), ("C#", "C++"), ("C", "C++"),
    ("F#", "F"), ("5", "25 days"), ("5", "5.5"), ("1.5", "15"), (".23", "23"), ("1/2", "12"), ("1", "1/2"),
    ("3:30", "330"), ("10-12", "1012"), ("120/80", "150/100"), ("1.2.3", "12.3"), ("v2.5", "v25"),
    ("10²", "102"), ("1½", "11/2"), ("007", "7"), ("$5", "€5"), ("5%", "5 mg"), ("<5", ">5"), ("-$5", "$5"),
    ("A+", "A-"), ("O-", "O"), ("vitamin A", "vitamin C"), ("B12", "12"), (".NET", "net"), ("Ann", "Annie"),
    ("no", "not known"), ("male", "female"), ("can", "can't"), ("1,000", "1"), ("2,5", "25"),
    ("8分", "308分"), ("1990", "1990s"), ("B", "B♭"),
    ("五天", "二十五天"), ("是-5度", "是5度"), ("A", "a vitamin"), ("1e3", "13"), ("x", ""), ("The", ""),
]  # fmt: skip
EQUAL = [
    ("308分", "３０８ 分"),  # noqa: RUF001
    ("1", "1.0"), ("2.50", "2.5"), ("0.5", ".5"), ("1/2", "0.5"), ("½", "0.5"),
    ("1,000", "1000"), ("1,00,000", "100000"), ("1\u202f000", "1000"), ("1'000", "1000"), ("1e3", "1000"),
    ("٣٠٨", "308"), ("\u22125", "-5"), ("+5", "5"), ("5mg", "5 mg"), ("5 °C", "5℃"), ("50%", "50 percent"),
    ("$1,200.50.", "1200.5"), ("€5", "5 €"), ("$5", "5 dollars"), ("9:00", "09:00"), ("May 05", "May 5"),
    ("1990\u20131995", "1990-1995"), ("COVID-19", "covid 19"), ("GPT-4", "GPT4"), ("e-mail", "email"),
    ("U.S.", "US"), ("O\u2019Brien", "OBrien"), ("The Beatles.", "beatles"), ("A cat", "cat"), ("A.", "A"),
    ("Once Upon A Time", "once upon a time"), ("Jose\u0301 \u201cPepe\u201d", "José Pepe"), ("**23**", "23"),
    ("(23).", "23"), ("23。", "23"), ("Straße", "STRASSE"), ("İzmir", "izmir"), ("R&B", "R and B"),
    ("1 000", "1000"), ("1990's", "1990s"),
    ("C♯", "c#"), ("!!!", "!!!"), ("Vitamin A", "vitamin a"), ("co\u00adoperate", "cooperate"),
]  # fmt: skip


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_another_number_or_name_is_another_answer(first, second):
    for answer, gold in [(first, second), (second, first)] if second else [(second, first)]:
        assert not equals(answer, gold)
        assert token_f1(answer, gold) < 1
    assert not contains(f"It is {second}.", first)


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_another_spelling_is_the_same_answer(first, second):
    for answer, gold in ((first, second), (second, first)):
        assert [compare(answer, gold) for compare in (contains, equals, token_f1)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        (" It has 23 episodes\nQ:", "23", (1, 0, 1 / 3)),
        ("Paris", "Paris, France", (0, 0, 2 / 3)),
        ("25 mg", "2.5 mg", (0, 0, 1 / 2)),
        ("Raman's team", "Raman", (1, 0, 1 / 2)),
        ("From 1990-1995.", "1995", (1, 0, 1 / 2)),
        ("- 5\n- 6", "5", (1, 0, 2 / 3)),
        ("1,2,3", "2", (1, 0, 1 / 2)),
        ("Vitamin A is", "vitamin A", (1, 0, 4 / 5)),
        ("是北京。", "北京市", (0, 0, 2 / 3)),
        ("서울입니다", "서울", (1, 0, 4 / 7)),
    ],
)
def test_match_exact_and_f1_of_longer_answers(answer, gold, expected):
    assert [compare(answer, gold) for compare in (contains, equals, token_f1)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("language", "gold", "same", "other"),
    [
        ("de", "1.000", "1000", "1"),
        ("German", "1.234,5", "1234,50", "12345"),
        ("de-US", "1.000", "1000", "1"),
        ("de-DE", "2,5", "2.5", "25"),
        ("de", "1,000", "1", "1000"),
        ("de", "an Bord", "An Bord.", "Bord"),
        ("de_CH", "1'000.5", "1000.5", "10005"),
        ("fr", "1 000,5", "1000,5", "1"),
        ("pt-BR", "1.000", "1000", "1"),
        ("en", "1.000", "1", "1000"),
        (None, "1.000", "1", "1000"),
        ("Python", "1,000", "1000", "1"),
    ],
)
def test_numbers_are_read_in_the_rows_language(language, gold, same, other):
    row = Row(1, "line 1", answers=(gold,), language=language)
    assert [score(row, {"text": same}) for score in SCORES.values()] == [1, 1, 1]
    assert [SCORES[name](row, {"text": other}) for name in ("match", "exact")] == [0, 0]


def test_a_gold_stored_as_a_number_has_no_language():
    row = Row(1, "line 1", answers=("1.234",), language="de", cells={"answer": 1.234})
    assert [SCORES["exact"](row, {"text": text}) for text in ("1,234", "1234")] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        (" It has 23 episodes\nQ:", "23", (1, 0, 1 / 3)),
        ("The Beatles.", "beatles", (1, 1, 1)),
        ("25 mg", "2.5 mg", (1, 1, 1)),
        ("25 days", "5", (1, 0, 0)),
        ("-5", "5", (1, 0, 1)),
        ("\u22125", "-5", (1, 1, 0)),
        ("$1,200.50.", "1200.5", (1, 1, 0)),
        ("1/2", "0.5", (0, 1, 0)),
        ("是北京。", "北京市", (0, 0, 2 / 3)),
        ("a vitamin", "A", (0, 0, 0)),
        ("A.", "A", (1, 1, 1)),
        ("", "The", (0, 0, 0)),
    ],
)
def test_the_papers_measures(answer, gold, expected):
    scores = [compare(answer, gold) for compare in (substring, squad_exact, squad_f1)]
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize(
    "answer",
    [
        "", "Unanswerable", "Unknown.", "N/A", "I don\u2019t know.", "I'm not sure.", "Not mentioned.",
        "The text provided doesn't say who.", "That cannot be determined.", "Sorry, I can't answer that.",
        "There is no information about the fare.", "The answer is not in the provided documents.",
        "Das weiß ich nicht.", "Je ne sais pas.", "No lo sé.", "文中没有提到。", "わかりません",
    ],
)  # fmt: skip
def test_declining(answer):
    assert declines(answer)


@pytest.mark.parametrize(
    "answer", ["Paris", "No.", "No, it does not fly.", "The Unknown Soldier", "It is not in France.", "0"]
)
def test_answering_is_not_declining(answer):
    assert not declines(answer)


def test_an_answer_cut_off_before_it_began_has_not_declined():
    row = Row(1, "line 1", unanswerable=True)
    assert [SCORES["match"](row, {"text": "", "finish_reason": end}) for end in ("stop", "length")] == [1, 0]
