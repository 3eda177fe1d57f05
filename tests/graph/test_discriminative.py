import numpy as np
import pytest
import torch

import pyig
from pyig.demo.shapes import draw_shapes, small_cnn
from pyig.models.discriminative import histograms, train_dictionary


def images(count, seed):
    """Unit 0 has two far-apart groups that say nothing of the class. Unit 1 says it, but varies far less."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    rows = torch.randn(count, 30, 2, generator=random)
    rows[..., 0] += 5 * torch.randint(2, (count, 30), generator=random)
    rows[..., 1] += labels[:, None]
    return rows.relu(), 5 + 2 * labels


@pytest.mark.parametrize("family", [pyig.RectifiedMixture, pyig.GaussianMixture])
def test_training_finds_the_words_that_tell_classes_apart(family):
    (rows, labels), (held_rows, held_labels) = images(200, 0), images(400, 1)
    if family is pyig.GaussianMixture:
        rows, held_rows = (
            x + torch.rand(x.shape, generator=torch.Generator().manual_seed(2)) for x in (rows, held_rows)
        )
    generative = family(2, random_state=0, min_std=0.5).fit(rows.flatten(0, 1))
    means, state = generative.means_.clone(), torch.get_rng_state()
    with torch.inference_mode():
        trained = train_dictionary(generative, rows, labels)

    def accuracy(mixture):
        words, held_words = (mixture.predict(x.flatten(0, 1)).view(len(x), -1) for x in (rows, held_rows))
        return pyig.histogram_accuracy(words, labels, held_words, held_labels)

    assert accuracy(generative) < 0.7
    assert accuracy(trained) > 0.9
    assert trained.stds_.min() >= 0.5
    assert torch.equal(generative.means_, means)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_atlas_can_be_fitted_with_it():
    pictures, labels, _, _ = draw_shapes(40, (), seed=0)
    torch.manual_seed(0)
    model = small_cnn()
    generative, trained, again = (
        pyig.fit(model, (pictures, labels), ["stage3"], 8, training=training, announce=False)
        .dictionaries["stage3"]
        .means_
        for training in ("generative", "discriminative", "discriminative")
    )
    assert not torch.allclose(generative, trained)
    assert torch.equal(trained, again)


def test_one_class_is_too_few():
    rows, labels = images(10, 0)
    with pytest.raises(ValueError, match="two classes"):
        train_dictionary(pyig.RectifiedMixture(2).fit(rows.flatten(0, 1)), rows, labels * 0)


def test_histograms():
    words = np.array([[[0, 2], [2, 2]], [[1, 1], [0, 3]]])
    assert histograms(words, 4).tolist() == [[0.25, 0, 0.75, 0], [0.25, 0.5, 0, 0.25]]
