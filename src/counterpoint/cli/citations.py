"""Shows an answer's citations in a terminal."""

from collections.abc import Iterator, Sequence

from counterpoint.completion import Citation

QUOTED_CHARACTERS = 70


def citation_lines(citations: Sequence[Citation], names: Sequence[str]) -> Iterator[str]:
    """The lines to print for an answer's citations. `names` has one for each document."""
    yield "\nEach sentence depends on these sources. That does not make it true."
    for citation in citations:
        yield f"\n{citation.text}"
        for source in citation.sources:
            quoted = " ".join(source.text.split())
            quoted = quoted if len(quoted) <= QUOTED_CHARACTERS else f"{quoted[:QUOTED_CHARACTERS]}..."
            yield f"  {names[source.document]} ({source.dependence:.1f} nats): {quoted}"
        if not citation.sources:
            shared = f"The documents together ({citation.dependence:.1f} nats), but no single source."
            yield f"  {shared if citation.uses_context else 'None.'}"
