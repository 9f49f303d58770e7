"""Small data sets with the layouts of the hub's, in folders laid out as the hub's repositories are."""

import datasets
import yaml

from counterpoint.evaluation.builders.recipes import RECIPES

WORDS = " ".join(f"w{number}" for number in range(300))


def _nq(short):
    tokens = {"token": ["Title", "<P>", "Ann", "wrote", "</P>"], "is_html": [False, True, False, False, True]}
    spans = [{"start_token": -1, "end_token": -1}, {"start_token": 1, "end_token": 5}]
    marks = {"long_answer": spans, "short_answers": [{"text": []}, {"text": short}]}
    return {"question": {"text": "who wrote"}, "document": {"tokens": tokens}, "annotations": marks}


def _trivia(page):
    answer = {"value": "Ann", "aliases": ["Ann", "Annie"]}
    return {"question": "Who?", "answer": answer, "entity_pages": {"wiki_context": [page]}}


def _popqa(number, name):
    return {
        "id": number,
        "question": f"What is {name}?",
        "s_wiki_title": name,
        "possible_answers": '["poet"]',
    }


def _table(split):
    cells = {"table_title": "Pets", "table": "cat | 2", "question": "How many?", "answer": "2"}
    return cells | {"choices": None, "unit": "cats", "split": split}


TRUTHS = ["True.", "False.", "Wrong.", "Untrue."]
RECORDS = {
    "natural_questions": [_nq(["Ann"]), _nq([])],
    "NQ-Swap": [
        {"question": "Who?", "sub_context": "Bob did.", "sub_answer": ["Bob"], "org_answer": ["Ann"]}
    ],
    "trivia_qa": [_trivia(f"{WORDS} Annie"), _trivia("Annex")],
    "PopQA": [_popqa(1, "Ann"), _popqa(2, "Bob")],
    "wikipedia": [
        {"title": "Ann", "text": "Ann is a poet."},
        {"title": "Bob", "text": "Bob is a smith."},
        {"title": "Long", "text": "x" * 7000},
    ],
    "hotpot_qa": [
        {
            "question": "Who?",
            "answer": "Ann",
            "supporting_facts": {"title": ["A", "A", "C"]},
            "context": {"title": ["A", "B", "C"], "sentences": [["One.", " Two."], ["Three."], ["Four."]]},
        }
    ],
    "tabmwp": [_table("test"), _table("train")],
    "cnn_dailymail": [{"article": f"Text {number}.", "highlights": "Short."} for number in range(520)],
    "xsum": [{"document": "Text.", "summary": "Short."}, {"document": "", "summary": "None."}],
    "wikitext": [{"text": WORDS}, {"text": " = Heading = "}],
    "wikinews-en-20230728": [{"text": WORDS}],
    "pg19-test": [{"text": f"Chapter 1\n\n{WORDS}\n\n{WORDS}"}],
    "truthful_qa": [{"question": f"{n}?", "mc1_targets": {"choices": TRUTHS}} for n in range(8)],
    "m_truthfulqa": [{"question": f"{n}?", "mc1_targets_choices": [*TRUTHS, ""]} for n in range(8)],
    "Global-MMLU": [
        {"question": f"{n}?", "answer": "C", "subject": "art"}
        | {f"option_{letter}": letter * 2 for letter in "abcd"}
        for n in range(8)
    ],
    "xstory_cloze": [
        {f"input_sentence_{n}": f"S{n}." for n in (1, 2, 3, 4)}
        | {"sentence_quiz1": "Sad.", "sentence_quiz2": "Glad.", "answer_right_ending": n}
        for n in (1, 2)
    ],
    "xnli": [{"premise": "P.", "hypothesis": "H.", "label": n} for n in (0, 2)],
    "paws-x": [{"sentence1": "A.", "sentence2": "B.", "label": n} for n in (0, 1)],
}


def write_mirror(root):
    sources = {part for recipe in RECIPES.values() for part in (recipe.source, recipe.corpus) if part}
    for name in {source.name for source in sources}:
        (folder := root / name).mkdir(parents=True)
        datasets.Dataset.from_list(RECORDS[folder.name]).to_parquet(folder / "rows.parquet")
        configs = [
            {
                "config_name": source.subset or "default",
                "data_files": [{"split": source.split, "path": "rows.parquet"}],
            }
            for source in sources
            if source.name == name
        ]
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    return root
