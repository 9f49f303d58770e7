"""The prompt that each branch of a request gets."""

from counterpoint import Request


def branch_tokens(llm, *question, **arguments):
    return [
        lane.tokens for lane in llm._planner.decoding(Request(*question, **arguments), streamed=False).lanes
    ]


def branch_texts(llm, *question, **arguments):
    return [llm.tokenizer.decode(tokens) for tokens in branch_tokens(llm, *question, **arguments)]
