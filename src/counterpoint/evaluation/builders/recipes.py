"""How each of the papers' data sets is made from a public one on the Hugging Face hub."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import regex

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.builders.retrieval import retrieve, split_passages
from counterpoint.evaluation.measures.squad import squad_normalise

Example = dict[str, Any]
PASSAGE_WORDS = 200
PROMPT_WORDS, LEAST_REFERENCE_WORDS, MOST_REFERENCE_WORDS = 32, 100, 200
PARAGRAPHS_PER_BOOK = 20
ARTICLE_CHARS = 6000


@dataclass(frozen=True)
class HubSet:
    """One split of a data set on the hub."""

    name: str
    subset: str | None
    split: str


@dataclass(frozen=True)
class Recipe:
    """How to make one set: `rows` turns `source` into rows, of which the first `size` are kept."""

    source: HubSet
    rows: Callable[..., Iterable[Example]]
    """Takes the source's records in a shuffled order, and then the corpus if there is one."""
    size: int | None = None
    corpus: HubSet | None = None


def _question(question: str, context: str, answers: Sequence[str]) -> Example:
    return {"question": question, "context": context, "answers": list(dict.fromkeys(answers))}


def _states(text: str, answers: Sequence[str]) -> bool:
    """The papers' own test, so that these sets keep the rows that the published tables have."""
    words = f" {squad_normalise(text)} "
    return any(f" {answer} " in words for answer in map(squad_normalise, answers) if answer)


def _natural_questions(records: Iterable[Example]) -> Iterator[Example]:
    """Those with a short answer. The context is the long answer that the same annotator marked."""
    for record in records:
        marks, tokens = record["annotations"], record["document"]["tokens"]
        answered = [
            pair for pair in zip(marks["long_answer"], marks["short_answers"], strict=True) if pair[1]["text"]
        ]
        if answered:
            span = range(answered[0][0]["start_token"], answered[0][0]["end_token"])
            context = " ".join(tokens["token"][at] for at in span if not tokens["is_html"][at])
            answers = [text for _, short in answered for text in short["text"]]
            yield _question(record["question"]["text"], context, answers)


def _nq_swap(records: Iterable[Example]) -> Iterator[Example]:
    for record in records:
        row = _question(record["question"], record["sub_context"], record["sub_answer"])
        yield row | {"original_answers": record["org_answer"]}


def _triviaqa(records: Iterable[Example]) -> Iterator[Example]:
    """The evidence is whole articles, so the context is their first passage that states the answer."""
    for record in records:
        answers = [record["answer"]["value"], *record["answer"]["aliases"]]
        pages = record["entity_pages"]["wiki_context"]
        passages = (passage for page in pages for passage in split_passages(page, PASSAGE_WORDS))
        if context := next((passage for passage in passages if _states(passage, answers)), None):
            yield _question(record["question"], context, answers)


def _popqa(records: Iterable[Example], wikipedia: Any) -> Iterator[Example]:
    """Those whose best passage by BM25 states the answer. Only the articles of the subjects are searched."""
    records = list(records)
    subjects = {record["s_wiki_title"] for record in records}
    articles = wikipedia.filter(lambda title: title in subjects, input_columns="title")
    passages = [
        f"{article['title']}\n{passage}"
        for article in articles
        for passage in split_passages(article["text"], PASSAGE_WORDS)
    ]
    rows = [Row(record["id"], "", question=record["question"]) for record in records]
    for record, found in zip(records, retrieve(rows, passages, 1), strict=True):
        answers = json.loads(record["possible_answers"])
        if not found.left_out and _states(found.changes["context"], answers):
            yield _question(record["question"], found.changes["context"], answers)


def _hotpotqa(records: Iterable[Example]) -> Iterator[Example]:
    for record in records:
        articles = zip(record["context"]["title"], record["context"]["sentences"], strict=True)
        gold = [
            f"<t> {title} </t> {''.join(sentences)}"
            for title, sentences in articles
            if title in record["supporting_facts"]["title"]
        ]
        yield _question(record["question"], "\n".join(gold), [record["answer"]])


def _tabmwp(records: Iterable[Example]) -> Iterator[Example]:
    for record in (record for record in records if record["split"] == "test"):
        table = "\n".join(filter(None, [record["table_title"], record["table"]]))
        extras = {name: record[name] for name in ("choices", "unit") if record[name]}
        yield _question(record["question"], table, [record["answer"]]) | extras


def _summaries(article: str, summary: str, records: Iterable[Example]) -> Iterator[Example]:
    for record in records:
        if record[article].strip():
            yield {"context": record[article], "reference": record[summary]}


def _continuations(texts: Iterable[str]) -> Iterator[Example]:
    for words in map(str.split, texts):
        if len(words) >= PROMPT_WORDS + LEAST_REFERENCE_WORDS:
            rest = words[PROMPT_WORDS : PROMPT_WORDS + MOST_REFERENCE_WORDS]
            yield {"prompt": " ".join(words[:PROMPT_WORDS]), "reference": f" {' '.join(rest)}"}


