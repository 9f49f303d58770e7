"""The prompt that each branch of a request gets."""

from counterpoint import Request


def branch_tokens(llm, *question, **arguments):
    (planned,) = llm._dispatcher.planner.plan_generation(Request(*question, **arguments))
    return [list(branch.prompt) for branch in planned.plan.branches]


def branch_texts(llm, *question, **arguments):
    """Under `adacad` unless another is named, whose second branch has the template's own bare form."""
    arguments.setdefault("method", "adacad")
    return [llm.tokenizer.decode(tokens) for tokens in branch_tokens(llm, *question, **arguments)]
