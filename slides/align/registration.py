"""Finding a region in the H&E of the next section, by its nuclei: a coarse search, then ever finer refining.

Placements map µm in the region to µm in the H&E, each from its top left corner.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from multivstain.geometry import Rect
from multivstain.slides.absorbance import haematoxylin
from multivstain.slides.align.matching import (
    Affine,
    Agreement,
    Image,
    agreement,
    candidates,
    corners,
    differ,
    pulled,
    structure,
    translation,
)
from multivstain.slides.raster import Mpp, Raster, Rgb, read
from multivstain.slides.resample import from_pyramid

# The region's side in pixels: for the search, for judging its candidates, and for the last refinement.
_SEARCH_SIDE = 64
_LEAST_SEARCH_SIDE = 40
_JUDGED_SIDE = 300
_FINEST_SIDE = 1100
_SEARCH_PIXELS = 3e6
_CANDIDATES_IN_A_FIELD = 5
_CANDIDATES_IN_A_SLIDE = 16
# Sections shrink and stretch by a few percent. A fit that needs more has found something else.
_MOST_STRETCH = 1.15
# Stretching always fits a little better, if only to noise. It must raise the score by this much.
_RIGID_FAVOUR = 2.5
# The best of n chance scores is near √(2 ln n). A match must pass that by this much.
_MARGIN = 2.2
# A regular pattern correlates well by chance, and so scores low even against itself. Its rivals then decide.
_PLAIN_CORRELATION = 0.85
_RIVAL_SHARE = 0.8


@dataclass(frozen=True)
class Match:
    """`needed` is the score that chance does not reach in a search of this size, and `rival` the best elsewhere."""

    placement: Affine
    agreement: Agreement
    needed: float
    rival: float = 0.0

    @property
    def problem(self) -> str | None:
        if self.agreement.score < self.needed and self.agreement.correlation < _PLAIN_CORRELATION:
            return "no match"
        return "two near-equal matches" if self.rival > _RIVAL_SHARE * self.agreement.score else None


class Registration:
    def __init__(self, nuclei: Image, mpp: float, levels: Sequence[Raster]) -> None:
        self._mpp = mpp
        self._levels = levels
        # Compressed on the image's own scale, so that counts and intensities look alike.
        self._nuclei = np.arcsinh(nuclei / max(float(np.abs(nuclei).mean()), 1e-9))
        self.size_um = nuclei.shape[1] * mpp, nuclei.shape[0] * mpp
        self._side_um = math.sqrt(math.prod(self.size_um))
        self._finest = max(mpp, *levels[0].mpp, self._side_um / _FINEST_SIDE)
        self._templates: dict[float, tuple[Image, Affine]] = {}

    def search(self, near_um: tuple[float, float] | None = None) -> Match:
        """In the whole H&E, or with the region's centre up to one side from `near_um`."""
        whole = self._levels[0]
        area = corners((whole.extent.width * whole.mpp[0], whole.extent.height * whole.mpp[1]))
        if near_um:
            reach = 1.5 * max(self.size_um)
            area = translation(near_um[0] - reach, near_um[1] - reach) @ corners((2 * reach, 2 * reach))
        area_um2 = float(np.ptp(area[:2], axis=1).prod())
        affordable_mpp = math.sqrt(area_um2 / _SEARCH_PIXELS)
        wanted = np.clip(affordable_mpp, self._side_um / _SEARCH_SIDE, self._side_um / _LEAST_SEARCH_SIDE)
        mpp = max(float(wanted), self._finest)
        template, template_to_um = self._template(mpp)
        image, image_to_um = self._he(area, mpp)
        count = _CANDIDATES_IN_A_SLIDE if area_um2 > 4 * self._side_um**2 else _CANDIDATES_IN_A_FIELD
        found = [image_to_um @ to @ np.linalg.inv(template_to_um) for to in candidates(template, image, count)]
        # Each of 180 orientations is tried about every three pixels.
        needed = math.sqrt(2 * math.log(180 * max(1.0, image.size / 9))) + _MARGIN
        steps = self._steps(mpp)
        judged = [step for step in steps if self._side_um / step <= _JUDGED_SIDE] or steps[:1]
        tried = sorted((self._refined(start, judged) for start in found), key=lambda fit: -fit[1].score)
        if not tried:
            return Match(np.eye(3), Agreement(), needed)
        placement, best = tried[0]
        rival = next((fit.score for other, fit in tried if differ(placement, other, self.size_um)), 0.0)
        placement, _ = self._refined(placement, steps[len(judged) :], best)
        return Match(placement, best, needed, rival)

    def from_guess(self, guess: Affine, *, refine: bool) -> Match:
        """The guess stands, unless there is a clear match close to it."""
        steps = self._steps(max(self._side_um / _SEARCH_SIDE, self._finest))
        needed = 3 + _MARGIN
        if refine:
            placement, fit = self._refined(guess, steps)
            if fit.score >= needed and not differ(placement, guess, self.size_um):
                return Match(placement, fit, needed)
        _, fit = self._refined(guess, steps, move=False)
        return Match(guess, fit, needed)

    def _steps(self, coarsest: float) -> list[float]:
        """Pixel sizes down to the finest, each about half the last."""
        count = round(math.log2(coarsest / self._finest)) + 1
        return [float(mpp) for mpp in np.geomspace(coarsest, self._finest, count)]

    def _refined(
        self, placement: Affine, steps: Sequence[float], best: Agreement | None = None, *, move: bool = True
    ) -> tuple[Affine, Agreement]:
        """Sections that share their architecture but few nuclei agree less at each step, and stop early."""
        best = best or Agreement()
        for mpp in steps:
            template, template_to_um = self._template(mpp)
            image, image_to_um = self._he(placement @ corners(self.size_um), mpp, margin=12)
            start = np.linalg.inv(image_to_um) @ placement @ template_to_um
            fit, to_image = _fitted(template, image, start) if move else (agreement(template, image, start), start)
            if fit.score <= best.score / 2:
                break
            placement = image_to_um @ to_image @ np.linalg.inv(template_to_um)
            best = max(best, fit, key=lambda x: x.score)
        return placement, best

    def _template(self, mpp: float) -> tuple[Image, Affine]:
        if mpp not in self._templates:
            zoom = max(self._mpp / mpp, 1 / min(self._nuclei.shape))
            small = cv2.resize(self._nuclei, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
            self._templates[mpp] = structure(np.asarray(small, np.float32)), pixels_to_um((self._mpp / zoom,) * 2)
        return self._templates[mpp]

    def _he(self, points_um: Affine, mpp: float, margin: int = 0) -> tuple[Image, Affine]:
        rgb, to_um = _around(self._levels, points_um, mpp, margin)
        return structure(haematoxylin(rgb)), to_um


def pixels_to_um(mpp: Mpp) -> Affine:
    """From a pixel's index to its centre."""
    return np.asarray(np.diag([*mpp, 1]) @ translation(0.5, 0.5))


def placed_he(levels: Sequence[Raster], placement: Affine, shape: tuple[int, int], mpp: float) -> Rgb:
    """The H&E in the region's frame, as `shape` pixels of `mpp`. What lies outside the H&E is white."""
    rgb, rgb_to_um = _around(levels, placement @ corners((shape[1] * mpp, shape[0] * mpp)), mpp, margin=2)
    to_rgb = np.linalg.inv(rgb_to_um) @ placement @ pixels_to_um((mpp, mpp))
    # The edge is repeated before the white begins, so that no pixel on the H&E is blended with white.
    extended = np.pad(rgb, ((2, 2), (2, 2), (0, 0)), "edge")
    framed = np.pad(extended, ((1, 1), (1, 1), (0, 0)), constant_values=255)
    return np.asarray(pulled(framed, translation(3, 3) @ to_rgb, shape, borderMode=cv2.BORDER_REPLICATE), np.uint8)


def covered_part(whole: Raster, placement: Affine, shape: tuple[int, ...], mpp: float) -> Rect:
    """A large rectangle of the region's pixels, all of whose centres lie on the H&E."""
    to_he = np.linalg.inv(pixels_to_um(whole.mpp)) @ placement @ pixels_to_um((mpp, mpp))
    x, y = (row[0] * np.arange(shape[1]) + row[1] * np.arange(shape[0])[:, None] + row[2] for row in to_he[:2])
    outside = (np.minimum(x, y) < -0.5) | (x > whole.extent.width - 0.5) | (y > whole.extent.height - 0.5)
    left = 0
    top = 0
    right = shape[1]
    bottom = shape[0]
    while part := Rect(left, top, right, bottom):
        view = outside[part.slices]
        shares = [edge.mean() for edge in (view[:, 0], view[0], view[:, -1], view[-1])]
        if not any(shares):
            break
        worst_edge = ("left", "top", "right", "bottom")[int(np.argmax(shares))]
        if worst_edge == "left":
            left += 1
        elif worst_edge == "top":
            top += 1
        elif worst_edge == "right":
            right -= 1
        else:
            bottom -= 1
    return part


def _around(levels: Sequence[Raster], points_um: Affine, mpp: float, margin: int) -> tuple[Rgb, Affine]:
    """The H&E in the box around some points, and the map from its pixels to µm."""
    raster = from_pyramid(levels, (mpp, mpp))
    left, top = np.floor(points_um[:2].min(axis=1) / mpp).astype(int).tolist()
    right, bottom = np.floor(points_um[:2].max(axis=1) / mpp).astype(int).tolist()
    rect = Rect(left, top, right, bottom).grown(margin, margin + 1) & raster.extent
    rgb = read(raster, rect) if rect else np.full((1, 1, 3), 255, np.uint8)
    return rgb, pixels_to_um((mpp, mpp)) @ translation(rect.left, rect.top)


def _fitted(template: Image, image: Image, start: Affine) -> tuple[Agreement, Affine]:
    """The rigid map of highest correlation near `start`, or an affine one if that is clearly better."""
    # OpenCV's rigid maps cannot mirror, so the template is mirrored instead.
    mirrored = np.linalg.det(start) < 0
    seen = np.ascontiguousarray(template[:, ::-1]) if mirrored else template
    mirror = translation(template.shape[1] - 1, 0) @ np.diag([-1, 1, 1]) if mirrored else np.eye(3)
    free = start @ mirror
    rigid = _nearest_rigid(free, centre=(seen.shape[1] / 2, len(seen) / 2))
    options = [(rigid, _RIGID_FAVOUR), (free, 0.0)]
    for guess, motion, favour in ((rigid, cv2.MOTION_EUCLIDEAN, _RIGID_FAVOUR), (free, cv2.MOTION_AFFINE, 0.0)):
        improved = _improved(seen, image, guess, motion)
        if improved is not None:
            options.append((improved, favour))
    fits = [(agreement(seen, image, to_image), to_image, favour) for to_image, favour in options]
    # One standard error serves for all, or a fit could win by making chance look smaller.
    error = max((fit.correlation / fit.score for fit, _, _ in fits if fit.score), default=1)
    best, to_image, _ = max(fits, key=lambda each: each[0].correlation / error + each[2])
    return best, to_image @ mirror


def _nearest_rigid(affine: Affine, centre: tuple[float, float]) -> Affine:
    """It turns as `affine` does without stretching, and takes `centre` to the same place."""
    left, _, right = np.linalg.svd(affine[:2, :2])
    turn = np.eye(3)
    turn[:2, :2] = left @ right
    x, y, _ = (affine - turn) @ (*centre, 1)
    return np.asarray(translation(x, y) @ turn)


def _improved(template: Image, image: Image, guess: Affine, motion: int) -> Affine | None:
    """None if the fit does not converge, or stretches too much."""
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 25, 1e-4
    try:
        _, fit = cv2.findTransformECC(template, image, guess[:2].astype(np.float32), motion, criteria, None, 1)  # type: ignore[call-overload]
    except cv2.error:
        return None
    _, stretches, _ = np.linalg.svd(fit[:, :2])
    is_plausible = np.abs(np.log(stretches)).max() < math.log(_MOST_STRETCH)
    return np.vstack([fit, (0, 0, 1)]) if is_plausible else None
