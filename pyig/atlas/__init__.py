"""The atlas: fitting one, keeping it, and asking it questions."""

from pyig.atlas.atlas import Atlas
from pyig.atlas.fitting import fit
from pyig.atlas.opening import load

__all__ = ["Atlas", "fit", "load"]
