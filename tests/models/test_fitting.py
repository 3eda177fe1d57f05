"""Fits recover what they should, and hold up on hard numbers."""

import _thread
import copy
import threading

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from sklearn import mixture

from pyig import GaussianMixture, LayerHMM, RectifiedMixture, check, reference
from pyig.models.chain import Chain

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def Mixture(rectified):
    return RectifiedMixture if rectified else GaussianMixture


def rows(N, D, K, rectified, apart=1.0, seed=0):
    return check.draw_mixture(N, D, K, rectified, apart, seed)[0].numpy()


def matching(found, true):
    return linear_sum_assignment(((true.clip(0)[:, None] - found.clip(0)) ** 2).sum(2))[1]


def known_chain():
    rng = np.random.default_rng(0)
    truth = LayerHMM([3, 4, 2], family=["rectified", "gaussian", "rectified"], random_state=0)
    truth.weights_, truth.transitions_ = (
        np.array([0.5, 0.3, 0.2]),
        [rng.dirichlet([2] * 4, 3), rng.dirichlet([2] * 2, 4)],
    )
    truth.means_ = [rng.uniform(-1, 3, shape) for shape in ((3, 12), (4, 9), (2, 7))]
    truth.stds_ = [rng.uniform(0.8, 1.2, mean.shape) for mean in truth.means_]
    return truth


def assert_finite(model):
    assert all(np.isfinite(value).all() for value in (model.means_, model.stds_, model.history_))
    assert model.stds_.min() > 0
    assert model.weights_.sum() == pytest.approx(1)


@pytest.mark.parametrize("update", ["exact", "paper"])
def test_a_mixture_recovers_its_parameters(Mixture, update):
    rng = np.random.default_rng(0)
    weights, means, stds = rng.dirichlet([20] * 5), rng.uniform(-1.2, 3, (5, 14)), rng.uniform(0.8, 1.3, (5, 14))
    x, components = Mixture(random_state=0).set_parameters(weights, means, stds).sample(100_000)
    model = Mixture(5, update=update, tol=1e-6, random_state=0).fit(x.astype(np.float32))
    order = matching(model.means_, means)
    assert means.min() < -1
    np.testing.assert_allclose(model.weights_[order], weights, atol=0.005)
    np.testing.assert_allclose(model.means_[order], means, atol=0.1)
    np.testing.assert_allclose(model.stds_[order], stds, atol=0.07)
    assert np.mean(model.predict(x) == order[components]) > 0.97


@pytest.mark.parametrize("algorithm", ["batch", "online"])
def test_a_layer_hmm_recovers_its_parameters(algorithm):
    truth = known_chain()
    xs, states = truth.sample(60_000)
    model = LayerHMM([3, 4, 2], family=truth.family, algorithm=algorithm, max_iter=12, random_state=0).fit(xs)
    orders = list(map(matching, model.means_, truth.means_))
    for layer, order in enumerate(orders):
        np.testing.assert_allclose(model.means_[layer][order], truth.means_[layer], atol=0.1)
        assert np.mean(model.predict(xs)[:, layer] == order[states[:, layer]]) > 0.9
    for layer, transitions in enumerate(model.transitions_):
        np.testing.assert_allclose(
            transitions[orders[layer]][:, orders[layer + 1]], truth.transitions_[layer], atol=0.025
        )


def test_a_layer_hmm_scores_as_the_twins_do():
    """Wide layers are screened, with a margin that must leave room for the transitions."""
    xs = [torch.from_numpy(rows(1500, 64, 20, True, 1.2, seed)) for seed in (0, 0, 1)]
    model = LayerHMM([20, 24, 16], max_iter=5, random_state=0).fit(xs)
    xs[1] = xs[1].flip(0)  # now emissions and transitions disagree
    chain = list(map(reference.log_prob, xs, model.means_, model.stds_))
    chain = chain, model.weights_.log(), [t.log() for t in model.transitions_]
    wanted, close = reference.forward_backward(*chain), {"atol": 1e-3, "rtol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(model.score_samples(xs), wanted.log_likelihood, **close)
    torch.testing.assert_close(model.predict_proba(xs), wanted.posteriors, atol=2e-20, rtol=2e-3)
    torch.testing.assert_close(model.decode(xs).log_joint, reference.viterbi(*chain).log_joint, **close)


def test_it_follows_scikit_learn_from_the_same_start():
    x = rows(5000, 12, 8, False, 0.7).astype(np.float64)
    common = {"max_iter": 20, "tol": 0, "weights_init": np.full(8, 1 / 8), "means_init": x[:8]}
    theirs = mixture.GaussianMixture(8, covariance_type="diag", precisions_init=np.ones((8, 12)), **common).fit(x)
    for data in (x, x.astype(np.float32)):
        ours = GaussianMixture(8, prior=0, stds_init=np.ones((8, 12)), **common).fit(data)
        for name in ("weights_", "means_", "covariances_", "lower_bound_", "n_iter_"):
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4)
        np.testing.assert_allclose([ours.bic(x), ours.aic(x)], [theirs.bic(x), theirs.aic(x)], rtol=1e-6)
        np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize("update", ["exact", "paper"])
