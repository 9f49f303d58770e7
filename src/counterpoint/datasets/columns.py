"""Decides which of a file's columns holds which field of a row."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from counterpoint.datasets.literals import parse_literal
from counterpoint.errors import InputError

OPTION_FIELDS = (
    "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed",
    "stop", "stop_token_ids", "beams", "length_penalty", "first_line", "ignore_eos", "truncate",
    "chat_template_kwargs", "method", "template", "tools", "presence_penalty", "frequency_penalty",
    "logit_bias", "response_format",
)  # fmt: skip
PROMPT_FIELDS = ("question", "context", "messages", "prompt", "text")
# Each field, with the other names that its column may have. Those after `/` count only if no other is there.
FIELDS = {
    "id": "/ uid qid question_id example_id custom_id request_id input_index",
    "question": "questions query user_input / input instruction",
    "context": "contexts document documents passage passages article retrieved_context retrieved_contexts "
    "retrieval_context retrieval_contexts / ctxs dialogue",
    "messages": "/ conversation",
    "prompt": "/ prefix",
    "contrast_prompt": "",
    "text": "",
    "topic": "",
    "answers": "gold_answers golden_answers ground_truths possible_answers",
    "answer": "gold_answer golden_answer correct_answer true_answer expected_answer expected_output "
    "expected_response ground_truth ground_truth_answer answer_key / gold expected ideal label target",
    "original_answers": "original_answer",
    "reference": "summary highlights reference_summary reference_answer continuation",
    "choices": "options endings",
    "unit": "",
    "language": "/ lang",
    "fact_source": "knowledge_source",
    **dict.fromkeys(OPTION_FIELDS, ""),
    "max_tokens": "/ max_completion_tokens max_new_tokens",
}
# Beside one of these, `answer` holds what some system wrote, as in Ragas's files. They are plain names.
_GOLD_NAME = re.compile(r"(gold|correct|true|expected|groundtruth|ideal|answerkey).*")
_REFERENCE_NAMES = ("reference", "referenceanswer")
_CHOICE_NAME = re.compile(r"(?:choice|option)?([a-j])|(?:choice|option)0?(\d\d?)")


def plain_name(name: object) -> str:
    """Return a column's name without what makes no difference: case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", str(name)).casefold()


def choice_label(name: object) -> str | None:
    """Return `b` for `B` or `option_b`, `2` for `Choice 2`, and `None` for a name that is no choice's."""
    match = _CHOICE_NAME.fullmatch(plain_name(name))
    return match[1] or match[2] if match else None


# For each plain name: its field, and its rank among that field's names, of which the lowest wins.
_USUAL_NAMES = {
    plain_name(name): (field, rank)
    for field, names in FIELDS.items()
    for rank, group in enumerate(f"{field} {names}".split("/"))
    for name in group.split()
}


