"""Sending rows from the host to a device, while it is still computing on the last ones."""

from collections import deque

import torch
from torch import Tensor

_PIECE_BYTES = 32 << 20
_MOST_IN_FLIGHT = 8

# Torch reuses a pinned buffer only once its copy is done, so waiting for the oldest copy bounds their number.
_in_flight: deque[torch.cuda.Event] = deque()


def send(rows: Tensor, device: torch.device) -> Tensor:
    """Like `rows.to(device)`, but from the CPU to CUDA it goes through pinned buffers, on the current stream."""
    if not rows.is_cpu or device.type != "cuda" or not rows.numel():
        return rows.to(device)
    return _send_in_pieces(rows, torch.empty(rows.shape, dtype=rows.dtype, device=device))


def _send_in_pieces(rows: Tensor, out: Tensor) -> Tensor:
    step = max(1, _PIECE_BYTES // out[0].nbytes)
    for source, target in zip(rows.split(step), out.split(step), strict=True):
        if len(_in_flight) >= _MOST_IN_FLIGHT:
            _in_flight.popleft().synchronize()
        pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        target.copy_(pinned.copy_(source), non_blocking=True)
        _in_flight.append(torch.cuda.current_stream(out.device).record_event())
    return out