@pytest.mark.parametrize("prior", [0, 1])
def test_the_objective_never_falls(Mixture, update, prior):
    x = rows(3000, 50, 20, True, 0.8)
    x[:, :3] = 0
    settings = {"update": update, "prior": prior, "max_iter": 25, "tol": 0, "random_state": 0}
    for model in (Mixture(24, **settings).fit(x), LayerHMM([6, 5], **settings).fit([x[:, :30], x[:, 30:]])):
        assert np.diff(model.history_).min() > -1e-5
        assert model.history_[-1] > model.history_[0] + 0.05


def test_a_lost_component_is_reseeded(Mixture):
    x = rows(3000, 10, 4, True, 3)
    start = np.concatenate([x[:3], np.full((1, 10), 1e4)])
    assert Mixture(4, means_init=start, random_state=0).fit(x).weights_.min() > 0.02


def test_groups_far_from_zero(Mixture):
    x = np.random.default_rng(0).normal(size=(40_000, 4)) + np.array([5, 5, 5, 1000])
    x[20_000:, :3] += 10_000
    model = Mixture(2, random_state=0).fit(x.astype(np.float32))
    order = model.means_[:, 0].argsort()
    np.testing.assert_allclose(model.means_[order], [[5, 5, 5, 1000], [10_005] * 3 + [1000]], atol=0.03)
    np.testing.assert_allclose(model.stds_, 1, atol=0.03)


