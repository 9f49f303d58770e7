"""Splits text into the words that are looked for in the documents, each with its place and its kind."""

import unicodedata
from dataclasses import dataclass

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# Words that agree in this many first letters count as forms of one word, in any language.
STEM_LETTERS = 5

_ONES = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEENS = (
    "ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen",
    "nineteen",
)  # fmt: skip
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
# Alone, "one" is more often a pronoun.
_NUMBER_WORDS = {word: str(value) for value, word in enumerate(_ONES[1:] + _TEENS, 2)} | {
    f"{tens}-{ones}".rstrip("-"): f"{first}{second}"
    for first, tens in enumerate(_TENS, 2)
    for second, ones in enumerate(("", *_ONES))
}

_WORD = regex.compile(
    rf"""
    (?P<time>(?P<hour>\d\d?)(?::(?P<minute>\d\d?))?\ ?(?P<half>[ap])\.?m\b
        | (?P<hour>\d\d?):(?P<minute>\d\d?)\b)
    | (?P<number>(?:(?<![\w)%-])[-\u2212])?\d+(?:[.,]\d+)*)(?:(?:st|nd|rd|th)\b)?
    | (?:{"|".join(_TENS)})-(?:{"|".join(_ONES)})\b
    | (?P<initials>(?-i:\p{{Lu}}(?:\.\p{{Lu}})+)\b)
    | [{UNSPACED}]
    | [[\p{{L}}\p{{M}}]--[{UNSPACED}]]+
    """,
    regex.V1 | regex.VERBOSE | regex.IGNORECASE,
)
_FUNCTION_WORDS = (
    "a about after all also an and any are as at be because been before being both but by can could d did do "
    "does each for from had has have he her here him his how however i if in into is it its ll m may me "
    "might more most my of on one or other our out re s she should so some such t than that the their them "
    "then there these they this those to too up us ve very was we were what when where which while who whom "
    "whose why will with would you your"
)
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
# The t is that of "didn't".
NEGATIONS = frozenset({
    "no", "not", "t", "never", "cannot", "without", "nicht", "kein", "keine", "pas", "não", "не", "不", "没",
})  # fmt: skip


@dataclass(frozen=True, slots=True)
class Word:
    """One word, one number, or one character of a script that is written without spaces."""

    start: int
    end: int
    form: str
    """In lower case. A number or a time of day is spelled in one way, so that `1,000` equals `1000.0`."""
    is_number: bool
    is_capitalised: bool

    @property
    def singular(self) -> str:
        """The word without the s of an English plural."""
        return self.form.removesuffix("s")

    @property
    def stem(self) -> str:
        """What the forms of this word share."""
        return self.form if self.is_number else self.singular[:STEM_LETTERS]

    @property
    def has_content(self) -> bool:
        """False for English words such as `the`, which say nothing by themselves."""
        return self.form not in FUNCTION_WORDS


def find_words(text: str, start: int = 0, end: int | None = None) -> list[Word]:
    """Return the words of `text[start:end]`, with their places in `text`."""
    words = []
    for found in _WORD.finditer(text, start, end):
        form = unicodedata.normalize("NFKC", found[0]).casefold()
        form = form.replace(".", "") if found["initials"] else form
        number = _time(found) if found["time"] else _number(found["number"]) if found["number"] else None
        number = number or _NUMBER_WORDS.get(form)
        words.append(
            Word(found.start(), found.end(), number or form, number is not None, found[0][0].isupper())
        )
    return words


def folded(text: str) -> str:
    """Return the text in lower case, with straight apostrophes and single spaces, for matching phrases."""
    return " ".join(text.casefold().replace("\u2019", "'").split())


def _time(found: regex.Match) -> str:
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + (12 if found["half"].lower() == "p" else 0)
    return f"{hour}:{int(found['minute'] or 0):02}"


def _number(written: str) -> str:
    digits = "".join(str(unicodedata.decimal(character, character)) for character in written)
    digits = regex.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", digits).replace(",", ".").replace("\u2212", "-")
    digits = regex.sub(r"^0+(?=\d)", "", digits)
    return str(regex.sub(r"(?<=^-?\d+)\.00?$|(?<=^-?\d+\.[1-9])0$", "", digits))
