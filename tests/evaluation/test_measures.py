"""Each measure and interval against values worked out by hand, published, or from its reference library."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

from counterpoint import InputError
from counterpoint.evaluation import intervals
from counterpoint.evaluation.intervals import Estimate
from counterpoint.evaluation.measures.endpoint import one_of, string_list
from counterpoint.evaluation.measures.entailment import entailment_label
from counterpoint.evaluation.measures.overlap import rouge_l
from counterpoint.evaluation.measures.variety import distinct_share, text_diversity
from counterpoint.evaluation.raters import fleiss_kappa
from counterpoint.evaluation.runs import Corpus, Mean, Metric

FRACTION = Metric("m", "m")


def test_rouge_equals_the_library_on_english_and_reads_other_scripts():
    answer, gold = "The dogs weren't running to St. Ives in 2015.", "A dog runs, and runs_on, to Ives (2015)."
    expected = RougeScorer(["rougeL"], use_stemmer=True).score(gold, answer)["rougeL"].fmeasure
    assert rouge_l(answer, gold) == expected > 0.3
    assert rouge_l("我爱北京。", "我在北京") == pytest.approx(3 / 4)
    assert rouge_l("서울은 크다", "서울이 크다") == pytest.approx(4 / 5)
    assert rouge_l("Größe мир", "größe дом") == pytest.approx(1 / 2)
    assert rouge_l("", gold) == 0


def test_diversity_and_repetition():
    assert text_diversity("a b a b a b") == pytest.approx(2 / 5 * 2 / 4 * 2 / 3)
    assert distinct_share("好好好好好", 4) == 1 / 2
    assert (text_diversity("one two"), text_diversity(" ")) == (1, 0)


def test_wilsons_interval_has_its_published_values():
    found = Mean(dict(enumerate([1] * 81 + [0] * 182))).estimate(FRACTION, range(263))
    assert (found.low, found.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998
    none = Mean(dict.fromkeys(range(20), 0)).estimate(FRACTION, range(20))
    assert (none.low, none.high) == pytest.approx((0, 0.1611), abs=1e-4)


def test_paired_intervals():
    ours, theirs = (
        Mean(dict(enumerate([1] * 7 + [0] * 1 + [1] * 10))),
        Mean(dict(enumerate([0] * 7 + [1] * 11))),
    )
    found = ours.difference(FRACTION, theirs, range(18))
    reach = 1.959964 * math.sqrt((0.4 + 0.1 - 0.3**2) / 20)
    assert (found.value, found.low, found.high) == pytest.approx((6 / 18, 0.3 - reach, 0.3 + reach))

    first, second = np.random.default_rng(0).random((2, 30))
    found = Mean(dict(enumerate(first))).difference(FRACTION, Mean(dict(enumerate(second[:25]))), range(25))
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_rel(first[:25], second[:25]).confidence_interval()
    )
    assert found.rows == 25


def test_a_few_lucky_rows_are_no_clear_difference():
    assert Mean({0: 1, 1: 1}).difference(FRACTION, Mean({0: 0, 1: 0}), range(2)).sign == 0
    assert Mean({0: 0.9}).difference(FRACTION, Mean({0: 0.1}), range(1)).sign == 0


@pytest.mark.parametrize("kind", ["paired", "ratio"])
def test_intervals_cover_the_truth_about_95_times_in_100(kind):
    generator, hits = np.random.default_rng(1), 0
    for _ in range(1000):
        if kind == "paired":
            truth, found = (
                0.1,
                intervals.paired_proportions(generator.choice([1, 0, -1], 50, p=[0.15, 0.8, 0.05])),
            )
        else:
            sizes = generator.choice([1.0, 3.0], 50)
            truth, found = 2.5, intervals.mean(sizes + generator.normal(size=50), sizes)
        hits += found.low <= truth <= found.high
    assert 930 <= hits <= 985


def test_an_average_adds_errors_in_quadrature():
    found = intervals.combined([(0.5, Estimate(0.5, 0.2, 0.56, 10)), (0.5, Estimate(0.7, 0.3, 0.78, 10))])
    assert (found.value, found.low, found.high) == pytest.approx((0.6, 0.35, 0.65))


def test_a_corpus_figure_is_resampled_in_pairs():
    values = np.random.default_rng(0).random(100) * 0.8
    first, second = (
        Corpus(frozenset(range(100)), lambda rows, by=by: values[list(rows)].mean() + by) for by in (0.1, 0)
    )
    alone, change = first.estimate(FRACTION, range(100)), first.difference(FRACTION, second, range(100))
    assert alone.high - alone.value == pytest.approx(1.96 * stats.sem(values), rel=0.25)
    # Every pair of resamples differs by the same, which says nothing of the spread.
    assert (change.value, change.sign) == (pytest.approx(0.1), 0)


def test_fleiss_kappa():
    # Pairs agree on 1, 1/3 and 1 of the items, and by chance on (5 ** 2 + 4 ** 2) / 81.
    assert fleiss_kappa(np.array([[3, 0], [2, 1], [0, 3.0]])) == pytest.approx(
        (7 / 9 - 41 / 81) / (1 - 41 / 81)
    )
    assert fleiss_kappa(np.array([[2, 0], [2, 0.0]])) is None


@pytest.mark.parametrize(
    ("reply", "winner"),
    [
        ('{"winner": "A"}', "a"),
        ('Sure {so}.\n```json\n{"why": "x", "winner": "tie"}\n```', "tie"),
        ("**B**.", "b"),
        ('<think>{"winner": "A"}</think>{"winner": "B"}', "b"),
        ('{"winner": "A"} or {"winner": "B"}', None),
        ("A tie is unlikely, but both are good.", None),
        ('{"winner": "both"}', None),
        ("", None),
    ],
)
def test_a_judges_reply(reply, winner):
    assert one_of(reply, "winner", ("a", "b", "tie")) == winner


def test_a_listed_reply():
    assert [string_list(text, "k") for text in ('{"k": ["a", " "]}', '{"k": []}', '{"k": [1]}', "a")] == [
        ["a"],
        [],
        None,
        None,
    ]


def test_the_entailment_label_is_read_and_never_guessed():
    assert entailment_label("m", {"CONTRADICTION": 0, "ENTAILMENT": 2, "not_entailment": 1}) == 2
    with pytest.raises(InputError, match="no label for entailment"):
        entailment_label("sentiment", {"LABEL_0": 0, "LABEL_1": 1})


def test_rows_that_happen_to_agree_leave_room_for_doubt():
    unseen = 1.959964**2 / (3 + 1.959964**2)
    ours, theirs = Mean(dict.fromkeys(range(3), 0.75)), Mean(dict.fromkeys(range(3), 0.25))
    found = ours.estimate(FRACTION, range(3))
    assert (found.low, found.high) == pytest.approx((0.75 - 0.75 * unseen, 0.75 + 0.25 * unseen))
    assert ours.difference(FRACTION, theirs, range(3)).sign == 0


@pytest.mark.parametrize(
    ("metric", "least", "most"),
    [
        (FRACTION, 0, 1),
        (Metric("cosine", "", bounds=(-1, 1)), -1, 1),
        (Metric("percent", "", fraction=False, bounds=(0, 100)), 0, 100),
        (Metric("count", "", fraction=False), 0, math.inf),
    ],
)
@given(
    pairs=st.lists(st.tuples(*[st.sampled_from([0, 0.25, 0.9, 1])] * 2), min_size=1, max_size=8),
    weighted=st.booleans(),
)
def test_no_interval_is_of_zero_width_or_impossible(metric, least, most, pairs, weighted):
    rows = range(len(pairs))
    weights = {row: 1 + row for row in rows} if weighted else None
    scaled = least + (min(most, 100) - least) * np.array(pairs)
    ours, theirs = (Mean(dict(enumerate(values)), weights) for values in scaled.T)
    alone, change = ours.estimate(metric, rows), ours.difference(metric, theirs, rows)
    for found, lowest, highest in ((alone, least, most), (change, least - most, most - least)):
        if found.low is None:
            assert most == math.inf
        else:
            assert lowest <= found.low < found.high <= highest
            assert found.low - 1e-9 <= found.value <= found.high + 1e-9
    assert len(pairs) > 3 or change.sign == 0


def test_many_rows_that_all_differ_alike_are_a_clear_difference():
    count = Metric("count", "", fraction=False)
    found = Mean(dict.fromkeys(range(50), 5)).difference(count, Mean(dict.fromkeys(range(50), 3)), range(50))
    assert (found.sign, found.low < found.high) == (1, True)
