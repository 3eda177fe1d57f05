"""The twins against references that others wrote."""

import itertools

import mpmath
import numpy as np
import pytest
import torch
from hmmlearn import hmm
from scipy import optimize, stats
from sklearn.mixture import GaussianMixture

from pyig import check, ops, reference

CPU = torch.device("cpu")


def one(value):
    return torch.tensor([[value]], dtype=torch.float64)


@pytest.mark.parametrize("gamma", [-40, -8, -1, 0, 0.5, 8, 40, 150, 250, 1e4])
def test_tails_agree_with_mpmath(gamma):
    with mpmath.workdps(80):
        std = mpmath.mpf(2)
        mean, mass = gamma * std, mpmath.ncdf(-gamma)
        hazard = mpmath.npdf(gamma) / mass
        first = mean - std * hazard
        variance = mean**2 + std**2 - std * mean * hazard - first**2
        wanted = [float(value) for value in (mpmath.log(mass), first, variance)]
    got = reference.log_prob(one(0), one(2 * gamma), one(2)), *reference.censored_moments(one(2 * gamma), one(2))
    assert [t.item() for t in got] == pytest.approx(wanted, rel=1e-6, abs=1e-70)


@pytest.mark.parametrize("true_mean", [-1.5, 0.0, 2.0])
def test_both_updates_reach_scipys_censored_fit(true_mean):
    x = np.random.default_rng(0).normal(true_mean, 1.3, 3000).clip(0)
    wanted = stats.norm.fit(stats.CensoredData.left_censored(x, x == 0))
    seen = reference.weighted_stats(torch.tensor(x)[:, None], torch.ones(len(x), 1))
    exact, paper = reference.maximize(seen, one(0), one(1)), (one(0), one(1))
    for _ in range(600):
        paper = reference.maximize(seen, *paper, update="paper")[1:3]
    assert [exact.mean.item(), exact.std.item()] == pytest.approx(wanted, abs=3e-4)
    assert [t.item() for t in paper] == pytest.approx(wanted, abs=3e-4)


