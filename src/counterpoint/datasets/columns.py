"""Which of a file's columns holds which field of a row."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from counterpoint.errors import InputError

OPTION_FIELDS = (
    "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed",
    "stop", "stop_token_ids", "beams", "length_penalty", "first_line", "ignore_eos", "truncate",
    "chat_template_kwargs", "method", "template", "tools", "presence_penalty", "frequency_penalty",
    "logit_bias", "response_format",
)  # fmt: skip
# Besides its own name, a field has usual names, and after `/` some that count only in their absence.
_NAMES = {
    "id": "/ uid qid question_id example_id custom_id request_id input_index",
    "question": "questions query user_input / input instruction",
    "context": "contexts document documents passage passages article retrieved_contexts / ctxs dialogue",
    "messages": "/ conversation",
    "prompt": "/ prefix",
    "contrast_prompt": "",
    "text": "",
    "topic": "",
    "answers": "gold_answers ground_truths possible_answers",
    "answer": "gold_answer correct_answer expected_answer ground_truth answer_key / gold expected label "
    "target",
    "original_answers": "original_answer",
    "reference": "summary highlights reference_summary reference_answer continuation",
    "choices": "options endings",
    "unit": "",
    "language": "/ lang",
    "fact_source": "knowledge_source",
    **dict.fromkeys(OPTION_FIELDS, ""),
    "max_tokens": "/ max_completion_tokens max_new_tokens",
}
PROMPT_FIELDS = ("question", "context", "messages", "prompt", "text")
_ONE_CHOICE = re.compile(r"(?:choice|option)?([a-j])|(?:choice|option)(\d\d?)")


def plain_name(name: object) -> str:
    """Letter case, spaces, hyphens and underscores make no difference to a column's name."""
    return re.sub(r"[\s_-]+", "", str(name)).casefold()


_KNOWN = {
    plain_name(name): (field, rank)
    for field, names in _NAMES.items()
    for rank, group in enumerate(f"{field} {names}".split("/"))
    for name in group.split()
}


class Columns:
    def __init__(self, chosen: Mapping[str, str]) -> None:
        """`chosen` maps a field to a column, to a dotted path inside one, or to nothing."""
        if unknown := [field for field in chosen if field not in _NAMES]:
            raise InputError(f"--column names no field {unknown[0]!r}. The fields are: {', '.join(_NAMES)}.")
        self._chosen = dict(chosen)
        self._known = {name: entry for name, entry in _KNOWN.items() if entry[0] not in chosen}
        for field, column in chosen.items():
            if column:
                self._known[plain_name(column)] = self._known[plain_name(column.split(".")[0])] = field, 0
        self.used: dict[str, str] = {}
        """The column that each field has been read from so far."""

    def field_of(self, name: object) -> str | None:
        return self._known.get(plain_name(name), (None, 0))[0]

    def header_score(self, names: Iterable[object]) -> int:
        """How many fields these names give, or 0 if none of them could make a prompt."""
        fields = {self.field_of(name) for name in names} - {None}
        return len(fields) if fields.intersection(PROMPT_FIELDS) else 0

    def pick(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """A record's values by field. Raises for columns that cannot be told apart."""
        claims = defaultdict(list)
        for name in record:
            field, rank = self._known.get(plain_name(name), ("", 0))
            if field and field not in self._chosen:
                claims[field].append((rank, name))
        values = {}
        for field, rivals in claims.items():
            (rank, name), *others = sorted(rivals)
            if others and others[0][0] == rank:
                raise InputError(
                    f"the columns {name!r} and {others[0][1]!r} could each be the {field}. Choose one, as "
                    f"in --column '{field}={name}'."
                )
            values[field], self.used[field] = record[name], name
        for field, column in self._chosen.items():
            if column and (found := look_up(record, column)):
                values[field], self.used[field] = found[0], column
        if "choices" not in values and "choices" not in self._chosen:
            values["choices"] = _spread_choices(record)
        return values

    def unseen(self) -> list[str]:
        return [column for field, column in self._chosen.items() if column and field not in self.used]


def look_up(record: Any, path: str) -> list[Any]:
    """The value under a column's name or a dotted path, in a list that is empty if there is none."""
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


def _spread_choices(record: Mapping[str, Any]) -> list[Any] | None:
    """Choices kept one to a column: A, B, C, or option_1, option_2."""
    matches = ((_ONE_CHOICE.fullmatch(plain_name(name)), value) for name, value in record.items())
    found = {match[1] or match[2]: value for match, value in matches if match}
    if not (found.keys() >= {"a", "b"} or found.keys() >= {"1", "2"}):
        return None
    choices = [found[key] for key in sorted(found, key=lambda key: key.zfill(2))]
    while choices and choices[-1] in (None, ""):
        choices.pop()
    return choices
