"""What the survey gathers, against plain loops, and its tallies by themselves."""

import itertools

import pytest
import torch

import pyig
from pyig.atlas.tallies import Best, ClassCounts, KeyedSums
from pyig.network import network
from tests.specimens import pictures

IMAGES, LABELS = pictures(30)


@pytest.fixture(scope="module")
def atlas(trained):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "_LARGEST_BATCH", 7)
        return pyig.fit(trained, (IMAGES, LABELS.roll(2)), ["2", "5", "6", "9"], [5, 4, 4, 3])


def test_counts_by_class_equal_a_loop_over_positions(atlas):
    words, expected = atlas.words(IMAGES), torch.zeros(3, 4, 5, dtype=torch.int64)
    for image, row, column in itertools.product(range(30), range(4), range(4)):
        seen = words["2"][image, max(2 * row - 1, 0) : 2 * row + 3, max(2 * column - 1, 0) : 2 * column + 3]
        expected[LABELS[image], words["5"][image, row, column]] += seen.flatten().bincount(minlength=5)
    first, *_, last = atlas.fitted.tables.links
    assert torch.equal(torch.stack([first.class_counts(c) for c in range(3)]), expected)
    assert torch.equal(first.counts, expected.sum(0))
    assert torch.equal(last.class_counts(1)[1], words["9"][LABELS == 1].bincount(minlength=3))
    assert last.class_counts(1).sum() == 10


def test_patches_are_the_fields_of_real_occurrences(atlas):
    words = atlas.words(IMAGES)
    fields = torch.nn.functional.pad(words["2"], (1, 1, 1, 1), value=-1).unfold(1, 4, 2).unfold(2, 4, 2)
    for word, patches in enumerate(atlas.fitted.tables.links[0].patches):
        real = fields[words["5"] == word].tolist()
        kept = [patch for patch in patches.tolist() if max(map(max, patch)) >= 0]
        assert len(kept) == min(len(real), 100)
        assert all(patch in real for patch in kept)


def test_clusters_and_subclusters_hold_their_members_means_and_true_classes(atlas):
    words, tables = atlas.words(IMAGES), atlas.fitted.tables
    pairs = words["6"] * 3 + words["9"]
    for groups, keys in [(tables.layers[2].clusters, words["6"]), (tables.links[2].subclusters, pairs)]:
        assert torch.equal(groups.keys, keys.unique())
        for key, mean, mix in zip(groups.keys, groups.means, groups.mixes, strict=True):
            torch.testing.assert_close(mean, IMAGES[keys == key].mean(0))
            assert torch.equal(mix, LABELS.roll(2)[keys == key].bincount(minlength=3))


def test_best_keeps_the_highest_scores_however_they_arrive():
    generator = torch.Generator().manual_seed(0)
    keys, scores = torch.randint(20, (300,), generator=generator), torch.rand(300, generator=generator).double()
    shards = [Best(21, 12, (), torch.int64) for _ in range(2)]
    for index, ids in enumerate(torch.arange(300).split(23)):
        shards[index % 2].offer(keys[ids], scores[ids], ids.__getitem__)
    shards[0].merge(shards[1].state())
    for key, items in enumerate(shards[0].ranked().tolist()):
        own = sorted((keys == key).nonzero()[:, 0].tolist(), key=lambda index: -scores[index])
        assert items == (own + [-1] * 12)[:12]


def test_keyed_sums_stop_taking_new_keys_at_their_limit():
    sums = KeyedSums(1, 2)
    for keys in ([7, 7], [3, 9, 7], [9, 3]):
        sums.add(torch.tensor(keys), torch.ones(len(keys), 1))
    assert {name: tensor.tolist() for name, tensor in sums.state().items()} == {"keys": [3, 7], "sums": [[2], [3]]}


def test_class_counts_keep_to_their_budget_without_bias():
    generator = torch.Generator().manual_seed(0)
    rates = torch.full((8, 64, 64), 0.3)
    rates[:, :, 0] = 200
    counts, true = ClassCounts(9, (64, 64), 6000), torch.zeros(9, 64 * 64, dtype=torch.int64)
    for _, target in itertools.product(range(10), range(8)):
        batch = torch.poisson(rates[target], generator).long()
        true[target] += batch.flatten()
        counts.add(target, batch.numpy())
        assert counts.state()["ends"][-1] <= 6000
    state, kept = counts.state(), torch.zeros_like(true)
    kept[torch.searchsorted(state["ends"], torch.arange(state["ends"][-1]), right=True), state["cells"]] = state[
        "values"
    ]
    large = true > 1000
    assert counts.exact.tolist() == [False] * 8 + [True]
    assert torch.equal(kept[large], true[large])
    assert int(kept[~large].sum()) == pytest.approx(int(true[~large].sum()), rel=0.04)
