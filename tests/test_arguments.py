"""Wrong arguments to the ops, on the CPU, where a bad value is an error at once."""

import math
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyig import check, ops

CPU = torch.device("cpu")


def good_calls():
    x, log_weight, mean, std = check.draw_mixture(150, 40, 32, True)
    stats, words = ops.mixture_stats(x, log_weight, mean, std), torch.ones(2, 3, 3, dtype=torch.int64)
    return {
        "log_prob": (ops.log_prob, [x, mean, std, True]),
        "assign": (ops.assign, [x, log_weight, mean, std, True]),
        "mixture_stats": (ops.mixture_stats, [x, log_weight, mean, std, True, x[:, 0].clone()]),
        "weighted_stats": (ops.weighted_stats, [x, x[:, :3].clone(), True]),
        "maximize": (
            lambda c, m, mean, std, v, r, s, f: ops.maximize(
                ops.Stats(c, m, stats.log_likelihood), mean, std, prior=ops.Prior(v, r, s), min_std=f
            ),
            [stats.count, stats.moments, mean, std, std[0], std[1], 1.0, 0.0],
        ),
        "merge": (lambda c, m: stats + ops.Stats(c, m, stats.log_likelihood), [stats.count, stats.moments]),
        "forward_backward": (ops.forward_backward, [*check.draw_chain(150, [3, 4], CPU), x[:, 0].clone()]),
        "viterbi": (ops.viterbi, check.draw_chain(150, [3, 4], CPU)),
        "cooccurrence": (ops.cooccurrence, [words, words.clone(), 2, 2, (3, 3), (1, 1), (-1, -1)]),
    }


@pytest.mark.parametrize(
    ("op", "argument", "place", "value", "message"),
    [
        ("log_prob", 0, (149, 7), math.nan, r"x\[149, 7\] is NaN"),
        ("assign", 0, (3, 39), math.inf, r"x\[3, 39\] is inf"),
        ("mixture_stats", 0, (77, 0), -0.5, r"x\[77, 0\] is -0.5.*Gaussian"),
        ("mixture_stats", 5, 9, -1, r"row_weight\[9\] is -1"),
        ("mixture_stats", 1, 2, math.nan, r"log_weight\[2\] is NaN"),
        ("assign", 1, slice(None), -math.inf, "log_weight is -inf everywhere"),
        ("log_prob", 1, (4, 5), math.nan, r"mean\[4, 5\] is NaN"),
        ("log_prob", 2, (4, 5), 0, r"std\[4, 5\] is 0"),
        ("weighted_stats", 1, (8, 1), -2, r"weights\[8, 1\] is -2"),
        ("maximize", 1, (2, 1, 1), math.nan, "stats.moments"),
        ("maximize", 4, 3, math.nan, r"prior.variance\[3\] is NaN"),
        ("viterbi", 1, 1, math.inf, r"log_initial\[1\] is inf"),
        ("forward_backward", 3, 6, math.nan, r"row_weight\[6\] is NaN"),
        ("cooccurrence", 1, (1, 2, 0), 2, r"lower\[1, 2, 0\] is 2.*from 0 to 1"),
    ],
)
def test_a_bad_value_is_located(op, argument, place, value, message):
    function, arguments = good_calls()[op]
    arguments[argument][place] = value
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_a_bad_emission_is_located():
    chain = check.draw_chain(99, [3, 4], CPU)
    chain[0][1][98, 3] = math.nan
    for op in (ops.forward_backward, ops.viterbi):
        with pytest.raises(ValueError, match=r"log_emissions\[1\]\[98, 3\] is NaN"):
            op(*chain)


def test_a_wrong_shape_is_named():
    x, log_weight, mean, std = check.draw_mixture(5, 4, 3, True)
    with pytest.raises(ValueError, match=r"x must have shape \(N, 4\), but has \(5, 3\)"):
        ops.log_prob(x[:, :3], mean, std)
    with pytest.raises(ValueError, match=r"log_weight must have shape \(3\), but has \(2,\)"):
        ops.assign(x, log_weight[:2], mean, std)
    emissions, initial, transitions = check.draw_chain(5, [3, 4], CPU)
    with pytest.raises(ValueError, match=r"log_transitions\[0\] must have shape \(3, 4\)"):
        ops.viterbi(emissions, initial, [transitions[0].T])
    with pytest.raises(ValueError, match="no CPU back end 'sse9'"), ops.use_backend("sse9"):
        pass


SPOILERS = [
    *(lambda _, value=value: value for value in (None, "x", -1, 0, 2**62, math.nan, (), [], (2**62, -(2**62)))),
    lambda t: t[:0],
    lambda t: t[1:],
    lambda t: t[..., :1],
    lambda t: t[None],
    lambda t: t.sum(),
    lambda t: t.numpy(),
    lambda t: t.to_sparse(),
    lambda t: t.to("meta"),
    lambda t: t.to(torch.complex64),
    lambda t: t.to(torch.float8_e5m2),
    lambda t: t.to(torch.int8),
    lambda t: t * math.nan,
    lambda t: t * -1e300,
    lambda t: t.double() * 1e-310,
    lambda t: t.double() * 1e71,
    lambda t: t.flatten()[0].expand(t.shape),
]


@settings(max_examples=600)
@given(st.sampled_from(list(good_calls())), st.integers(0, 99), st.sampled_from(SPOILERS))
def test_no_argument_crashes_the_interpreter(op, place, spoil):
    function, arguments = good_calls()[op]
    holder, index = arguments, place % len(arguments)
    if isinstance(arguments[index], list) and place % 2:
        holder, index = arguments[index], -1
    with suppress(ValueError, TypeError, RuntimeError, AttributeError, IndexError):
        holder[index] = spoil(holder[index])
        function(*arguments)
    function, arguments = good_calls()[op]
    assert function(*arguments) is not None  # the op still works afterwards
