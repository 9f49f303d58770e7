"""Finds what a finished answer depends on, by reading it again after prompts that each lack one source."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from counterpoint.completion import Citation, Completion
from counterpoint.engine.jobs.score import ROUND_POSITIONS
from counterpoint.engine.lane import Lane
from counterpoint.engine.prefix_cache import common_length
from counterpoint.errors import GenerationError
from counterpoint.methods.apply import LOWEST_LOGPROB
from counterpoint.output.detokenizer import Detokenizer
from counterpoint.output.reasoning import ReasoningSplitter
from counterpoint.output.transcript import Brief
from counterpoint.sentences import sentence_spans


def cite(
    lane: Lane, prompt: Sequence[int], brief: Brief, completion: Completion
) -> Generator[Sequence[Lane], None, list[Citation]]:
    """`lane` holds the main branch. It is wound back for each reading, so all share one cache."""
    omitted, sentences = brief.omissions, sentence_spans(completion.text, numbers=True)
    assert omitted is not None
    if not sentences:
        return []
    owners = _owners(brief, completion.token_ids, sentences)
    answer = completion.token_ids[: int(owners.any(0).nonzero().max()) + 1]
    owners = owners[:, : len(answer)]
    # An encoder's prompt is the lane's source, and its tokens begin with the decoder's start.
    decoder_start = brief.decoder_start
    lane.exits = ()

    def read(own: Sequence[int]) -> Generator[Sequence[Lane], None, Tensor]:
        """[sentences]: each one's log-probability after this prompt and the sentences before it."""
        if decoder_start:
            lane.release()
            lane.source, own = own, decoder_start
        logprobs = []
        for start in range(0, len(answer), ROUND_POSITIONS):
            targets = answer[start : start + ROUND_POSITIONS]
            tokens = [*own, *answer[: start + len(targets) - 1]]
            lane.cut(common_length(lane.tokens, tokens))
            lane.tokens = tokens
            yield [lane.ask(len(targets))]
            rows = lane.take().logits.float().log_softmax(-1).clamp_min(LOWEST_LOGPROB)
            logprobs.append(rows[range(len(targets)), targets].cpu())
        return owners @ torch.cat(logprobs)

    whole = yield from read(prompt)
    # From the last source to the first, each prompt keeps the longest start of the one before it.
    drops: dict[tuple[int, ...], Tensor] = {}
    for own in map(tuple, [*omitted.prompts[::-1], omitted.bare]):
        if own not in drops:
            drops[own] = whole - (yield from read(own))
    table = torch.stack([drops[tuple(own)] for own in [omitted.bare, *omitted.prompts]], dim=1)
    if not table.isfinite().all():
        raise GenerationError("The model overflowed while citing. Try dtype float32 or bfloat16.")

    citations = []
    for (start, end), (on_context, *on_spans) in zip(sentences, table.tolist(), strict=True):
        spans = (replace(span, dependence=drop) for span, drop in zip(omitted.spans, on_spans, strict=True))
        needed = (span for span in spans if span.dependence >= brief.options.cite_threshold)
        sources = tuple(sorted(needed, key=lambda span: -span.dependence))
        uses_context = bool(sources) or on_context >= brief.options.cite_threshold
        citations.append(Citation(start, end, completion.text[start:end], sources, on_context, uses_context))
    return citations


def _owners(brief: Brief, tokens: Sequence[int], sentences: Sequence[tuple[int, int]]) -> Tensor:
    """[sentences, tokens]: 1 where a token writes part of a sentence. Reasoning and EOS belong to none."""
    detokenizer, splitter = Detokenizer(brief.texts, brief.continues_text), ReasoningSplitter(brief.phase)
    spans: list[tuple[int, int]] = []
    written = 0
    for count, token in enumerate(tokens, 1):
        decoded = detokenizer.add(token)
        text = splitter.add(decoded)[1] + (splitter.flush()[1] if count == len(tokens) else "")
        # The first bytes of a character decode to nothing, and go with the token that completes it.
        if decoded or token in brief.texts.silent or count == len(tokens):
            spans += [(written, written + len(text))] * (count - len(spans))
            written += len(text)
    starts, ends = torch.tensor(spans).T
    edges = torch.tensor(sentences)
    return (torch.minimum(ends, edges[:, 1:]) > torch.maximum(starts, edges[:, :1])).float()
