"""Contrastive search on several texts, whose candidates are ranked in one call."""

from dataclasses import dataclass

import pytest
import torch
from cases import CONTEXT

from counterpoint import Request
from counterpoint.methods import ContrastiveSearch
from counterpoint.sampling import ranking

REQUESTS = [Request(prompt=(CONTEXT * 9)[length : 2 * length]) for length in (3, 60, 17, 40)]
SHORT = {"max_tokens": 6, "ignore_eos": True}


@pytest.mark.parametrize(("positions", "texts"), [(1, {1}), (140, {2}), (10_000, {4})])
def test_texts_of_any_lengths_are_ranked_together_as_each_is_alone(kit, llm, monkeypatch, positions, texts):
    sizes, rank = set(), ContrastiveSearch.rank

    def counted(method, probabilities, *states):
        sizes.add(len(probabilities))
        return rank(method, probabilities, *states)

    monkeypatch.setattr(ContrastiveSearch, "rank", counted)
    monkeypatch.setattr(ranking, "GROUP_NUMBERS", positions * kit.model.config.hidden_size)
    found = llm.generate(REQUESTS, method="contrastive-search", **SHORT)
    assert sizes == texts
    assert found == [llm.generate(request, method="contrastive-search", **SHORT) for request in REQUESTS]


@dataclass(frozen=True, kw_only=True)
class Failing(ContrastiveSearch):
    name = "failing-search"

    def rank(self, probabilities, candidates, history):
        raise RuntimeError("no room")


def test_a_ranking_that_fails_leaves_other_searches_alone(llm):
    requests = [
        Request(prompt=CONTEXT, method=method, **SHORT) for method in (Failing(), ContrastiveSearch())
    ]
    with pytest.warns(match="no room"):
        failed, done = llm.generate(requests)
    assert failed.finish_reason == "error"
    assert done == llm.generate(requests[1])


def test_a_text_s_history_holds_no_other_text_s_memory():
    requests = [
        ranking.RankRequest(
            ContrastiveSearch(), [0.0], [torch.ones(1, 4)], [torch.rand(length, 4), torch.ones(1, 4)]
        )
        for length in (3, 9)
    ]
    expected = [torch.cat(request.history) for request in requests]
    ranking.rank_all(requests)
    for request, whole in zip(requests, expected, strict=True):
        (history,) = request.history
        assert torch.equal(history, whole)
        assert history.untyped_storage().nbytes() == whole.nbytes