@pytest.mark.parametrize(("D", "K"), [(3, 4), (64, 20)])
def test_timestamps_fit_as_they_do_without_the_offset(D, K):
    x = rows(4000, D, K, False, 2).astype(np.float64)
    plain, offset = (GaussianMixture(K, random_state=0).fit(x + shift) for shift in (0, 1.7e9))
    np.testing.assert_allclose(offset.means_ - 1.7e9, plain.means_, atol=1e-4)
    np.testing.assert_allclose(offset.stds_, plain.stds_, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_clusters_do_not_depend_on_the_scale(Mixture, scale):
    x = rows(4000, 64, 20, True)
    x[:, 0] = 0
    plain, scaled = (Mixture(20, random_state=0).fit_predict(x * np.float32(s)) for s in (1, scale))
    assert np.mean(plain == scaled) > 0.999


@pytest.mark.parametrize("prior", [0, 1])
@pytest.mark.parametrize("distinct", [1, 3, 500])
def test_dead_units_constant_columns_and_repeated_rows(Mixture, prior, distinct):
    x = rows(500, 70, 4, True)[np.arange(500) % distinct]
    x[:, 0], x[:, 1] = 0, 7
    for data in (x, x * (np.arange(500) % 4 > 0)[:, None], x * 0):
        model = Mixture(16, prior=prior, random_state=0).fit(data)
        assert_finite(model)
        held_out = torch.from_numpy(x[:5] + 1)  # the dead unit fires
        parameters = (torch.tensor(value) for value in (model.weights_, model.means_, model.stds_))
        wanted = reference.assign(held_out, next(parameters).log(), *parameters, model.rectified).log_likelihood
        assert wanted.isfinite().all()
        torch.testing.assert_close(model.score_samples(held_out), wanted, atol=1e-3, rtol=1e-5)


def test_sorted_batches_count_every_row_once(Mixture):
    x = np.random.default_rng(0).normal(5, 1, (30_001, 6)).astype(np.float32)
    x += 20 * np.repeat([0, 1, 2], [20_000, 9000, 1001])[:, None]
    whole, streamed = (Mixture(3, random_state=0).fit(data) for data in (x, np.split(x, range(1000, len(x), 1000))))
    np.testing.assert_allclose(np.sort(streamed.weights_) * len(x), [1001, 9000, 20_000], atol=1e-3)
    np.testing.assert_allclose(streamed.means_, whole.means_, atol=1e-5)
    online = Mixture(3, algorithm="online", max_iter=3, random_state=0).fit(x)
    np.testing.assert_allclose(online.weights_, whole.weights_, atol=0.002)


def test_online_em_nears_batch_em_in_five_passes(Mixture):
    x, held_out = np.split(rows(60_000, 40, 30, True, 0.8), [50_000])
    online, rng = Mixture(12, random_state=0).partial_fit(x[:1000]), np.random.default_rng(0)
    batch = copy.deepcopy(online).set_params(warm_start=True, tol=1e-4)  # from the same start, toward the same maximum
    floor, batch = (model.fit(x).score(held_out) for model in (Mixture(1), batch))
    for _ in range(5):
        for part in np.array_split(rng.permutation(x), 50):
            online.partial_fit(part)
    assert online.score(held_out) - floor > 0.98 * (batch - floor)


def test_online_em_cuts_a_large_array_into_few_batches(monkeypatch):
    x, sizes, expect = rows(1_500_000, 2, 3, False, 3.0), [], Chain.expect
    wanted = GaussianMixture(3, random_state=0).fit(x).score(x)
    monkeypatch.setattr(Chain, "expect", lambda *given: sizes.append(len(given[1][0])) or expect(*given))
    assert GaussianMixture(3, algorithm="online", max_iter=1, random_state=0).fit(x).score(x) > wanted - 0.002
    assert sum(sizes) == len(x)
    assert len(sizes) < 600


def test_a_constant_float32_column_is_as_wide_with_weights_as_without():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 4)).astype(np.float32)
    x[:, 1] = 0.1
    plain, weighted = (GaussianMixture().fit(x, sample_weight=w) for w in (None, rng.random(2000) + 0.5))
    assert weighted.stds_ == pytest.approx(plain.stds_, rel=0.1)


def test_float32_rows_at_a_tiny_scale_fit_as_they_do_at_their_own():
    x = check.draw_mixture(2000, 4, 3, False, 5)[0]
    own, tiny = (GaussianMixture(3, random_state=0).fit(rows) for rows in (x, x * 2.0**-90))
    torch.testing.assert_close(tiny.stds_ * 2.0**90, own.stds_, atol=0, rtol=1e-3)


def test_a_constant_step_is_the_papers_running_mean():
    batches = np.random.default_rng(0).normal(size=(3, 100, 2))
    model = GaussianMixture(step_size=0.25, prior=0)
    for batch in batches:
        model.partial_fit(batch)
    shares = np.array([0.75**2, 0.75 * 0.25, 0.25])
    np.testing.assert_allclose(model.means_[0], shares @ batches.mean(1))
    np.testing.assert_allclose(model.covariances_[0] + model.means_[0] ** 2, shares @ (batches**2).mean(1))


@pytest.mark.parametrize("begin", ["fit", "partial_fit"])
@pytest.mark.parametrize("step_size", [None, 0.3])
def test_one_stray_row_does_not_upset_partial_fit(Mixture, begin, step_size):
    x = rows(4000, 10, 4, Mixture.rectified, 2)
    model = getattr(Mixture(4, step_size=step_size, random_state=0), begin)(x)
    if begin == "partial_fit":
        for _ in range(5):
            model.partial_fit(x)
    before = model.score(x)
    assert model.partial_fit(x[:1] + 3).score(x) == pytest.approx(before, abs=0.01)


def test_weights_count_rows(Mixture):
    x, repeats = rows(900, 8, 3, True, 2), np.random.default_rng(0).integers(0, 4, 900)
    settings = {"means_init": x[:3], "max_iter": 5, "tol": 0}
    repeated = Mixture(3, **settings).fit(x.repeat(repeats, 0))
    weighted = Mixture(3, **settings).fit(x, sample_weight=repeats)
    np.testing.assert_allclose(weighted.means_, repeated.means_, atol=1e-4)
    assert weighted.score(x, sample_weight=repeats) == pytest.approx(repeated.score(x.repeat(repeats, 0)))
    shares = Mixture(3, **settings).fit(x, sample_weight=np.full(900, 1 / 900))
    np.testing.assert_allclose(shares.stds_, Mixture(3, **settings).fit(x).stds_, atol=1e-4)


