"""What only a real device can show."""

import numpy as np
import pytest
import torch

from pyig import check, ops
from pyig.models import transfer


@pytest.fixture
def gpu(backend):
    if backend.type != "cuda":
        pytest.skip("needs a GPU")
    return backend


def test_no_op_waits_for_the_device_and_all_follow_the_stream(gpu):
    x, log_weight, mean, std = (t.to(gpu) for t in check.draw_mixture(5000, 40, 33, True))
    chain, words = check.draw_chain(5000, [5, 7], gpu), torch.ones(2, 4, 4, dtype=torch.int64, device=gpu)

    def run(x):
        stats = ops.mixture_stats(x, log_weight, mean, std, True, x[:, 0])
        stats = stats + ops.weighted_stats(x, ops.log_prob(x, mean, std).softmax(1))
        ops.forward_backward(*chain), ops.viterbi(*chain), ops.assign(x, log_weight, mean, std)
        ops.cooccurrence(words, words, 2, 2, (1, 1), (1, 1), (0, 0))
        return ops.maximize(stats, mean, std, min_std=0.1).mean

    stream, late = torch.cuda.Stream(gpu), torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        wanted = run(x)  # this also loads the kernels and fills torch's cache, either of which may wait
        torch.cuda._sleep(4 * 10**9)
        got = run(late.copy_(x))
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(got, wanted)


def test_more_than_2_31_elements(gpu):
    x, *mixture = (t.to(gpu) for t in check.draw_mixture(1000, 64, 8, True, 20))
    x, copies = x.byte(), 34_000
    got, wanted = ops.mixture_stats(x.repeat(copies, 1), *mixture), ops.mixture_stats(x, *mixture) * copies
    torch.testing.assert_close(got.moments[:2], wanted.moments[:2], atol=1e-6, rtol=1e-7)
    torch.testing.assert_close(got.moments[2:], wanted.moments[2:], atol=1e-6, rtol=1e-6)  # both are float32 sums
    torch.testing.assert_close(got.log_likelihood, wanted.log_likelihood)


def test_another_device_than_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = torch.device("cuda", (gpu.index + 1) % torch.cuda.device_count())
    assert all(error <= 1 for _, error in check.errors(other))
    assert torch.cuda.current_device() == gpu.index


def test_rows_arrive_through_pinned_buffers(gpu, monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 4096)
    rows = torch.from_numpy(np.random.default_rng(0).random((5000, 66), dtype=np.float32))[:, ::2]
    assert torch.equal(transfer.send(rows, gpu).cpu(), rows)
