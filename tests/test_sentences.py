import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterpoint.sentences import sentence_spans, sentences


@pytest.mark.parametrize(
    "parts",
    [
        ["Die Frist endet am 3. Mai.", " Siehe z. B. Abs. 2 Nr. 5."],
        ["See Fig. 7d for the rest."],
        ["The mill closed in 1902.[4]", " It reopened later."],
        ["یہ ایک کتاب ہے۔", " وہ ایک قلم ہے۔"],  # noqa: RUF001
        ["It opened in 1990.", "🎉 Parking is free."],
        ["工厂在1902年关闭.", "后来重新开放."],
        ["好。", "行!"],
        ["The audit began in May.", " Priya Raman fell ill.", " Anna told me.", " See No. 5 and Art. 7."],
        ["El Sr. García llegó.", " Vive en EE. UU. desde 1990."],
        ["Dr. J. Smith paid $3.50, e.g. in cash.", ' "Why?" he asked.'],
        ["The old mill", "\nIt closed in 1902.", "\r\nIt is a museum."],
        ["name: The old mill by the river, near the stone bridge", "\nfare: 12 euros"],
        [
            "| The old mill by the river | 1902 | A museum now |",
            "\n| The new mill by the bridge | 1950 | In use |",
        ],
    ],
    ids=lambda parts: parts[0][:20],
)
def test_sentences(parts):
    assert sentences("".join(parts)) == [part.strip() for part in parts]


@pytest.mark.parametrize("width", [40, 60, 72, 80, 100])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_wrapped_paragraph_has_its_real_sentences(width, line_end):
    real = [
        "The mill on the River Aire closed in 1902 after a long strike by all of its workers in Leeds.",
        "It reopened later, under Dr. Smith of the Northern Milling Company, and it still stands today.",
        "Visitors can see it on Sundays.",
    ]
    wrapped = line_end.join(["A mill", "", *textwrap.wrap(" ".join(real), width)])
    assert [" ".join(sentence.split()) for sentence in sentences(wrapped)] == ["A mill", *real]


def test_figures_are_a_sentence_and_a_lists_markers_are_not():
    text = "1. Go north.\n2. Stop\n- Eat\n12. So.\n1901.\n"
    found = [text[start:end] for start, end in sentence_spans(text, numbers=True)]
    assert found == ["Go north.", "Stop", "Eat", "12.", "So.", "1901."]
    assert (sentences(" 42 "), sentences("")) == (["42"], [])


def test_a_long_quotation_is_split():
    assert len(sentences('{"review": "' + "The soup was hot and the bread was fresh. " * 10 + '"}')) == 10


@given(st.text(st.sampled_from(list('aB1 .!"(\n\r\t。好🎉\u2028\x85é\ud800'))))
def test_no_letter_is_lost_and_no_two_sentences_overlap(text):
    spans = sentence_spans(text, numbers=True)
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(edges)
    kept = "".join(text[start:end] for start, end in spans)
    assert list(filter(str.isalpha, kept)) == list(filter(str.isalpha, text))
