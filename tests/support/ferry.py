"""Two passages and a question, and what is found of them in messages."""

from counterpoint import Request
from counterpoint.prompts.context import RequestContext

A, B, Q = "The ferry leaves at 6.", "It costs 4 euros.", "When does it leave?"


def found(*turns):
    roles = ["system"] * (len(turns) - 1) + ["user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    source = RequestContext(Request(messages=messages))
    bare = " ".join(turn["content"] for turn in source.turns_with(""))
    return [document.strip() for document in source.documents], bare