def test_a_layer_hmm_takes_weights():
    xs = known_chain().sample(3000)[0]
    model = LayerHMM([3, 4, 2], family=known_chain().family, random_state=0, max_iter=3, warm_start=True).fit(xs)
    repeats = np.arange(3000) % 3
    repeated = copy.deepcopy(model).fit([x.repeat(repeats, 0) for x in xs])
    weighted = model.fit(xs, sample_weight=repeats)
    np.testing.assert_allclose(weighted.transitions_[0], repeated.transitions_[0], atol=1e-8)
    np.testing.assert_allclose(weighted.history_, repeated.history_, atol=1e-8)


def test_warm_starts_and_several_starts(Mixture):
    x = rows(3000, 8, 25, True)
    at_once, in_steps = (Mixture(9, max_iter=3, tol=0, random_state=0, warm_start=True).fit(x) for _ in range(2))
    at_once.set_params(max_iter=6).fit(x)
    in_steps.fit(x).fit(x)
    np.testing.assert_allclose(in_steps.history_, at_once.history_[3:])
    fits = [[Mixture(9, n_init=n, random_state=seed).fit(x).lower_bound_ for n in (1, 2, 6)] for seed in range(8)]
    assert all(best == sorted(best) for best in fits)
    assert any(best[0] < best[2] for best in fits)


def test_a_seed_gives_the_same_bits_and_leaves_the_global_state(Mixture):
    x = rows(20_000, 64, 20, True, 0.5)
    states = torch.get_rng_state(), np.random.get_state()[1:3]
    first, second = (Mixture(20, max_iter=4, random_state=7).fit(x) for _ in range(2))
    Mixture(3).fit(x[:50]).sample(3)
    assert first.means_.tobytes() == second.means_.tobytes()
    assert torch.equal(torch.get_rng_state(), states[0])
    np.testing.assert_equal(np.random.get_state()[1:3], states[1])


def test_a_warm_start_refuses_parameters_edited_to_another_width(Mixture):
    model, x = Mixture(2, random_state=0, warm_start=True).fit(rows(100, 2, 2, True)), rows(100, 500, 2, True)
    model.means_, model.stds_ = x[:2], np.ones((2, 500))
    with pytest.raises(ValueError, match=r"must have shape \(500\)"):
        model.fit(x)


def test_ctrl_c_stops_a_pass_and_leaves_the_model():
    x = torch.from_numpy(rows(500, 64, 20, True))
    model = RectifiedMixture(20, random_state=0, warm_start=True).fit(x)
    before, timer = model.means_.clone(), threading.Timer(0.2, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(x[:1].expand(10**9, 64), callback=lambda: pytest.fail("The pass ran to its end."))
    assert torch.equal(model.means_, before)


@pytest.mark.parametrize("Mixture", [GaussianMixture, RectifiedMixture])
def test_momentum_needs_under_half_the_passes_where_clusters_overlap(Mixture):
    rng = np.random.default_rng(0)
    x = np.maximum(0, rng.normal(size=(4000, 3)) @ rng.normal(size=(3, 16)) + 0.5 * rng.normal(size=(4000, 16)) + 2)
    lead = 0
    for seed in range(8):  # the two may reach different maxima
        plain = Mixture(16, max_iter=1, tol=0, random_state=seed, warm_start=True).fit(x).set_params(max_iter=49).fit(x)
        quick = Mixture(16, max_iter=24, tol=0, random_state=seed).fit(x)
        assert np.diff(quick.history_).min() > -1e-6
        lead += quick.lower_bound_ - plain.lower_bound_
    assert lead > 0


def test_rare_units_do_not_spoil_the_steps_with_momentum(monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(6000, 4)) @ rng.normal(size=(4, 128)) + 0.5 * rng.normal(size=(6000, 128))
    passes, expect = [], Chain.expect
    monkeypatch.setattr(Chain, "expect", lambda *given: passes.append(0) or expect(*given))
    for seed in range(3):
        RectifiedMixture(24, max_iter=20, tol=0, random_state=seed).fit(np.maximum(0, y - 1))
    assert len(passes) <= 63  # a step that is dropped costs a pass
