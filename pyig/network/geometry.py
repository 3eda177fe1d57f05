"""Receptive fields as plain geometry. Every pair is (height, width); a 1-D signal has height 1."""

from dataclasses import dataclass

Pair = tuple[int, int]
Box = tuple[int, int, int, int]  # left, top, right, bottom, as Pillow takes them

_CROP_SHARE = 0.4
_CROP_CELLS = 3


@dataclass(frozen=True)
class Field:
    """Position j of a layer sees `size` positions of a map below it, from `offset + j * stride` on.

    A layer that sees the whole map from every position has that map's size, with stride 0 and offset 0.
    """

    size: Pair
    stride: Pair
    offset: Pair

    @classmethod
    def whole(cls, extent: Pair) -> "Field":
        """The field that is all of a map."""
        return cls(extent, (0, 0), (0, 0))

    def box(self, position: Pair, extent: Pair) -> Box:
        """What one position sees of a map of size `extent`, clipped at its borders."""
        top, left = (self.offset[axis] + position[axis] * self.stride[axis] for axis in (0, 1))
        return max(left, 0), max(top, 0), min(left + self.size[1], extent[1]), min(top + self.size[0], extent[0])

    def crop(self, position: Pair, grid: Pair, extent: Pair) -> Box:
        """The part of an input to show for one position of `grid`: local, inside the input, and of one size."""
        top, bottom = self._span(0, position[0], grid[0], extent[0])
        left, right = self._span(1, position[1], grid[1], extent[1])
        return left, top, right, bottom

    def _span(self, axis: int, index: int, cells: int, length: int) -> Pair:
        if cells == 1:
            return 0, length
        if self.stride[axis]:
            size = self.size[axis]
            centre = self.offset[axis] + index * self.stride[axis] + size / 2
        else:
            size = round(_CROP_CELLS * length / cells)
            centre = (index + 0.5) * length / cells
        size = max(min(size, round(_CROP_SHARE * length)), 1)
        start = min(max(round(centre - size / 2), 0), length - size)
        return start, start + size
