import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from pyig import check, ops
from pyig.ops.backend import matrix

CPU = torch.device("cpu")


def test_every_op_passes_opcheck():
    x, log_weight, mean, std = check.draw_mixture(20, 5, 3, True)
    stats, words = ops.mixture_stats(x, log_weight, mean, std), torch.ones(2, 3, 3, dtype=torch.int64)
    emissions, initial, transitions = check.draw_chain(20, [3, 4], CPU)
    tracked = [[e.clone().requires_grad_() for e in emissions], initial.clone().requires_grad_(), transitions]
    calls = {
        "log_prob": (*(t.clone().requires_grad_() for t in (x, mean, std)), True),
        "log_prob_backward": (x[:, :3], x, mean, std, True, True, False),
        "assign": (x, log_weight, mean, std, True),
        "mixture_stats": (x, log_weight, mean, std, True, x[:, 0]),
        "weighted_stats": (x, x[:, :2], False),
        "merge_stats": (stats.count, stats.moments, stats.count, stats.moments),
        "maximize": (stats.count, stats.moments, mean, std, True, "exact", std[0], std[1], 1.0, 0.0),
        "forward_backward": (*tracked, None),
        "viterbi": (emissions, initial, transitions),
        "cooccurrence": (words, words, 2, 2, [3, 3], [1, 1], [-1, -1]),
    }
    assert set(calls) == set(torch.ops.pyig)
    for name, arguments in calls.items():
        assert set(torch.library.opcheck(getattr(torch.ops.pyig, name), arguments).values()) == {"SUCCESS"}


def test_ops_compile_into_one_graph():
    x, log_weight, mean, std = check.draw_mixture(50, 5, 3, True)

    def step(x, mean, std):
        emissions = ops.log_prob(x, mean, std)
        chain = [emissions, emissions * 0.5], log_weight, [log_weight.expand(3, 3)]
        stats = ops.mixture_stats(x, log_weight, mean, std)
        new = ops.maximize(stats + ops.weighted_stats(x, emissions.softmax(1)), mean, std)
        loss = ops.forward_backward(*chain).log_likelihood.sum()
        return loss, new.mean, ops.viterbi(*chain).states, ops.assign(x, log_weight, mean, std).index

    mean.requires_grad_()
    got, wanted = torch.compile(step, fullgraph=True)(x, mean, std), step(x, mean, std)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(torch.autograd.grad(got[0], mean), torch.autograd.grad(wanted[0], mean))


def test_gradients_match_finite_differences(rectified):
    x, _, mean, std = check.draw_mixture(9, 4, 3, rectified)
    on = (x != 0).double()  # a zero cannot be nudged
    leaves = [t.double().requires_grad_() for t in (x, mean, std)]
    assert torch.autograd.gradcheck(lambda x, mean, std: ops.log_prob(x * on, mean, std, rectified), leaves)


def test_threads_may_share_a_packed_mixture():
    x, *mixture = check.draw_mixture(2000, 64, 48, True)
    shared = ops.Packed(*mixture)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: shared.assign(x).log_likelihood, range(12)))
    assert all(torch.equal(result, ops.assign(x, *mixture).log_likelihood) for result in results)


def test_a_kernel_releases_the_gil():
    x, *mixture = check.draw_mixture(1, 256, 256, True)
    out, half_written = torch.zeros(40_000, 256), False
    arguments = "log_prob", x.expand(40_000, 256), torch.inf, matrix(out)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(ops.Packed(*mixture)._run, *arguments)
        while not call.done():
            half_written |= bool(out[0, 0] != 0 and out[-1, -1] == 0)
    call.result()
    assert half_written


def test_ops_run_inside_and_beside_dataloader_workers():
    x, *mixture = check.draw_mixture(3000, 64, 32, True)
    wanted = ops.assign(x, *mixture).index  # threads exist before the fork
    loader = DataLoader(
        x.split(1000),
        batch_size=None,
        collate_fn=lambda part: (part, ops.assign(part, *mixture).index),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    inside, beside = zip(*((index, ops.assign(part, *mixture).index) for part, index in loader), strict=True)
    assert torch.equal(torch.cat(inside), wanted)
    assert torch.equal(torch.cat(beside), wanted)


def test_using_the_kernels_loads_nothing_heavy():
    script = """if True:
        import sys, pyig
        assert "torch" not in sys.modules
        import torch
        x = torch.ones(2, 2, requires_grad=True)
        pyig.ops.log_prob(x, x, x).sum().backward()
        pyig.ops.assign(x, x[0], x, x)
        assert not {"sklearn", "torch._dynamo"} & set(sys.modules)
        pyig.GaussianMixture().fit(x)
        assert not {"matplotlib", "pygraphviz", "graphviz", "torch._dynamo"} & set(sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_check_passes_and_can_fail(monkeypatch):
    text, passed = check.report()
    assert passed, text
    right = ops.log_prob
    monkeypatch.setattr(ops, "log_prob", lambda *arguments: right(*arguments) + 0.01)
    text, passed = check.report()
    assert not passed
    assert "FAILED" in text


@pytest.mark.slow
def test_more_than_two_billion_elements():
    x = torch.zeros(2**25 + 3, 64, dtype=torch.uint8)
    x[-1] = 7
    stats = ops.mixture_stats(x, torch.zeros(2), torch.tensor([[0.0], [7.0]]).expand(2, 64), torch.ones(2, 64), False)
    assert stats.count.tolist() == [2**25 + 2, 1]
    assert stats.mean[1].tolist() == [7] * 64
