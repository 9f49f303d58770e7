"""Finds what a finished answer depends on, by reading it again after prompts that each lack one source."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from counterpoint.completion import Citation, Completion
from counterpoint.engine.jobs.base import Need
from counterpoint.engine.jobs.score import read_text
from counterpoint.engine.lane import Lane
from counterpoint.errors import GenerationError
from counterpoint.methods.apply import LOWEST_LOGPROB
from counterpoint.output.detokenizer import Detokenizer
from counterpoint.output.spec import GenerationSpec
from counterpoint.runners.base import Output
from counterpoint.sentences import sentence_spans


def cite(lane: Lane, spec: GenerationSpec, completion: Completion) -> Generator[Need, None, list[Citation]]:
    """Returns a citation for each sentence. Every reading reuses `lane`, which holds the main branch."""
    omitted, sentences = spec.omissions, sentence_spans(completion.text, numbers=True)
    assert omitted is not None
    if not sentences:
        return []
    membership = _sentence_membership(spec, completion.token_ids, sentences)
    answer = completion.token_ids[: int(membership.any(0).nonzero().max()) + 1]
    membership = membership[:, : len(answer)]
    lane.exits = ()

    with_everything = membership @ (yield from _read_answer(lane, spec, spec.prompt, answer))
    drops: dict[tuple[int, ...], Tensor] = {}
    # From the last source to the first, each prompt keeps the longest start of the one before it.
    for prompt in map(tuple, [*omitted.prompts[::-1], omitted.bare]):
        if prompt not in drops:
            logprobs = yield from _read_answer(lane, spec, prompt, answer)
            drops[prompt] = with_everything - membership @ logprobs
    table = torch.stack([drops[tuple(prompt)] for prompt in [omitted.bare, *omitted.prompts]], dim=1)
    if not table.isfinite().all():
        raise GenerationError("The model overflowed while citing. Try dtype float32 or bfloat16.")

    threshold = spec.options.cite_threshold
    citations = []
    for (start, end), (on_context, *on_spans) in zip(sentences, table.tolist(), strict=True):
        pairs = zip(omitted.spans, on_spans, strict=True)
        strongest_first = sorted(pairs, key=lambda pair: -pair[1])
        sources = tuple(replace(span, dependence=drop) for span, drop in strongest_first if drop >= threshold)
        uses_context = bool(sources) or on_context >= threshold
        citations.append(Citation(start, end, completion.text[start:end], sources, on_context, uses_context))
    return citations


def _read_answer(
    lane: Lane, spec: GenerationSpec, prompt: Sequence[int], answer: list[int]
) -> Generator[Need, None, Tensor]:
    """[tokens]: the log-probability of each of the answer's tokens after this prompt."""
    if spec.model.has_encoder:
        lane.release()
        lane.source, prompt = prompt, spec.model.decoder_start
    return (yield from read_text(lane, prompt, answer, _logprobs))


def _logprobs(output: Output, targets: Tensor) -> Tensor:
    rows = output.logits.float().log_softmax(-1).clamp_min(LOWEST_LOGPROB)
    return rows.gather(-1, targets[:, None])[:, 0]


def _sentence_membership(
    spec: GenerationSpec, tokens: Sequence[int], sentences: Sequence[tuple[int, int]]
) -> Tensor:
    """[sentences, tokens]: 1 where a token writes part of a sentence. Reasoning and EOS belong to none."""
    detokenizer, splitter = Detokenizer(spec.texts, spec.continues_text), spec.reasoning_splitter()
    spans: list[tuple[int, int]] = []
    written = 0
    for count, token in enumerate(tokens, 1):
        decoded = detokenizer.add(token)
        text = splitter.add(decoded)[1] + (splitter.flush()[1] if count == len(tokens) else "")
        # The first bytes of a character decode to nothing, and go with the token that completes it.
        if decoded or token in spec.texts.silent or count == len(tokens):
            spans += [(written, written + len(text))] * (count - len(spans))
            written += len(text)
    starts, ends = torch.tensor(spans).T
    edges = torch.tensor(sentences)
    return (torch.minimum(ends, edges[:, 1:]) > torch.maximum(starts, edges[:, :1])).float()