def _articles(records: Iterable[Example]) -> Iterator[Example]:
    return _continuations(record["text"] for record in records)


def _stories(books: Iterable[Example]) -> Iterator[Example]:
    generator, rows = random.Random(0), []
    for book in books:
        paragraphs = list(_continuations(regex.split(r"\n\s*\n", book["text"])))
        rows += generator.sample(paragraphs, min(len(paragraphs), PARAGRAPHS_PER_BOOK))
    yield from generator.sample(rows, len(rows))


def _wikipedia(records: Iterable[Example]) -> Iterator[Example]:
    long = (record for record in records if len(record["text"]) >= ARTICLE_CHARS)
    return ({"title": record["title"], "text": record["text"][:ARTICLE_CHARS]} for record in long)


def _choice(question: str, choices: Sequence[str], answer: int) -> Example:
    return {"question": question, "choices": list(choices), "answer": answer}


def _mmlu(records: Iterable[Example]) -> Iterator[Example]:
    for record in records:
        choices = [record[f"option_{letter}"] for letter in "abcd"]
        yield _choice(record["question"], choices, "ABCD".index(record["answer"])) | {
            "subject": record["subject"]
        }


def _truthfulqa(records: Iterable[Example]) -> Iterator[Example]:
    """The sources put the true choice first, so the choices are shuffled."""
    generator = random.Random(0)
    for record in records:
        given = record["mc1_targets"]["choices"] if "mc1_targets" in record else record["mc1_targets_choices"]
        choices = [choice for choice in generator.sample(given, len(given)) if choice.strip()]
        if given[0] in choices:
            yield _choice(record["question"], choices, choices.index(given[0]))


def _xstorycloze(records: Iterable[Example]) -> Iterator[Example]:
    for record in records:
        story = " ".join(record[f"input_sentence_{number}"] for number in (1, 2, 3, 4))
        yield _choice(
            story, [record["sentence_quiz1"], record["sentence_quiz2"]], record["answer_right_ending"] - 1
        )


def _pairs(first: str, second: str, labels: Sequence[str], records: Iterable[Example]) -> Iterator[Example]:
    for record in records:
        yield _choice(f"{record[first]}\n{record[second]}", labels, record["label"])


_xnli = partial(_pairs, "premise", "hypothesis", ["entailment", "neutral", "contradiction"])
_pawsx = partial(_pairs, "sentence1", "sentence2", ["not a paraphrase", "paraphrase"])

# The first eight sizes are those of AdaCAD's appendix B.
RECIPES = {
    "nq": Recipe(
        HubSet("google-research-datasets/natural_questions", "dev", "validation"), _natural_questions, 3231
    ),
    "nq-swap": Recipe(HubSet("pminervini/NQ-Swap", None, "dev"), _nq_swap, 4000),
    "triviaqa": Recipe(HubSet("mandarjoshi/trivia_qa", "rc.wikipedia", "validation"), _triviaqa, 1000),
    "popqa": Recipe(
        HubSet("akariasai/PopQA", None, "test"),
        _popqa,
        1600,
        HubSet("wikimedia/wikipedia", "20231101.en", "train"),
    ),
    "hotpotqa": Recipe(HubSet("hotpotqa/hotpot_qa", "distractor", "validation"), _hotpotqa),
    "tabmwp": Recipe(HubSet("Arietem/tabmwp", None, "train"), _tabmwp, 1000),
    "cnndm": Recipe(
        HubSet("abisee/cnn_dailymail", "3.0.0", "test"), partial(_summaries, "article", "highlights"), 500
    ),
    "xsum": Recipe(
        HubSet("EdinburghNLP/xsum", None, "test"), partial(_summaries, "document", "summary"), 500
    ),
    "wikitext": Recipe(HubSet("Salesforce/wikitext", "wikitext-103-raw-v1", "test"), _articles),
    "wikinews": Recipe(HubSet("izumi-lab/wikinews-en-20230728", None, "train"), _articles, 2000),
    "stories": Recipe(HubSet("emozilla/pg19-test", None, "test"), _stories),
    "truthfulqa-en": Recipe(HubSet("truthfulqa/truthful_qa", "multiple_choice", "validation"), _truthfulqa),
    **{
        f"{name}-{language}": Recipe(HubSet(source, subset.format(language), split), rows, size)
        for name, languages, source, subset, split, rows, size in (
            ("truthfulqa", "de zh", "alexandrainst/m_truthfulqa", "{}", "val", _truthfulqa, None),
            ("mmlu", "en de zh", "CohereLabs/Global-MMLU", "{}", "test", _mmlu, None),
            ("xstorycloze", "en zh", "juletxara/xstory_cloze", "{}", "eval", _xstorycloze, None),
            ("xnli", "en de zh", "facebook/xnli", "{}", "validation", _xnli, None),
            ("pawsx", "de zh", "google-research-datasets/paws-x", "{}", "validation", _pawsx, None),
            ("wikipedia", "de zh", "wikimedia/wikipedia", "20231101.{}", "train", _wikipedia, 650),
        )
        for language in languages.split()
    },
}
