"""One region, from its raw files to aligned images and a picture by which to judge them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

from multivstain.analysis.cells.label_images import read_labels
from multivstain.analysis.cells.readers import Origin, read_centres
from multivstain.card import Colour
from multivstain.geometry import Rect
from multivstain.slides.absorbance import haematoxylin
from multivstain.slides.align.matching import LEAST_OVERLAP, Image, translation
from multivstain.slides.align.registration import Match, Registration, covered_part, placed_he
from multivstain.slides.checks.pixel_size import check_fine_enough, checked_mpp
from multivstain.slides.multiplex import write_multiplex, write_png
from multivstain.slides.pair_images import HE_MPP
from multivstain.slides.raster import Raster, Rgb
from multivstain.slides.slide import Slide
from multivstain.tables import write_table
from multivstain.train.prepare.imc import NeverAcquiredError, Pixels, without_hot_pixels
from multivstain.train.prepare.panel import Channel, positions
from multivstain.train.prepare.sources import Source

_IMC_MPP = 1.0
_HE_MPP_OPTION = "the column he_mpp"
_LEAST_SIDE = 16
_OVERLAY_SIDES = (384, 1024)
# A hint may make a µm of IMC this many µm of H&E.
_LEAST_STRETCH = 0.75
_MOST_STRETCH = 1.33


@dataclass(frozen=True)
class Region:
    """`problem` says why it was set aside, and `report` is its line of alignment.csv."""

    source: Source
    name: str
    problem: str | None
    report: dict[str, object]
    mpp: float = _IMC_MPP
    # Whether its values are 8-bit, or floats up to 1.
    looks_scaled: bool = False
    colour: Colour = "raw"
    scanner: str = ""
    # Further files, by their column in pairs.csv.
    files: dict[str, str] = field(default_factory=dict)

    @property
    def he(self) -> str:
        return f"he/{self.name}.png"

    @property
    def counts(self) -> str:
        return f"{self.name}.npy"


def align(
    source: Source, name: str, markers: Sequence[Channel], nuclear: Sequence[Channel], colour: Colour, folder: Path
) -> Region:
    """Write the overlay and, unless the region is set aside, its H&E and its markers' counts."""
    if source.hint.word == "reject":
        return Region(source, name, "rejected by its hint", {})
    try:
        pixels = source.acquisition.read()
    except NeverAcquiredError as error:
        return Region(source, name, str(error), {})
    values = _planes(pixels, markers, source)
    nuclei = _planes(pixels, nuclear or markers, source).sum(axis=0, dtype=np.float32)
    if min(nuclei.shape) < _LEAST_SIDE:
        return Region(source, name, f"smaller than {_LEAST_SIDE} px", {})
    row = source.row
    claimed_mpp = (pixels.mpp or _IMC_MPP,) * 2
    mpp, _ = checked_mpp(claimed_mpp, row.number("imc_mpp"), name=str(source.acquisition), option="the column imc_mpp")
    field_um = (nuclei.shape[1] * mpp, nuclei.shape[0] * mpp) if source.hint.word == "aligned" else None
    with Slide(source.he, mpp=row.number("he_mpp"), colour=colour, field_um=field_um, option=_HE_MPP_OPTION) as slide:
        check_fine_enough(slide.mpp, HE_MPP, name=str(source.he), option=_HE_MPP_OPTION)
        levels = slide.levels
        match, problem = _located(Registration(nuclei, mpp, levels), source, levels[0], mpp)
        part = covered_part(levels[0], match.placement, nuclei.shape, mpp)
        if not problem and (not part or part.area < LEAST_OVERLAP / 2 * nuclei.size):
            problem = "mostly outside the H&E"
        if problem == "no match" and not np.ptp(nuclei):
            problem = "no nuclear signal"
        overlay = f"overlays/{name}.png"
        write_png(folder / overlay, _overlay(levels, match, nuclei, mpp))
        report = _report(match, levels[0], nuclei.shape, mpp) | {"overlay": overlay}
        if problem:
            return Region(source, name, problem, report)
        looks_scaled = not pixels.raw and _looks_scaled(values)
        kept = {"kept_left": part.left, "kept_top": part.top, "kept_width": part.width, "kept_height": part.height}
        region = Region(source, name, None, report | kept, mpp, looks_scaled, colour, slide.scanner)
        write_png(folder / region.he, _he_of(part, levels, match, mpp))
        files = _write_cells(source, name, nuclei if nuclear else None, values.shape[1:], part, mpp, folder)
        if row.text("nuclei"):
            files["nuclei"] = f"cells/{name}-nuclei.csv"
            inside = _centres_in(part, row.file("nuclei"), slide, match, mpp)
            write_table(folder / files["nuclei"], ({"x_um": x, "y_um": y} for x, y in inside), ["x_um", "y_um"])
    np.save(folder / region.counts, values[:, *part.slices])
    return replace(region, files=files)


def _looks_scaled(values: NDArray[Any]) -> bool:
    if values.dtype.kind == "f":
        return bool(values.max() <= 1)
    return bool(values.dtype == np.uint8)


