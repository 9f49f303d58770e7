"""Splits an answer into the words that `match`, `exact` and `f1` compare.

Case, width, articles and most punctuation are dropped. What makes a number or a name is kept: a sign, a
decimal point, the `++` of `C++`. Each number is spelled in one way, so that `1.0` and `1` are the same word.
"""

import functools
import math
import unicodedata
from contextlib import suppress
from decimal import Decimal

import regex
from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol

from counterpoint.words import UNSPACED

_BY_CHARACTER = rf"{UNSPACED}\p{{Hangul}}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_BY_CHARACTER}]]"
_ALPHANUMERIC = rf"[{_LETTER}0-9]"
_HAN_DIGIT = "[〇零一二两兩三四五六七八九]"
_HAN_POWER = "[十百千万萬亿億]"
_SAME_CHARACTER = str.maketrans(
    {
        "\u2212": "-", "\u2013": "-", "\u2010": "-", "\u2012": "-", "\u2019": "'", "\u2044": "/",
        "\u266f": "#", "\u066b": ".", "\u066c": "", "\u066a": "%",
    }
)  # fmt: skip
_SAME_WORD = {"&": "and", "percent": "%", "dollar": "$", "dollars": "$", "euro": "€", "euros": "€"}

# Applied in order before NFKC, which would run these into their neighbours: 10² into 102, and 1½ into 11/2.
_BEFORE_FOLDING = (
    (regex.compile(r"[\p{Cf}™®©°\ufe0f]"), ""),
    (regex.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])"), "^"),
    (regex.compile(r"(?<=\d0)['\u2019](?=s\b)"), ""),
    (regex.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])"), " "),
    (regex.compile(r"(?<=\d)[\u00a0\u2009\u202f'\u2019](?=\d{3}(?!\d))"), ""),
)
_SPACED_THOUSANDS = regex.compile(r"(?<![\d.,])[1-9]\d{0,2}(?: \d{3})+(?!\d)")
_CURRENCY_FIRST = regex.compile(r"(\p{Sc}) ?(-?\.?\d+(?:[.,]\d+)*)")
_INNER_MARK = regex.compile(rf"(?<={_LETTER})(?:[-'](?={_ALPHANUMERIC})|\.(?={_LETTER}))", regex.V1)
_ARTICLE = regex.compile(
    rf"""(?<![{_ALPHANUMERIC}'.-])
    (?: (?i:the|an)(?![{_ALPHANUMERIC}-])
      # The A of "vitamin A" or "A. Paris" is no article.
      | (?:a|(?<=(?:^|[.!?:\n])\W*)A)(?=\ ["'*(]*\w)
    )""",
    regex.V1 | regex.VERBOSE,
)
_ANY_A_BEFORE_A_WORD = regex.compile(r"(?<!\S)A(?= \w)")
_WORD = regex.compile(
    rf"""
    [0-9]{{3}}0s\b                                            # a decade
    | (?P<sign>(?<![{_ALPHANUMERIC}%)\p{{Sc}}-])[-+])?
    (?P<number>(?:[0-9]+|(?<![{_ALPHANUMERIC}.])(?=\.[0-9]))(?:[.,:/][0-9]+)*)
    (?:e(?P<exponent>[-+]?[0-9]{{1,2}})(?!{_ALPHANUMERIC}))?
    | (?<!{_ALPHANUMERIC}){_LETTER}{{1,2}}-(?![\w-])          # a grade or a blood group
    | (?:(?<!\S)\.)?{_LETTER}{_ALPHANUMERIC}*                 # a word, or .NET
      (?:(?<=[0-9])(?:\.[0-9]+)+|(?<=n)'t\b|\+\+|[+\#♭](?!{_ALPHANUMERIC}))?
    | (?:{_HAN_DIGIT}*{_HAN_POWER})+{_HAN_DIGIT}*
    | [[{_BY_CHARACTER}\p{{L}}\p{{N}}\p{{Sm}}\p{{Sc}}\p{{So}}%&^]--[|~]]
    """,
    regex.V1 | regex.VERBOSE,
)


