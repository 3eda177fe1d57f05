import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyig import check, ops, reference


def assert_both_agree(chain, row_weight=None):
    assert check.forward_backward_error(*chain, row_weight) <= 1
    assert check.viterbi_error(*chain) <= 1


@pytest.mark.parametrize(("N", "K"), [(0, [3, 2]), (1, [1]), (67, [7]), (203, [40] * 4), (35, [3, 131, 1, 70])])
def test_odd_sizes(backend, N, K):
    chain = check.draw_chain(N, K, backend)
    assert_both_agree(chain)
    assert_both_agree(chain, chain[0][0][:, 0])


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=5),
    st.sampled_from([1, 30, 3000]),
    st.sampled_from([0, 0.3, 0.8]),
    st.integers(0, 1000),
)
def test_steep_emissions_and_forbidden_transitions(backend, K, steepness, forbidden, seed):
    emissions, initial, transitions = check.draw_chain(37, K, backend, seed)
    generator = torch.Generator().manual_seed(seed)
    for tensor in (*transitions, emissions[-1]):
        tensor[(torch.rand(tensor.shape, generator=generator) < forbidden).to(backend)] = -math.inf
    assert_both_agree(([e * steepness for e in emissions], initial, transitions))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("steepness", [1, 300])
def test_chains_that_rule_out_nearly_every_state(backend, dtype, steepness):
    emissions, initial, transitions = check.draw_chain(150, [70, 41, 1, 90], backend)
    generator = torch.Generator().manual_seed(0)
    for tensor in emissions:  # but for the last rows, which need matrix products again
        second = tensor.topk(min(2, tensor.shape[1])).values[:120, -1:]
        tensor[:120][tensor[:120] < second] = -math.inf
    for tensor in (initial, *transitions):
        tensor[(torch.rand(tensor.shape, generator=generator) < 0.2).to(backend)] = -math.inf
    emissions[1][7] = -math.inf
    chain = [(e * steepness).to(dtype) for e in emissions], initial, transitions
    assert 20 < ops.forward_backward(*chain).log_likelihood[:120].isfinite().sum() < 119
    assert_both_agree(chain, torch.linspace(-1, 2, 150, device=backend))


def test_steps_that_repeat_a_matrix_or_only_its_memory(backend):
    emissions, initial, (a, b, *_) = check.draw_chain(53, [6] * 6 + [3, 3, 2], backend)
    narrower = [a.view(-1)[: J * K].view(J, K) for J, K in ((6, 3), (3, 3), (3, 2))]
    assert_both_agree((emissions, initial, [a, a, b, a, a, *narrower]))


def test_the_best_state_may_be_unreachable(backend):
    emissions = [torch.tensor([[0, -1e4]], device=backend), torch.tensor([[-2e4, 0]], device=backend)]
    chain = emissions, torch.zeros(2, device=backend), [torch.eye(2, device=backend).log()]
    assert_both_agree(chain)
    assert ops.forward_backward(*chain).posteriors[0].tolist() == [[0, 1]]


def test_an_impossible_row_harms_no_other(backend):
    emissions, initial, transitions = check.draw_chain(9, [4, 5, 3], backend)
    others = ops.forward_backward([e[:-1] for e in emissions], initial, transitions)
    emissions[1][-1] = -math.inf
    got = ops.forward_backward(emissions, initial, transitions)
    assert got.log_likelihood[-1] == ops.viterbi(emissions, initial, transitions).log_joint[-1] == -math.inf
    assert not any(posterior[-1].any() for posterior in got.posteriors)
    torch.testing.assert_close([p[:-1] for p in got.posteriors], others.posteriors)
    torch.testing.assert_close(got.pair_counts, others.pair_counts)


def test_very_many_layers(backend):
    emissions, initial, transitions = check.draw_chain(3, [4] * 600, backend)
    assert_both_agree(([e - 500 for e in emissions], initial, transitions))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32])
def test_any_dtype_and_strides(backend, dtype):
    emissions, initial, transitions = check.draw_chain(41, [6, 9], backend)
    assert_both_agree(([e.to(dtype).T.contiguous().T for e in emissions], initial.float(), [transitions[0].float()]))


def test_ties_go_to_the_lower_index(backend):
    zeros = torch.zeros(19, 19, device=backend)
    assert not ops.viterbi([zeros, zeros], zeros[0], [zeros]).states.any()


def test_the_log_likelihood_is_differentiable(backend):
    emissions, initial, transitions = check.draw_chain(11, [3, 5, 4], backend)
    leaves = [t.double().requires_grad_() for t in (*emissions, initial, *transitions)]
    weight = torch.linspace(-1, 2, 11, dtype=torch.float64, device=backend)
    got, wanted = (
        torch.autograd.grad(module.forward_backward(leaves[:3], leaves[3], leaves[4:]).log_likelihood, leaves, weight)
        for module in (ops, reference)
    )
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-5)