class Columns:
    """Picks the fields out of records, by the usual column names and by those that the user chose."""

    def __init__(self, chosen: Mapping[str, str]) -> None:
        """`chosen` maps a field to a column, to a dotted path inside one, or to "" to leave it unread."""
        for field in chosen:
            if field not in FIELDS:
                raise InputError(f"--column names no field {field!r}. The fields are: {', '.join(FIELDS)}.")
        self._chosen = dict(chosen)
        self._known = {name: entry for name, entry in _USUAL_NAMES.items() if entry[0] not in chosen}
        for field, column in chosen.items():
            if column:
                self._known[plain_name(column)] = field, 0
                self._known[plain_name(column.split(".")[0])] = field, 0
        self.used: dict[str, str] = {}
        """The column that each field was last read from."""

    def field_of(self, name: object) -> str | None:
        """Return the field that a column of this name would be read as, if any."""
        return self._known.get(plain_name(name), (None, 0))[0]

    def header_score(self, names: Iterable[object]) -> int:
        """Return how many fields these names give, or 0 if none of them could make a prompt."""
        fields = {self.field_of(name) for name in names} - {None}
        return len(fields) if fields.intersection(PROMPT_FIELDS) else 0

    def pick(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return a record's values by field. Raises `InputError` if two columns could be one field."""
        rivals: dict[str, dict[str, int]] = defaultdict(dict)
        for name in record:
            field, rank = self._known.get(plain_name(name), ("", 0))
            if field and field not in self._chosen:
                rivals[field][name] = rank
        choices = {} if "choices" in self._chosen else _choices_in_columns(record)
        self._read_as_alpaca(record, rivals)
        _drop_empty_contexts(record, rivals)
        _drop_system_answer(record, rivals, has_choices=bool(choices) or "choices" in rivals)

        values: dict[str, Any] = {"choices": choices or None}
        for field, ranks in rivals.items():
            if ranks:
                self.used[field] = _best_column(field, ranks)
                values[field] = record[self.used[field]]
        for field, column in self._chosen.items():
            if column and (found := look_up(record, column)):
                values[field], self.used[field] = found[0], column
        return values

    def unseen(self) -> list[str]:
        """Return the chosen columns that no record has had so far."""
        return [column for field, column in self._chosen.items() if column and field not in self.used]

    def _read_as_alpaca(self, record: Mapping[str, Any], rivals: dict[str, dict[str, int]]) -> None:
        """In Alpaca's layout `instruction` asks, `input` is the context and `output` the reference."""
        names = {plain_name(name): name for name in rivals["question"]}
        if names.keys() - {"input"} != {"instruction"}:
            return
        if "input" in names:
            del rivals["question"][names["input"]]
            if "context" not in self._chosen:
                rivals["context"][names["input"]] = 0
        for name in record:
            if plain_name(name) == "output" and not self.field_of(name) and "reference" not in self._chosen:
                rivals["reference"][name] = 1


def look_up(record: Any, path: str) -> list[Any]:
    """Find the value under a column's name or a dotted path. It comes in a list, which is empty for none."""
    if isinstance(record, str):
        record = parse_literal(record)
    if isinstance(record, list):
        return [[value for item in record for value in look_up(item, path)]]
    if not isinstance(record, Mapping):
        return []
    if path in record:
        return [record[path]]
    values = {plain_name(name): value for name, value in record.items()}
    if plain_name(path) in values:
        return [values[plain_name(path)]]
    head, dot, rest = path.partition(".")
    return look_up(values.get(plain_name(head)), rest) if dot else []


def _best_column(field: str, ranks: Mapping[str, int]) -> str:
    best, *tied = sorted(name for name, rank in ranks.items() if rank == min(ranks.values()))
    if tied:
        raise InputError(
            f"the columns {best!r} and {tied[0]!r} could each be the {field}. Choose one, as in "
            f"--column '{field}={best}'."
        )
    return best


def _is_filled(value: object) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is not None and not is_nan and str(value).strip() not in ("", "[]")


def _drop_empty_contexts(record: Mapping[str, Any], rivals: dict[str, dict[str, int]]) -> None:
    """DeepEval writes both `context` and `retrieval_context`, of which one is often empty or a copy."""
    ranks = rivals["context"]
    if len(ranks) > 1:
        distinct = {str(record[name]): name for name in reversed(ranks) if _is_filled(record[name])}
        rivals["context"] = {name: ranks[name] for name in distinct.values()}


def _drop_system_answer(
    record: Mapping[str, Any], rivals: dict[str, dict[str, int]], *, has_choices: bool
) -> None:
    """Leave `answer` unread where another column says that it is the gold."""
    answers = rivals["answer"]
    bare = next((name for name in answers if plain_name(name) == "answer"), None)
    if bare is None:
        return
    if any(_GOLD_NAME.fullmatch(plain_name(name)) for name in [*answers, *rivals["answers"]]):
        del answers[bare]
    elif _is_filled(record[bare]) and not has_choices:
        for name in rivals["reference"]:
            if plain_name(name) in _REFERENCE_NAMES and _is_filled(record[name]):
                rivals["answer"] = {name: 0}


def _choices_in_columns(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the choices by label, where each has a column: A, B, C, or option_1, option_2."""
    found = {label: value for name, value in record.items() if (label := choice_label(name))}
    if not any(found.keys() >= first_two for first_two in ({"a", "b"}, {"1", "2"}, {"0", "1"})):
        return {}
    labels = sorted(found, key=lambda label: label.zfill(2))
    while len(labels) > 2 and found[labels[-1]] in (None, ""):
        labels.pop()
    choices = {label: found[label] for label in labels}
    return choices if any(map(_is_filled, choices.values())) else {}
