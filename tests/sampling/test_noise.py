"""The noise that accelerators draw, made on the CPU."""

import numpy as np
import pytest
import torch

from counterpoint.sampling import noise

CPU = torch.device("cpu")


def keys(count):
    return [np.random.SeedSequence(7, spawn_key=(0, position)) for position in range(count)]


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(noise, "NUMPY_DEVICES", ())


def test_it_picks_each_token_as_often_as_its_probability():
    probabilities = torch.tensor([0.6, 0.25, 0.1, 0.04, 0.01])
    tokens = (probabilities.log() - noise.negated_gumbel(keys(20_000), 5, CPU)).argmax(-1)
    expected = probabilities * len(tokens)
    assert ((tokens.bincount() - expected).square() / expected).sum() < 18  # chi-squared, p = 0.001


def test_a_long_row_is_finite_exponential_and_unrelated_to_the_next():
    rows = noise.negated_gumbel(keys(2), 500_000, CPU).exp()
    assert rows.log().isfinite().all()
    assert [rows.mean(), rows.var(), (rows < 1e-3).float().mean() * 1e3] == pytest.approx([1, 1, 1], abs=0.1)
    assert torch.corrcoef(torch.stack([rows[0, 1:], rows[0, :-1], rows[1, 1:]])).triu(1).abs().max() < 0.01


def test_a_row_depends_on_its_key_alone():
    assert torch.equal(
        noise.negated_gumbel(keys(9), 64, CPU)[4], noise.negated_gumbel(keys(5)[4:], 64, CPU)[0]
    )
