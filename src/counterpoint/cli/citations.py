"""Shows an answer's citations and its check in a terminal."""

import math
from collections.abc import Iterator, Sequence

from counterpoint.completion import Check, Citation, CitedSpan

QUOTED_CHARACTERS = 70


def source_name(source: CitedSpan) -> str:
    """What to call a source: its file and any page, or else its number."""
    page = (source.metadata or {}).get("page")
    return f"{source.id or f'Document {source.document + 1}'}{f', page {page}' if page else ''}"


def citation_lines(citations: Sequence[Citation]) -> Iterator[str]:
    """The lines to print for an answer's citations."""
    yield "\nEach sentence depends on these sources. That does not make it true."
    for citation in citations:
        yield f"\n{citation.text}"
        for source in citation.sources:
            yield f"  {source_name(source)} ({source.dependence:.1f} nats): {_quoted(source)}"
        if not citation.sources:
            shared = f"The documents together ({citation.dependence:.1f} nats), but no single source."
            yield f"  {shared if citation.uses_context else 'None.'}"
            for source in citation.evidence:
                yield f"  Closest in words, {source_name(source)}: {_quoted(source)}"


def check_lines(check: Check) -> Iterator[str]:
    """The lines to print for a check: each sentence with its verdict and its best source, then a count."""
    if check.error:
        yield f"The answer could not be checked. {check.error}"
        return
    for sentence in check.sentences:
        # Rounded down, so that no sentence is shown at a threshold that it missed.
        percent = math.floor(100 * sentence.support)
        verdict = f"{'supported' if sentence.supported else 'UNSUPPORTED':11} {percent:3}%"
        yield f"{verdict if sentence.is_claim else 'not a claim':16}  {' '.join(sentence.text.split())}"
        for source in sentence.sources[:1]:
            yield f"{'':18}  {source_name(source)}: {_quoted(source)}"
    claims = [sentence for sentence in check.sentences if sentence.is_claim]
    yield f"Supported claims: {sum(claim.supported for claim in claims)} of {len(claims)}."


def _quoted(source: CitedSpan) -> str:
    text = " ".join(source.text.split())
    return text if len(text) <= QUOTED_CHARACTERS else f"{text[:QUOTED_CHARACTERS]}..."
