"""Make the five figures of the paper's supplement, by the authors' rank and by effect.

python examples/paper_figures.py data/ figures/

data/ holds mnist.npz and photos/, as mnist_path.py and vgg16_graphs.py describe them.
"""

import sys
from pathlib import Path

from mnist_path import draw_nine
from vgg16_graphs import TRACTOR, ZEBRA, vgg16_atlas

if len(sys.argv) != 3:
    sys.exit(__doc__)
data, out = map(Path, sys.argv[1:])
draw_nine(data / "mnist.npz", out)

atlas = vgg16_atlas(data / "photos", out)
zebra, tractor = data / "photos" / ZEBRA / "zebra_032.jpg", data / "photos" / TRACTOR / "tractor_007.jpg"
snowplow = data / "photos" / TRACTOR / "tractor_074.jpg"  # the network takes this one for a snowplow
for rank in ("likelihood", "effect"):
    atlas.image_graph(zebra, rank=rank).save(out / f"2-zebra-image-{rank}.png")
    atlas.class_graph("tractor", rank=rank).save(out / f"3-tractor-class-{rank}.png")
    atlas.mistake_graphs(snowplow, "tractor", rank=rank).save(out / f"4-tractor-taken-for-snowplow-{rank}.png")
    atlas.image_graph(tractor, rank=rank, whole_images=True).save(out / f"5-tractor-image-{rank}.png")
atlas.image_graph(snowplow, versus="tractor").save(out / "4-snowplow-rather-than-tractor.png")