def _centres_in(part: Rect, file: Path, slide: Slide, match: Match, mpp: float) -> NDArray[np.float64]:
    """Those of the slide's nuclei in `file` that lie in the region's kept `part`, in µm from its corner."""
    slide_um = read_centres(file, slide.bounds, slide.mpp, origin=Origin.of(slide))
    homogeneous = np.column_stack([slide_um, np.ones(len(slide_um))])
    region_um = (homogeneous @ np.linalg.inv(match.placement).T)[:, :2]
    part_um = region_um - (part.left * mpp, part.top * mpp)
    is_inside = ((part_um >= 0) & (part_um < (part.width * mpp, part.height * mpp))).all(axis=1)
    return np.asarray(part_um[is_inside])


def _write_cells(
    source: Source, name: str, nuclei: Image | None, shape: tuple[int, ...], part: Rect, mpp: float, folder: Path
) -> dict[str, str]:
    """What `mvs-eval` finds the real cells in, cut like the markers. Returns the files by their column."""
    files = {}
    if nuclei is not None:
        files["nuclear"] = f"cells/{name}-nuclear.ome.tif"
        write_multiplex(folder / files["nuclear"], nuclei[None, *part.slices], ["DNA"], mpp)
    if source.row.text("mask"):
        labels = read_labels(source.row.file("mask"), shape[1] / shape[0])
        if labels.shape != shape:
            raise source.row.error(f"the mask has the shape {labels.shape}, and the IMC {shape}.\nGive its own mask.")
        files["mask"] = f"cells/{name}-mask.tif"
        tifffile.imwrite(folder / files["mask"], labels[part.slices].astype(np.int32), compression="zlib")
    return files


def _planes(pixels: Pixels, channels: Sequence[Channel], source: Source) -> NDArray[Any]:
    planes = pixels.values[positions(channels, pixels.channels, str(source.acquisition))]
    return np.stack([without_hot_pixels(plane) for plane in planes]) if pixels.raw else planes


def _located(registration: Registration, source: Source, he: Raster, mpp: float) -> tuple[Match, str | None]:
    """Where the region lies on the H&E, by its hint or by a search, and why it must be set aside, if it must."""
    hint = source.hint
    he_to_um = np.diag([*he.mpp, 1])
    if hint.word == "aligned":
        stretch = np.array([he.extent.width, he.extent.height]) * he.mpp / registration.size_um
        guess = np.diag([*stretch, 1])
    elif hint.imc_to_he is not None:
        guess = he_to_um @ hint.imc_to_he @ np.diag([1 / mpp, 1 / mpp, 1])
    else:
        near_um = (hint.centre[0] * he.mpp[0], hint.centre[1] * he.mpp[1]) if hint.centre else None
        match = registration.search(near_um)
        accepted_by_hand = hint.word == "accept" and match.agreement.score > 0
        return match, None if accepted_by_hand else match.problem
    stretch = np.linalg.svd(guess[:2, :2]).S
    if not (stretch.min() > _LEAST_STRETCH and stretch.max() < _MOST_STRETCH):
        raise source.row.error(
            f"by its hint, a µm of IMC would be {stretch.min():.2g} to {stretch.max():.2g} µm of H&E.\n"
            "Check the hint, he_mpp and imc_mpp. Coordinates are pixels of each image at full size."
        )
    return registration.from_guess(guess, refine=hint.word == ""), None


def _he_of(part: Rect, levels: Sequence[Raster], match: Match, mpp: float) -> Rgb:
    scale = mpp / HE_MPP
    from_part = translation(part.left * mpp, part.top * mpp)
    shape = round(part.height * scale), round(part.width * scale)
    return placed_he(levels, match.placement @ from_part, shape, HE_MPP)


def _report(match: Match, he: Raster, shape: tuple[int, ...], mpp: float) -> dict[str, object]:
    um_to_he = np.diag([1 / he.mpp[0], 1 / he.mpp[1], 1])
    imc_to_um = np.diag([mpp, mpp, 1])
    affine = (um_to_he @ match.placement @ imc_to_um)[:2]
    x, y = affine @ (shape[1] / 2, shape[0] / 2, 1)
    return {
        "score": round(match.agreement.score, 1),
        "score_needed": round(match.needed, 1),
        "next_best_score": round(match.rival, 1),
        "correlation": round(match.agreement.correlation, 3),
        "centre_x": round(float(x), 1),
        "centre_y": round(float(y), 1),
        "angle": round(float(np.degrees(np.arctan2(-affine[0, 1], affine[1, 1]))), 1),
        "mirrored": int(np.linalg.det(affine[:, :2]) < 0),
        "affine": "[" + " ".join(f"{value:.7g}" for value in affine.ravel()) + "]",
    }


def _overlay(levels: Sequence[Raster], match: Match, nuclei: Image, mpp: float) -> Rgb:
    """The H&E, and beside it its haematoxylin in magenta under the IMC's nuclei in green. Where they agree is white."""
    zoom = float(np.clip(max(nuclei.shape), *_OVERLAY_SIDES)) / max(nuclei.shape)
    height, width = (max(1, round(side * zoom)) for side in nuclei.shape)
    he = placed_he(levels, match.placement, (height, width), mpp / zoom)

    def stretched(image: Any) -> NDArray[np.uint8]:
        low, high = np.percentile(image, [10, 99])
        return np.asarray(255 * np.clip((image - low) / max(high - low, 1e-6), 0, 1), np.uint8)

    magenta = stretched(haematoxylin(he))
    green = stretched(cv2.resize(nuclei, (width, height)))
    return np.hstack([he, np.dstack([magenta, green, magenta])])
