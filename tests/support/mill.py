"""Documents, and answers about them, for the tests of checking."""

import random

from counterpoint import LabelledAnswer, Request

DOCUMENTS = [
    "The old mill\nThe mill closed in 1902. Priya Raman bought it for 4,000 pounds. It is a museum now.",
    "The school opened in 1905. Lessons begin at 8:30 am. Anna Johnson leads the school choir.",
]
QUESTION = "What happened to the mill?"
TRUE, FALSE = "The mill closed in 1902.", "Wolves guard a golden vault underground."
MIXED = f"Hello! {TRUE} {FALSE}"


def verdicts(check):
    return [sentence.supported for sentence in check.sentences]


def labelled_answers(count=30):
    """Every sentence is copied, so only the hidden states can tell that zinc is unsupported."""
    rng = random.Random(0)
    for number in range(count):
        sentences = [f"Room {number} holds {thing}." for thing in ("oak", "zinc zzz", "hay")]
        answer = " ".join(rng.sample(sentences, 3))
        start = answer.index("zinc")
        yield LabelledAnswer(answer, Request(context=" ".join(sentences)), unsupported=[(start, start + 8)])
