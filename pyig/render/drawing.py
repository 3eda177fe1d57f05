"""A Graphviz graph with its pictures, and how it becomes a file."""

import base64
import hashlib
import html
import io
import os
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import graphviz
from PIL import Image

from pyig.render.labels import FONT, FONT_FOLDER, INK

Point = tuple[float, float]

_PNG_DPI = 130
_PNG_SIDE = 16_000  # cairo refuses a bitmap of 2**15 pixels a side

# Graphviz keeps every picture that it has read until its process ends, and finds its fonts once, through the
# environment. A process of its own keeps both away from the user's.
_DRAW = "import sys, pygraphviz; pygraphviz.AGraph('graph.dot').draw('out', sys.argv[1], 'nop2')"
_FONTS = """<fontconfig><dir>{}</dir><include ignore_missing="yes">/etc/fonts/fonts.conf</include>
<cachedir prefix="xdg">fontconfig</cachedir></fontconfig>"""


class Drawing:
    """A figure. `dot` is its `graphviz.Digraph`, free to restyle, and `pictures` holds the files that it names.

    Every node and edge has its place already, in points, with y running down the page.
    """

    def __init__(self) -> None:
        font = {"fontname": FONT, "fontcolor": INK, "fontsize": "12"}
        self.dot = graphviz.Digraph(
            graph_attr={"layout": "nop2", "bgcolor": "white", "pad": "0.2", "outputorder": "edgesfirst", **font},
            node_attr={"shape": "plain", **font},
            edge_attr={"arrowsize": "0.7", **font},
        )
        self.pictures: dict[str, bytes] = {}
        self._places: list[Point] = []

    def picture(self, image: Image.Image, width: float, height: float) -> str:
        """Keep a picture, and give the table cell that shows it."""
        file = io.BytesIO()
        image.save(file, "png", compress_level=1)
        name = f"{hashlib.sha256(file.getvalue()).hexdigest()[:20]}.png"
        self.pictures[name] = file.getvalue()
        size = f'FIXEDSIZE="TRUE" WIDTH="{width:.0f}" HEIGHT="{height:.0f}" CELLPADDING="0"'
        return f'<TD {size}><IMG SCALE="BOTH" SRC="{name}"/></TD>'

    def node(self, name: str, label: str, at: Point) -> None:
        """Centre a label, in Graphviz's HTML, on a point."""
        self._places.append(at)
        self.dot.node(name, f"<{label}>", pos=_point(at))

    def edge(self, tail: str, head: str, stops: list[Point], vertical: bool, **style: str) -> None:
        """Draw an arrow through `stops`, which it passes upright or level, and which end at its tip."""
        axis = int(vertical)
        tip = stops[-1]
        end = list(tip)
        end[axis] -= 7 if tip[axis] > stops[0][axis] else -7
        curve = [stops[0]]
        for (x0, y0), (x1, y1) in pairwise([*stops[:-1], (end[0], end[1])]):
            x, y = (x0 + x1) / 2, (y0 + y1) / 2
            curve += [(x0, y), (x1, y), (x1, y1)] if vertical else [(x, y0), (x, y1), (x1, y1)]
        self.dot.edge(tail, head, pos=f"e,{_point(tip)} " + " ".join(map(_point, curve)), **style)

    def render(self, kind: str) -> bytes:
        """Give the contents of an "svg", "png" or "pdf" file."""
        dot = self.dot.copy()
        if kind == "png":
            extent = max(max(values) - min(values) for values in zip(*self._places, strict=True)) + 1000
            dot.graph_attr.setdefault("dpi", f"{min(_PNG_DPI, 72 * _PNG_SIDE / extent):.0f}")
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            self._write_pictures(folder)
            (folder / "graph.dot").write_text(dot.source, "utf-8")
            (folder / "fonts.conf").write_text(_FONTS.format(html.escape(str(FONT_FOLDER))), "utf-8")
            imports = os.pathsep.join(map(os.path.abspath, sys.path))
            places = {"FONTCONFIG_FILE": str(folder / "fonts.conf"), "PYTHONPATH": imports}
            done = subprocess.run(
                [sys.executable, "-c", _DRAW, kind], cwd=folder, env=os.environ | places, capture_output=True
            )
            complaints = done.stderr.decode(errors="replace")
            # Graphviz leaves out a picture or a label that it cannot read, and still reports success.
            if done.returncode or re.search("^Error|improper image", complaints, re.MULTILINE):
                raise RuntimeError(f"Graphviz could not draw this figure:\n{complaints}")
            contents = (folder / "out").read_bytes()
        return self._complete(contents.decode()).encode() if kind == "svg" else contents

    def export(self, folder: Path) -> bytes:
        """Write the pictures to `folder`, and give the contents of a .dot file that stands beside it."""
        self._write_pictures(folder)
        dot = self.dot.copy()
        dot.graph_attr["imagepath"] = graphviz.escape(folder.name)
        return dot.source.encode()

    def _write_pictures(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, contents in self.pictures.items():
            (folder / name).write_bytes(contents)

    def _complete(self, svg: str) -> str:
        """Put the pictures inside an SVG, and name fonts of like width for a reader who lacks ours."""

        def embed(link: re.Match[str]) -> str:
            return f'<image xlink:href="data:image/png;base64,{base64.b64encode(self.pictures[link[1]]).decode()}"'

        svg = re.sub(r'<image xlink:href="([^"]*)"', embed, svg)
        return svg.replace(f'font-family="{FONT}"', f'font-family="{FONT},Verdana,sans-serif"')


def _point(at: Point) -> str:
    return f"{at[0]:.1f},{-at[1]:.1f}"
