"""The kernels, as functions of tensors. `pyig.reference` defines each in a few lines of float64 torch.

Shapes: N rows, D units, K components, L layers.
"""

from pyig.ops.backend import backends, has_kernels, use_backend
from pyig.ops.chain import Paths, Smoothed, forward_backward, viterbi
from pyig.ops.counting import cooccurrence
from pyig.ops.mixture import assign, log_prob, maximize, mixture_stats, weighted_stats
from pyig.ops.packed import Assignment, Packed
from pyig.ops.stats import Maximum, Prior, Stats

__all__ = [
    "Assignment",
    "Maximum",
    "Packed",
    "Paths",
    "Prior",
    "Smoothed",
    "Stats",
    "assign",
    "backends",
    "cooccurrence",
    "forward_backward",
    "has_kernels",
    "log_prob",
    "maximize",
    "mixture_stats",
    "use_backend",
    "viterbi",
    "weighted_stats",
]
