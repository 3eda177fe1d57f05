"""A tour that needs no download: a path through an MLP, and a shortcut found in a CNN."""

from pyig.demo.tour import run

__all__ = ["run"]
