"""The staging of rows, with a stand-in for CUDA's stream and pinned memory, and the errors without a device."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch

from pyig import ops
from pyig.models import transfer
from pyig.ops import backend as backends


def test_rows_travel_in_a_bounded_number_of_pinned_pieces(monkeypatch):
    empty, pinned, pending, most = torch.empty, [], set(), []

    def pin(shape, pin_memory, **options):
        pinned.append(shape[0] * pin_memory)
        return empty(shape, **options)

    def record_event():
        pending.add(piece := len(pinned))
        most.append(len(pending))
        return SimpleNamespace(synchronize=lambda: pending.remove(piece))

    rows, out = torch.arange(2000.0).reshape(100, 20)[:, ::2], torch.zeros(100, 10)
    monkeypatch.setattr(torch, "empty", pin)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=record_event))
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 3 * 40)
    monkeypatch.setattr(transfer, "_in_flight", deque())
    assert torch.equal(transfer._send_in_pieces(rows, out), rows)
    assert pinned == [3] * 33 + [1]
    assert max(most) == transfer._MOST_IN_FLIGHT


def test_a_build_without_cuda_says_what_to_do(monkeypatch):
    monkeypatch.setattr(backends, "is_built", lambda _: False)
    assert not ops.has_kernels("cuda")
    with pytest.raises(RuntimeError, match="Install it again with nvcc"):
        backends.backend_for(torch.device("cuda"))


@pytest.mark.skipif(not backends.is_built("cuda"), reason="the CUDA kernels are not built")
def test_a_device_that_cannot_run_the_kernels_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match=r"do not run on cuda:99 \(CUDA error: .+\)\. Update the driver"):
        backends.backend_for(torch.device("cuda", 99))
