"""The detector's F1, pooled over tiles NAME.png or NAME.jpg that have instance masks NAME_mask.tif."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import cv2
import numpy as np
import shapely

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.detector import Detector
from multivstain.analysis.cells.labelled import LabelledTile, read_labelled
from multivstain.analysis.cells.nuclei import outlines_in_he
from multivstain.slides.raster import ArrayRaster


class Counts(NamedTuple):
    """A mask is `matched` by one of the centres inside it, and `overlapped` by an outline with an IoU above a half."""

    matched: int
    overlapped: int
    detected: int
    true: int

    @property
    def f1(self) -> float:
        return 2 * self.matched / (self.detected + self.true)

    def in_words(self) -> str:
        rates = f"precision {self.matched / max(1, self.detected):.3f}, recall {self.matched / self.true:.3f}"
        by_overlap = 2 * self.overlapped / (self.detected + self.true)
        return f"{self.true} nuclei, {rates}, F1 {self.f1:.3f}; F1 at an overlap of one half {by_overlap:.3f}"


def counted(tile: LabelledTile, scan_mpp: float | None = None, detector: Detector | None = None) -> Counts:
    """With `scan_mpp`, the tile is first reduced and compressed, as a scanner of that pixel size would give it."""
    rgb = tile.rgb
    if scan_mpp:
        zoom = tile.mpp / scan_mpp
        _, file = cv2.imencode(
            ".jpg",
            cv2.resize(rgb[..., ::-1], None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA),
            [cv2.IMWRITE_JPEG_QUALITY, 80],
        )
        rgb = np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR_RGB), np.uint8)
    he = ArrayRaster(rgb, (tile.mpp * len(tile.rgb) / len(rgb),) * 2)
    cells = Cells.around(outlines_in_he(he, detector))
    labels = tile.labels
    x, y = (cells.centres / tile.mpp).astype(int).T
    sizes = np.bincount(labels.ravel())
    overlapped = set()
    for polygon in cells.nuclei.placed(1 / tile.mpp).polygons():
        left, top, right, bottom = np.clip(polygon.bounds, 0, np.subtract(labels.shape[::-1] * 2, 1)).astype(int)
        rows, columns = np.mgrid[top : bottom + 1, left : right + 1]
        beneath = labels[rows, columns][shapely.contains_xy(polygon, columns + 0.5, rows + 0.5)]
        own, shared = np.unique(beneath[beneath > 0], return_counts=True)
        overlapped |= set(own[shared / (sizes[own] + len(beneath) - shared) > 0.5])
    return Counts(len(set(labels[y, x]) - {0}), len(overlapped), len(cells), int(np.count_nonzero(sizes[1:])))


def pooled(counts: Sequence[Counts]) -> Counts:
    return Counts(*np.sum(counts, axis=0).tolist())


@click.command(help=__doc__)
@click.argument("paths", metavar="FOLDER|NAME_mask.tif...", type=Path, nargs=-1, required=True)
@click.option("--mpp", default=0.25, help="Of the tiles.")
@click.option("--scan-mpp", type=float, help="Score them as a scan of this pixel size, such as 0.5 for 20x.")
@click.option("--detector", type=Path, help="A file from mvs-train-nuclei, instead of the built-in one.")
def main(paths: Sequence[Path], mpp: float, scan_mpp: float | None, detector: Path | None) -> None:
    masks = [mask for path in paths for mask in (sorted(path.glob("*_mask.tif")) if path.is_dir() else [path])]
    loaded = Detector.load(detector)
    found = {tile.name: counted(tile, scan_mpp, loaded) for tile in (read_labelled(mask, mpp) for mask in masks)}
    for name, counts in (found | {"pooled": pooled(list(found.values()))}).items():
        click.echo(f"{name}: {counts.in_words()}")


if __name__ == "__main__":
    main()