def test_both_updates_maximise_likelihood_plus_prior():
    x = np.array([0, 0, 0, 0, 0, 0.4, 1.1])

    def log_prior(mean, std):
        return 2 * (-np.log(std) - 0.5 * 0.7 / std**2 + 0.2 * stats.norm.logcdf(mean / std))

    def loss(p):
        return -np.where(x > 0, stats.norm.logpdf(x, *p), stats.norm.logcdf(0, *p)).sum() - log_prior(*p)

    wanted = optimize.minimize(loss, [0, 1], method="Nelder-Mead", tol=1e-10).x
    seen = reference.weighted_stats(torch.tensor(x)[:, None], torch.ones(len(x), 1))
    prior = ops.Prior(one(0.7)[0], one(0.2)[0], 2.0)
    exact, paper = reference.maximize(seen, one(0), one(1), prior=prior), (one(0), one(1))
    for _ in range(300):
        paper = reference.maximize(seen, *paper, update="paper", prior=prior)[1:3]
    assert [exact.mean.item(), exact.std.item()] == pytest.approx(wanted, abs=1e-6)
    assert [t.item() for t in paper] == pytest.approx(wanted, abs=1e-6)
    assert exact.log_prior.item() == pytest.approx(log_prior(*wanted), abs=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_gaussian_step_is_scikit_learns():
    x, log_weight, mean, std = check.draw_mixture(400, 5, 3, rectified=False)
    start = {"weights_init": log_weight.exp().numpy(), "means_init": mean.numpy(), "precisions_init": std.numpy() ** -2}
    theirs = GaussianMixture(3, covariance_type="diag", max_iter=1, reg_covar=0, **start).fit(x.double().numpy())
    seen = reference.mixture_stats(x, log_weight, mean, std, False)
    ours = reference.maximize(seen, mean, std, False)
    assert seen.log_likelihood.item() / 400 == pytest.approx(theirs.lower_bound_)
    np.testing.assert_allclose(ours.log_weight.exp(), theirs.weights_)
    np.testing.assert_allclose(ours.mean, theirs.means_)
    np.testing.assert_allclose(ours.std**2, theirs.covariances_)
    assigned = reference.assign(x, *ours[:3], False)
    np.testing.assert_array_equal(assigned.index, theirs.predict(x.double().numpy()))
    np.testing.assert_allclose(assigned.log_likelihood, theirs.score_samples(x.double().numpy()))


def test_chains_agree_with_enumeration():
    K = [2, 4, 3]
    emissions, initial, transitions = check.draw_chain(6, K, CPU)
    emissions[1] *= 3000
    transitions[0][:, emissions[1][0].argmax()] = -torch.inf
    paths = list(itertools.product(*map(range, K)))
    joint = torch.stack(
        [
            initial[p[0]]
            + sum(e[:, k].double() for e, k in zip(emissions, p, strict=True))
            + sum(t[p[i], p[i + 1]] for i, t in enumerate(transitions))
            for p in paths
        ]
    )
    share, weight = joint.softmax(0).reshape(*K, 6), torch.arange(6.0, dtype=torch.float64)
    got = reference.forward_backward(emissions, initial, transitions, weight)
    torch.testing.assert_close(got.log_likelihood, joint.logsumexp(0))
    torch.testing.assert_close(got.posteriors, [share.sum(other).T for other in ((1, 2), (0, 2), (0, 1))])
    torch.testing.assert_close(got.pair_counts, [share.sum(2) @ weight, share.sum(0) @ weight])
    best = reference.viterbi(emissions, initial, transitions)
    assert best.states.tolist() == [list(paths[i]) for i in joint.argmax(0)]
    torch.testing.assert_close(best.log_joint, joint.amax(0))


@pytest.mark.parametrize("module", [reference, ops], ids=["twin", "kernel"])
def test_a_time_series_agrees_with_hmmlearn(module):
    _, initial, (transition,) = check.draw_chain(1, [5, 5], CPU)
    _, _, mean, std = check.draw_mixture(1, 3, 5, rectified=False)
    theirs = hmm.GaussianHMM(5, covariance_type="diag")
    theirs.startprob_, theirs.transmat_ = initial.exp().numpy(), transition.exp().numpy()
    theirs.means_, theirs.covars_, theirs.n_features = mean.numpy(), std.numpy() ** 2, 3
    series = theirs.sample(1000, random_state=0)[0]
    chain = module.log_prob(torch.tensor(series), mean, std, False).split(1), initial, [transition] * 999
    smoothed, path = module.forward_backward(*chain), module.viterbi(*chain)
    assert smoothed.log_likelihood.item() == pytest.approx(theirs.score(series), rel=1e-10)
    np.testing.assert_allclose(torch.cat(smoothed.posteriors), theirs.predict_proba(series), atol=1e-8)
    assert path.log_joint.item() == pytest.approx(theirs.decode(series)[0], rel=1e-10)
    np.testing.assert_array_equal(path.states[0], theirs.predict(series))


def test_cooccurrence_is_a_loop_over_positions():
    generator = torch.Generator().manual_seed(0)
    upper, lower = torch.randint(3, (2, 3, 4), generator=generator), torch.randint(5, (2, 6, 5), generator=generator)
    wanted = torch.zeros(3, 5, dtype=torch.int64)
    for b, h, w, dy, dx in itertools.product(range(2), range(3), range(4), range(4), range(3)):
        y, x = 2 * h - 1 + dy, w + dx
        if 0 <= y < 6 and 0 <= x < 5:
            wanted[upper[b, h, w], lower[b, y, x]] += 1
    assert torch.equal(reference.cooccurrence(upper, lower, 3, 5, (4, 3), (2, 1), (-1, 0)), wanted)
