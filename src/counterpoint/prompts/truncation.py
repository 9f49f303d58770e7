"""Reports what `truncate` cut from a context."""

from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.encoder import TextEncoder

# Only this many characters of the cut text are tokenised.
COUNTED_CHARACTERS = 50_000


def count_cut_tokens(source: RequestContext, kept: int, encoder: TextEncoder) -> int:
    """Return how many tokens follow the context's first `kept` characters.

    The count is exact up to `COUNTED_CHARACTERS`. Any further text is taken to be as dense in tokens.
    """
    sample = source.text(kept + COUNTED_CHARACTERS)[kept:]
    tokens = encoder.encode(encoder.shield(sample), add_special_tokens=False)
    return round(len(tokens) * (source.length - kept) / len(sample))


def truncation_notes(source: RequestContext, kept: int) -> tuple[str, ...]:
    """Name, in sentences for the user, the documents that lie beyond the first `kept` characters."""
    notes, unread = [], []
    for part in source.parts_within(kept):
        if not part.text.strip():
            unread.append(part.number)
        elif not part.whole:
            notes.append(
                f"Document {part.number} was cut short to fit the model's window: only the first "
                f"{len(part.text):,} of its {part.full_length:,} characters were read."
            )
    if len(unread) == 1:
        notes.append(f"Document {unread[0]} was not read, because it did not fit the model's window.")
    elif unread:
        numbers = f"{unread[0]} {'and' if len(unread) == 2 else 'to'} {unread[-1]}"
        notes.append(f"Documents {numbers} were not read, because they did not fit the model's window.")
    return tuple(notes)
