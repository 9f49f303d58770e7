"""Each method as its equations read: one text, no cache, no batch, float64.

Nothing here is shared with the product. A rule takes the tokens written so far and returns a `Next`.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch


class Next(NamedTuple):
    scores: np.ndarray
    keep: np.ndarray
    weight: float | None = None
    gate: bool | None = None


def log_softmax(x):
    return x - np.logaddexp.reduce(x)


def kl(p, q):
    return float((p * np.log(p / q)).sum())


def jsd(p, q):
    return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2


def plausible(logp, ratio):
    return np.exp(logp) >= ratio * np.exp(logp).max()


@torch.no_grad()
def run(model, tokens, **settings):
    return model(input_ids=torch.tensor([tokens]), use_cache=False, **settings)


def view(model, prompt):
    """A branch: written tokens -> log-probabilities."""
    return lambda written: log_softmax(run(model, prompt + written).logits[0, -1].double().numpy())


def encoder_view(model, prompt):
    def logprobs(written):
        decoder = torch.tensor([[model.config.decoder_start_token_id, *written]])
        return log_softmax(run(model, prompt, decoder_input_ids=decoder).logits[0, -1].double().numpy())

    return logprobs


def plain(main):
    return lambda written: Next(logp := main(written), plausible(logp, 0))


def within_plausible(rule, main, ratio):
    return lambda written: rule(written)._replace(keep=plausible(main(written), ratio))


def weighted(context, bare, weigh, plausibility=0.0):
    def rule(written):
        l_c, l_0 = context(written), bare(written)
        alpha = weigh(np.exp(l_c), np.exp(l_0))
        return Next(l_c + alpha * (l_c - l_0), plausible(l_c, plausibility), alpha)

    return rule


def cad(context, bare, alpha=1.0, plausibility=0.0):
    return weighted(context, bare, lambda p_c, p_0: alpha, plausibility)


def adacad(context, bare, floor=0.0, plausibility=0.0):
    return weighted(context, bare, lambda p_c, p_0: max(jsd(p_c, p_0), floor), plausibility)


def confcd(context, bare, irrelevant=None):
    two = weighted(context, bare, lambda p_c, p_0: p_c.max() if p_c.max() > p_0.max() else 1 - p_0.max())

    def three(written):
        step = two(written)
        return step._replace(scores=bare(written) + step.weight * (context(written) - irrelevant(written)))

    return three if irrelevant else two


def coiecd(context, bare, ratio=0.25, alpha=1.0):
    def rule(written):
        l_c, l_0 = context(written), bare(written)
        p_c = np.exp(l_c)
        head, tail = p_c > ratio * p_c.max(), p_c < p_c.min() / ratio
        if head.sum() == 1:
            head[:] = False
        return Next(np.where(head | tail, l_c, l_0) + alpha * (l_c - l_0), plausible(l_c, 0), alpha)

    return rule


def arr(context, bare):
    def rule(written):
        l_c, l_0 = context(written), bare(written)
        s = jsd(np.exp(l_c), np.exp(l_0)) / math.log(2)
        t = 1 + s if l_c.max() > l_0.max() else 1 - s
        return Next(t * l_c + (1 - t) * l_0, plausible(l_c, 0), t - 1)

    return rule


def auto(context, blank, words, text_of, alpha=0.25, copy=2.0, relevance=0.1, doubt=0.1, eos=()):
    """`doubt` is for a context that shares no word with its question."""
    divergences = {}

    def divergence(written):
        if (key := tuple(written)) not in divergences:
            divergences[key] = jsd(np.exp(context(written)), np.exp(blank(written)))
        return divergences[key]

    def rule(written):
        l_c, l_0 = context(written), blank(written)
        largest = max(divergence(written[:n]) for n in range(len(written) + 1))
        trust = np.clip((largest - doubt) / relevance, 0, 1)
        weight, scores = trust * (alpha + divergence(written)), l_c.copy()
        best = np.argsort(l_c)[-24:].tolist()
        endings = [v for v in best if written and (v in eos or "\n" in text_of(v))]
        others = [v for v in best if v not in endings]
        for v in others:
            scores[v] += weight * max(l_c[v] - l_0[v], 0) + trust * copy * (
                text_of(v).strip().lower() in words
            )
        scores[endings] += scores[others].max() - l_c[others].max()
        return Next(scores, plausible(l_c, 0), weight)

    return rule


def cd(expert, amateur, plausibility=0.1, temperature=1.0, beta=None):
    def rule(written):
        l_e, l_a = expert(written), amateur(written)
        scores = l_e - log_softmax(l_a / temperature) if beta is None else (1 + beta) * l_e - beta * l_a
        return Next(scores, plausible(l_e, plausibility), 1.0 if beta is None else beta)

    return rule


def proxy(main, expert, anti, alpha=1.0):
    def rule(written):
        return Next(
            (logp := main(written)) + alpha * (expert(written) - anti(written)), plausible(logp, 0), alpha
        )

    return rule


def lgcd(
    adapted, base, threshold=0.9, alpha=0.1, beta=1.0, candidates=100, plausibility=0.0, history=(), mix=None
):
    sureness = {}

    def adaptive(written):
        recent = [*history, *(sureness[tuple(written[:n])] for n in range(len(written) + 1))][-100:]
        return 0.9 if len(recent) < 10 else np.clip(np.mean(recent) - 0.5 * np.std(recent), 0.1, 0.9)

    def rule(written):
        l_l = adapted(written)
        sureness[tuple(written)] = np.exp(l_l).max()
        keep = l_l >= np.sort(l_l)[-candidates]
        if np.exp(l_l).max() >= (adaptive(written) if threshold == "adaptive" else threshold):
            return Next(l_l, keep, 0.0, False)
        l_p = base(written)
        if mix:
            mean = np.log((1 - mix) * np.exp(l_l) + mix * np.exp(l_p))
            return Next(mean, mean >= np.sort(mean)[-candidates], mix, True)
        keep = plausible(l_p, plausibility) if plausibility else keep
        return Next(l_l + beta * (l_p - alpha * l_l), keep, beta, True)

    return rule


def combined(context, base, **options):
    """`context` is a context method's rule, and `base` a view."""
    gating = lgcd(lambda written: log_softmax(masked(context(written))).clip(-1e4), base, **options)

    def rule(written):
        first, gate = context(written), gating(written).gate
        q = log_softmax(first.scores)
        keep = first.keep & (masked(first) >= np.sort(masked(first))[-options.get("candidates", 100)])
        return Next(q + base(written) - 0.1 * q if gate else q, keep, first.weight, gate)

    return rule