def words(text: str, language: str | None = None, *, joined: bool = False) -> list[str]:
    """The words of `text`, or its characters in Korean and in scripts that are written without spaces.

    `language` is a code or a name, such as `de` or `German`. It says whether `1.000` is one or a thousand,
    and whether a, an and the are articles. Without it, English conventions hold.

    `e-mail`, `U.S.`, `O'Brien` and `1 000` can be read as two words or as one. `joined` reads them as one.
    """
    locale = find_locale(language)
    point = get_decimal_symbol(locale) if locale else "."
    text = _folded(text)
    if point == "," or joined:
        text = _SPACED_THOUSANDS.sub(lambda found: found[0].replace(" ", ""), text)
    text = _CURRENCY_FIRST.sub(r"\2 \1 ", text)
    if joined:
        text = _INNER_MARK.sub("", text)
    if locale is None or locale.language == "en":
        text = _ARTICLE.sub("", _ANY_A_BEFORE_A_WORD.sub("a", text) if joined else text)
    # Case folding gives the Turkish İ a second dot.
    text = text.casefold().replace("i\u0307", "i").replace("per cent ", "% ")

    found = []
    for word in _WORD.finditer(text):
        if word["number"]:
            numbers = _numbers(word["number"], word["exponent"], point)
            if word["sign"] == "-" and numbers[0] != "0":
                numbers[0] = f"-{numbers[0]}"
            found += numbers
        else:
            found.append(_SAME_WORD.get(word[0], word[0]))
    return found


@functools.lru_cache(maxsize=256)
def find_locale(language: str | None) -> Locale | None:
    """The locale for a code such as `pt-BR`, or for a language's English name. `None` if it is neither."""
    if not language:
        return None
    codes = {name.casefold(): code for code, name in Locale("en").languages.items()}
    code = codes.get(language.casefold(), language).replace("-", "_")
    # Not every pair of a language and a region has a locale.
    for candidate in (code, code.partition("_")[0]):
        with suppress(ValueError, UnknownLocaleError):
            return Locale.parse(candidate)
    return None


def _folded(text: str) -> str:
    """The text with one spelling for each character, and ASCII digits."""
    for pattern, replacement in _BEFORE_FOLDING:
        text = pattern.sub(replacement, text)
    text = unicodedata.normalize("NFKC", text).replace("°", "").translate(_SAME_CHARACTER)
    return "".join(str(unicodedata.decimal(char, char)) for char in text)


def _numbers(written: str, exponent: str | None, point: str) -> list[str]:
    """A run of digits and separators as one number. A date, time or version stays whole, and a list parts."""
    if fraction := regex.fullmatch(r"([1-9]\d{0,2})/([1-9]\d{0,2})", written):
        top, bottom = int(fraction[1]), int(fraction[2])
        # 120/80 and 24/7 are not quotients.
        if top < bottom and math.gcd(top, bottom) == 1:
            return [f"{top / bottom:.15g}"]
    # The language's convention comes first. The other serves only where that cannot read the digits.
    for decimal_point in (",", ".") if point == "," else (".", ","):
        if (value := _decimal(written, decimal_point)) is not None:
            digits = f"{Decimal(f'{value}e{exponent or 0}'):f}"
            return [digits.rstrip("0").removesuffix(".") if "." in digits else digits]
    return [regex.sub(r"(?<!\d)0(?=\d(?!\d))", "", part) for part in written.split(",")]


def _decimal(written: str, point: str) -> str | None:
    """The number as Python writes it, if `point` can be its decimal point. 007 is a code, not a number."""
    separator = "." if point == "," else ","
    whole, _, decimals = written.partition(point)
    grouped = rf"[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    if regex.fullmatch(rf"\d{{0,2}}|[1-9]\d*|{grouped}", whole) and (decimals.isdigit() or not decimals):
        return f"{whole.replace(separator, '') or 0}.{decimals or 0}"
    return None
