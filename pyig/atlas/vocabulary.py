"""The estimators that turn a network's maps into words: a dictionary per spatial layer, one HMM over the dense ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyig import ops
from pyig.models import LayerHMM, Mixture


class Words(NamedTuple):
    """Per layer, (B, H, W): each position's word, and the log-likelihood of its row."""

    words: dict[str, Tensor]
    log_likelihood: dict[str, Tensor]


def clustering_device(device: torch.device) -> torch.device:
    """Where the rows from a network on `device` are clustered."""
    return device if ops.has_kernels(device) else torch.device("cpu")


@dataclass(frozen=True)
class Vocabulary:
    """Its estimators are kept on the CPU, and read maps on any device."""

    dictionaries: dict[str, Mixture]
    hmm: LayerHMM | None
    dense: tuple[str, ...]  # the HMM's layers

    def n_words(self, layer: str) -> int:
        if layer in self.dictionaries:
            return len(self.dictionaries[layer].means_)
        assert self.hmm is not None
        return len(self.hmm.means_[self.dense.index(layer)])

    def read(self, maps: Mapping[str, Tensor]) -> Words:
        """Read (B, H, W, C) maps. A dense layer's word is its Viterbi state, so dense layers come all or none."""
        rows = {name: m.detach().flatten(0, 2).to(clustering_device(m.device)) for name, m in maps.items()}
        found = {name: self.dictionaries[name].assign(x)[:2] for name, x in rows.items() if name in self.dictionaries}
        if self.hmm is not None and self.dense[0] in rows:
            paths = self.hmm.decode([rows[name] for name in self.dense]).states
            for index, (name, states) in enumerate(zip(self.dense, paths.T, strict=True)):
                x = rows[name]
                mean, std = (torch.as_tensor(p[index], device=x.device) for p in (self.hmm.means_, self.hmm.stds_))
                emissions = ops.log_prob(x, mean, std, rectified=self.hmm.family[index] == "rectified")
                found[name] = states, emissions.gather(1, states[:, None])
        return Words(*({name: found[name][part].reshape(m.shape[:3]) for name, m in maps.items()} for part in (0, 1)))
