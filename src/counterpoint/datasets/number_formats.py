"""Writes a number as a spreadsheet shows it, for plain formats: decimals, percentages, money and units."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

# Quoted or escaped text, a currency such as [$€-407], a colour, padding, or a sign that stands for itself.
_LITERAL = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]*)[^\]]*\]|\[[A-Za-z]+\]|[_*].'
    r"|(?P<sign>[-+()$€£¥ \xa0%])"
)
_DIGITS = re.compile(r"(?P<whole>[#0]+(?:,[#0]+)*)(?:\.(?P<fraction>0*#*))?")
# A double has up to 309 digits before its point, and a format up to 30 after it.
_AS_EXCEL_ROUNDS = Context(prec=400, rounding=ROUND_HALF_UP)


def format_number(value: int | float, number_format: str) -> str | None:
    """Return `value` as Excel's `number_format` shows it, or `None` if the format is not a plain one."""
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    if number_format.casefold() in ("general", "@"):
        return digits
    # The sections are for positive numbers, negative numbers and zero.
    sections = number_format.split(";")
    if any(re.search(r"\[[<=>]", section) for section in sections):
        return None
    index = 1 if value < 0 else 2 if value == 0 else 0
    section = sections[index] if index < len(sections) else sections[0]

    before, position, percents = _literal_text(section, 0)
    pattern = _DIGITS.match(section, position)
    if not pattern:
        return None
    after, position, more_percents = _literal_text(section, pattern.end())
    if position < len(section):
        return None
    number = abs(Decimal(digits)) * 100 ** (percents + more_percents)
    text = _format_digits(number, pattern["whole"], pattern["fraction"] or "")
    # A section for negative numbers may show them by a colour alone, which text cannot.
    shows_sign = len(sections) > 1 and re.search(r"[-(]", before + after)
    sign = "-" if value < 0 and not shows_sign and text.strip("0.,") else ""
    return f"{sign}{before}{text}{after}".strip()


def _literal_text(section: str, position: int) -> tuple[str, int, int]:
    """Return the text that a format shows from `position`, where that ends, and how many `%` scale it."""
    text, percents = "", 0
    while match := _LITERAL.match(section, position):
        text += "".join(match.groups(""))
        percents += match["sign"] == "%"
        position = match.end()
    return text, position, percents


def _format_digits(number: Decimal, whole_pattern: str, fraction_pattern: str) -> str:
    """In a pattern, `0` is a digit that is always shown, and `#` one that is shown if it matters."""
    rounded = number.quantize(Decimal(10) ** -len(fraction_pattern), context=_AS_EXCEL_ROUNDS)
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.zfill(whole_pattern.count("0"))
    if "," in whole_pattern:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    fraction = fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0")
    return f"{whole}.{fraction}" if fraction else whole
