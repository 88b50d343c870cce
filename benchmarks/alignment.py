"""How well `mvs-prepare` finds regions: in the Crohn slide, among the colon pairs, and between two kidney sections."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import click
import cv2
import numpy as np
from numpy.typing import NDArray
from skimage.color import rgb2hed

from multivstain.geometry import Rect
from multivstain.slides.align.matching import Image, corners, translation
from multivstain.slides.align.registration import Match, Registration
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.raster import ArrayRaster, Rgb, read
from multivstain.slides.slide import Slide, read_rgb
from multivstain.tables import read_table

# Centres of fields on the biopsies, in µm.
CROHN_FIELDS_UM = [(6900, 1700), (3000, 5100), (8600, 6000), (1500, 4200), (3000, 800)]


def search(he: Rgb, he_mpp: float, nuclei: NDArray[np.generic]) -> Match:
    return Registration(nuclei.astype(np.float32), 1.0, [ArrayRaster(he, (he_mpp, he_mpp))]).search()


def haematoxylin(rgb: Rgb) -> Image:
    """scikit-image's, so that the two sides of a match share no code."""
    return np.asarray(rgb2hed(rgb)[..., 0], np.float32)


def next_section(slide: Slide, centre_um: tuple[float, float], seed: int) -> tuple[Image, NDArray[np.float64]]:
    """A 1 mm field's nuclei as IMC might show them, and where its centre lies in the slide.

    Half of the nuclei are removed. It is turned, mirrored for odd seeds, and warped by up to about 15 µm.
    """
    random = np.random.default_rng(seed)
    mpp = slide.mpp[0]
    left, top, side = (round(um / mpp) for um in (centre_um[0] - 750, centre_um[1] - 750, 1500))
    rgb = cv2.resize(
        read(slide.levels[0], Rect.sized(side, side).moved(left, top)), (1500, 1500), interpolation=cv2.INTER_AREA
    )
    dye = haematoxylin(np.asarray(rgb, np.uint8))
    nuclear = dye > np.percentile(dye[dye > 0.01], 65)
    peaks = nuclear & (dye >= cv2.dilate(dye, np.ones((5, 5), np.uint8)))
    # Each pixel belongs to the nucleus whose peak is nearest.
    _, labels = cv2.distanceTransformWithLabels((~peaks).view(np.uint8), cv2.DIST_L2, 5)
    kept = (dye * nuclear * (random.random(int(labels.max()) + 1) < 0.5).take(labels.astype(int))).astype(np.float32)
    angle = random.uniform(0, 2 * math.pi)
    y, x = np.mgrid[-499.5:500, -499.5:500] * [[[1]], [[(-1) ** seed]]]
    dx, dy = (cv2.resize(random.normal(0, 6, (5, 5)), (1000, 1000), interpolation=cv2.INTER_CUBIC) for _ in "xy")
    maps = np.dstack([x * math.cos(angle) - y * math.sin(angle) + dx, x * math.sin(angle) + y * math.cos(angle) + dy])
    counts = random.poisson(100 * cv2.remap(kept, (maps + 749.5).astype(np.float32), None, cv2.INTER_LINEAR) + 0.2)
    return counts.astype(np.float32), np.array(centre_um) + np.array([dx.mean(), dy.mean()])


def in_the_crohn_slide(data: Path, count: int) -> Iterator[tuple[Match, float, float]]:
    """Each match, the error of its centre in µm, and its seconds."""
    with Slide(data / "slides/crohn-biopsy-HE4-20x.tiff") as slide:
        for seed in range(count):
            nuclei, centre = next_section(slide, CROHN_FIELDS_UM[seed % len(CROHN_FIELDS_UM)], seed)
            started = time.perf_counter()
            match = Registration(nuclei, 1.0, slide.levels).search()
            yield match, math.dist(match.placement[:2] @ (500, 500, 1), centre), time.perf_counter() - started


def colon_pairs(table: Path, every: int = 1) -> list[tuple[Rgb, NDArray[np.uint8]]]:
    rows = read_table(table, required=["he", "protein"])[::every]
    return [(read_rgb(row.file("he")), read_multiplex(row.file("protein")).channels[0]) for row in rows]


def shift_error_um(he: Rgb, nuclei: NDArray[np.uint8], unshifted: Match, seed: int) -> float:
    """Cut up to 16 µm off two sides of the protein image. The worst corner counts, and a refusal is infinite."""
    x, y = np.random.default_rng(seed).integers(-16, 17, 2).tolist()
    part = Rect.sized(*nuclei.shape[::-1]) & Rect.sized(*nuclei.shape[::-1]).moved(x, y)
    match = search(he, 0.25, nuclei[part.slices])
    difference = (match.placement - unshifted.placement @ translation(part.left, part.top)) @ corners(part.shape[::-1])
    return math.inf if match.problem else float(np.linalg.norm(difference, axis=0).max())


def between_kidney_sections(data: Path) -> tuple[Match, NDArray[np.float64]]:
    """The match of the counterstain of one section to the H&E of the next, and each landmark's error in pixels."""
    stems = [data / f"ihc/Rat-Kidney_{name}" for name in ("HE", "PanCytokeratin")]
    he, ihc = (read_rgb(stem.with_suffix(".jpg")) for stem in stems)
    on_he, on_ihc = (np.loadtxt(stem.with_suffix(".csv"), delimiter=",", skiprows=1)[:69, 1:] for stem in stems)
    match = search(he, 1.0, haematoxylin(ihc))
    return match, np.linalg.norm(on_ihc @ match.placement[:2, :2].T + match.placement[:2, 2] - on_he, axis=1)


@click.command(help=__doc__)
@click.argument("data", type=Path)
def main(data: Path) -> None:
    for match, error, seconds in in_the_crohn_slide(data, 2 * len(CROHN_FIELDS_UM)):
        scores = f"score {match.agreement.score:.1f}, needed {match.needed:.1f}, next best {match.rival:.1f}"
        click.echo(f"Crohn field: {match.problem or 'accepted'}, {error:.1f} µm off, {seconds:.1f} s; {scores}")
    pairs = colon_pairs(data / "colon/pairs-restored.csv")
    matches = [search(he, 0.25, nuclei) for he, nuclei in pairs]
    errors = [shift_error_um(*pairs[i], match, i) for i, match in enumerate(matches) if not match.problem]
    click.echo(f"colon: {len(pairs) - len(errors)} of {len(pairs)} set aside")
    click.echo(f"shifted: {sum(error <= 2 for error in errors)} of {len(errors)} within 2 µm")
    order = np.random.default_rng(0).permutation(len(pairs))
    shuffled = [(pairs[i][0], pairs[j][1]) for i, j in zip(order, np.roll(order, 1), strict=True)]
    for name, wrong in (("shuffled", shuffled), ("mispaired", colon_pairs(data / "colon-mispaired/pairs.csv"))):
        click.echo(f"{name}: {sum(bool(search(he, 0.25, n).problem) for he, n in wrong)} of {len(wrong)} set aside")
    match, distances = between_kidney_sections(data)
    click.echo(
        f"kidney: {match.problem or 'accepted'}, score {match.agreement.score:.0f}; "
        f"landmarks {np.median(distances):.1f} px off in the median, {distances.max():.1f} at most"
    )


if __name__ == "__main__":
    main()
