"""The start of a dictionary."""

import torch

from pyig.atlas.centres import centres_by_direction
from pyig.atlas.sample import default_n_words, fit_words, seeded
from pyig.network.layers import Layer


def test_strong_single_activations_get_no_words_of_their_own():
    generator = seeded(0)
    patterns = torch.randn(40, 64, generator=generator)
    strengths = torch.randn(4000, 1, generator=generator).mul(0.7).exp()
    rows = (patterns.repeat(100, 1) + torch.randn(4000, 64, generator=generator)).relu() * strengths
    assert fit_words(rows, 32, "rectified", 0).predict(rows).bincount(minlength=32).min() >= 6


def test_a_plain_background_takes_one_word():
    rows = torch.cat([torch.zeros(3000, 8), torch.randn(200, 8, generator=seeded(0))])
    assert len(centres_by_direction(rows, 10, seeded(0)).unique(dim=0)) == 10


def test_fewer_distinct_rows_than_words():
    rows = torch.eye(3).repeat(4, 1)
    assert torch.equal(centres_by_direction(rows, 5, seeded(0)).unique(dim=0), rows.unique(dim=0))


def test_few_inputs_get_few_words_so_that_words_recur_across_them():
    layer = Layer("block", "block", 0, "tokens", (14, 14), 768)
    assert [default_n_words(layer, count, 10) for count in (10, 60, 2000)] == [32, 60, 256]
