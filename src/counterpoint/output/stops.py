"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Mapping, Sequence

# Decoded text never holds a lone surrogate, so one can stand for a special token without being mistaken.
FIRST_PLACEHOLDER = 0xD800


class StopFinder:
    """Holds back text that could still become a stop string. Its state is immutable, so `copy` forks it."""

    def __init__(self, stops: Sequence[str], first_line: bool = False) -> None:
        """With `first_line`, the line break after the first line that has text is a stop too."""
        self._stops = stops
        self._first_line = first_line
        self._has_text = False
        self._held = ""
        self.found = False

    def add(self, text: str, *, active: bool = True) -> str:
        """Returns the text that is certain to come before any stop. While not `active`, nothing stops."""
        text = self._held + text
        hits = [text.index(stop) for stop in self._stops if active and stop in text]
        if self._first_line:
            start = 0 if self._has_text else len(text) - len(text.lstrip())
            self._has_text |= bool(text.strip())
            if active and "\n" in text[start:]:
                hits.append(text.index("\n", start))
        if hits:
            self.found, self._held = True, ""
            return text[: min(hits)]
        safe = min((start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns the text that was held back, once no more will come."""
        held, self._held = self._held, ""
        return held


class SpecialTokenStops:
    """Lets a stop string name special tokens, such as `<|end|>`, although they write no text.

    Each named token writes a placeholder, which the stop strings look for and the reader never sees.
    """

    def __init__(self, stops: Sequence[str], spellings: Mapping[int, str]) -> None:
        """`spellings` has the text of each special token."""
        named = [token for token, text in spellings.items() if text and any(text in stop for stop in stops)]
        named.sort(key=lambda token: -len(spellings[token]))
        self.placeholders = {token: chr(FIRST_PLACEHOLDER + index) for index, token in enumerate(named)}
        self._removal = dict.fromkeys(map(ord, self.placeholders.values()))
        # The stop strings as they were given stay too, because a model can spell a token out.
        self.stops = list(stops)
        for stop in stops:
            for token, placeholder in self.placeholders.items():
                stop = stop.replace(spellings[token], placeholder)
            if stop not in self.stops:
                self.stops.append(stop)

    def hide(self, text: str) -> str:
        """The text without placeholders."""
        return text.translate(self._removal) if self._removal else text


def start_of_overlap(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` starts."""
    for start in range(max(0, len(text) - len(marker) + 1), len(text)):
        if marker.startswith(text[start:]):
            return start
    return len(text)