def borrowing_view(adapted, base, prompt):
    """`cache=shared`: the base computes only the last token, over the fine-tune's keys and values."""

    @torch.no_grad()
    def logprobs(written):
        *earlier, last = prompt + written
        output = adapted(input_ids=torch.tensor([earlier]), use_cache=True)
        name = "cache" if "cache" in output else "past_key_values"
        logits = base(input_ids=torch.tensor([[last]]), **{name: output[name]}).logits
        return log_softmax(logits[0, -1].double().numpy())

    return logprobs


def dola(model, prompt, layers):
    @torch.no_grad()
    def rule(written):
        output = run(model, prompt + written, output_hidden_states=True)
        head = model.get_output_embeddings()
        q_n = output.logits[0, -1].double().softmax(-1).numpy()
        early = [head(output.hidden_states[j][0, -1]).double().softmax(-1).numpy() for j in layers]
        q_j = max(early, key=lambda q: kl((q_n + q) / 2, q_n) + kl((q_n + q) / 2, q))
        return Next(np.log(q_n) - np.log(q_j), plausible(np.log(q_n), 0.1), 1.0)

    return rule


def contrastive_search(model, prompt, candidates=4, alpha=0.6):
    def rule(written):
        p = np.exp(view(model, prompt)(written))
        scores = np.full(len(p), -np.inf)
        for v in np.argsort(p)[-candidates:].tolist():
            h = run(model, [*prompt, *written, v], output_hidden_states=True).hidden_states[-1][0].double()
            scores[v] = (1 - alpha) * p[v] - alpha * float(torch.cosine_similarity(h[-1:], h[:-1]).max())
        return Next(scores, scores > -np.inf, alpha)

    return rule


def score(rule, tokens, mask_floor=None):
    total = 0.0
    for count, token in enumerate(tokens):
        step = rule(tokens[:count])
        if mask_floor is None:
            total += log_softmax(step.scores)[token]
        else:
            total += log_softmax(masked(step))[token] if step.keep[token] else mask_floor
    return total


def masked(step):
    return np.where(step.keep, step.scores, -np.inf)


def beam_search(rule, width, length):
    beams = [(0.0, [])]
    for _ in range(length):
        grown = [(total + s, [*text, v]) for total, text in beams for v, s in enumerate(masked(rule(text)))]
        beams = [beam for beam in sorted(grown, reverse=True)[:width] if beam[0] > -np.inf]
    return beams[0][1]


def assert_follows(completion, rule, *, greedy=True, tolerance=2e-3):
    """Holds each token, and any trace and log-probabilities, to the rule. Near-ties may go either way."""
    assert completion.token_ids, completion.error
    for count, token in enumerate(completion.token_ids):
        step = rule(completion.token_ids[:count])
        scores = masked(step)
        assert step.keep[token], f"token {count} is masked"
        if greedy:
            assert scores[token] >= scores.max() - 1e-4, f"token {count} is not the best"
        if completion.trace:
            assert completion.trace[count].weight == pytest.approx(step.weight, abs=tolerance / 10), "weight"
            assert completion.trace[count].gate == step.gate, "gate"
        if completion.logprobs:
            top = completion.logprobs[count].top
            expected = log_softmax(scores)
            found = [entry.contrasted for entry in top]
            assert found == pytest.approx([expected[entry.token_id] for entry in top], abs=tolerance), (
                "scores"
            )
            assert sum(map(math.exp, found)) == pytest.approx(1, abs=1e-3) or len(top) < step.keep.sum()
