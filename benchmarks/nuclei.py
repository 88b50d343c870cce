"""The built-in detector's F1, pooled over tiles NAME.png that have instance masks NAME_mask.tif."""

from pathlib import Path

import click
import numpy as np
import tifffile

from multivstain.analysis.cells.nuclei import nuclei_in_he
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.slide import read_rgb


def counts(folder: Path, mpp: float) -> dict[str, tuple[int, int, int]]:
    """By tile: matches, detections and true nuclei. A mask matches one of the centres inside it."""
    found = {}
    for mask in sorted(folder.glob("*_mask.tif")):
        name = mask.name.removesuffix("_mask.tif")
        labels = tifffile.imread(mask)
        x, y = (nuclei_in_he(ArrayRaster(read_rgb(folder / f"{name}.png"), (mpp, mpp))) / mpp).astype(int).T
        found[name] = len(set(labels[y, x]) - {0}), len(x), len(set(np.unique(labels)) - {0})
    return found


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--mpp", default=0.25)
def main(folder: Path, mpp: float) -> None:
    found = counts(folder, mpp)
    for name, (matched, detected, true) in (found | {"pooled": tuple(np.sum(list(found.values()), axis=0))}).items():
        scores = f"precision {matched / detected:.3f}, recall {matched / true:.3f}"
        click.echo(f"{name}: {true} nuclei, {scores}, F1 {2 * matched / (detected + true):.3f}")


if __name__ == "__main__":
    main()
