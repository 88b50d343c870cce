"""Reading brightfield images for comparison, aligning a serial section, and separating their stains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from multivstain.analysis.ihc.objects import LEVELS, Amounts
from multivstain.analysis.ihc.unmixing import Floats, non_negative
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.absorbance import absorbance, haematoxylin
from multivstain.slides.align.registration import Registration, covered_part, placed_he
from multivstain.slides.raster import ArrayRaster, Rgb, read
from multivstain.slides.resample import from_pyramid
from multivstain.slides.slide import Slide
from multivstain.workers import Spread

# Nuclei need no finer pixels than the first, and are lost in coarser ones than the second.
_MPP, _COARSEST_MPP = 0.5, 1.0
_WANTED_PIXELS, MOST_PIXELS = 36e6, 120e6
_SAMPLES = 40_000
_STRIP_PIXELS = 100_000
# What is dimmer, or more coloured, is pale tissue and not glass.
_DIMMEST_GLASS = 215
_MOST_CAST = 12


@dataclass(frozen=True)
class Brightfield:
    """`scale` is the file's pixels along one of these."""

    rgb: Rgb
    mpp: float
    scale: float = 1

    @property
    def glass(self) -> Floats:
        """Its absorbance: I₀ of Beer and Lambert's law. Without any glass, I₀ is 255."""
        pixels = self._sample()
        brightest = np.median(pixels[pixels.min(axis=1) >= np.percentile(pixels.min(axis=1), 98)], axis=0)
        is_glass = brightest.min() >= _DIMMEST_GLASS and np.ptp(brightest) <= _MOST_CAST
        return absorbance(brightest.astype(np.uint8)) if is_glass else np.zeros(3, np.float32)

    def sampled_absorbances(self) -> Floats:
        return absorbance(self._sample()) - self.glass

    def amounts(self, colours: Floats, spread: Spread) -> Amounts:
        """Stains × height × width."""
        height, width = self.rgb.shape[:2]
        glass = self.glass
        result = np.empty((len(colours), height, width), np.uint8)
        rows = max(1, _STRIP_PIXELS // width)

        def unmix(top: int) -> None:
            amounts = non_negative(absorbance(self.rgb[top : top + rows]).reshape(-1, 3) - glass, colours)
            result[:, top : top + rows] = (LEVELS * amounts.T + 0.5).clip(max=255).reshape(len(colours), -1, width)

        spread(unmix, range(0, height, rows))
        for plane in result:
            cv2.GaussianBlur(plane, (0, 0), 0.4 / self.mpp, dst=plane)
        return result

    def _sample(self) -> Rgb:
        pixels = self.rgb.reshape(-1, 3)
        return pixels[np.random.default_rng(0).integers(len(pixels), size=_SAMPLES)]


def read_brightfield(path: Path, mpp: float | None, spread: Spread, *, like: Brightfield | None = None) -> Brightfield:
    with Slide(path, mpp=mpp) as slide:
        own = max(slide.mpp)
        pixels = slide.bounds.area
        wanted = (
            like.mpp
            if like
            else max(own, float(np.clip(own * math.sqrt(pixels / _WANTED_PIXELS), _MPP, _COARSEST_MPP)))
        )
        if own > 2 * _COARSEST_MPP:
            raise MvsError(
                f"{path} has {own:.3g} µm per pixel, too coarse to show nuclei.\nUse a finer scan, or --mpp."
            )
        if pixels * (own / wanted) ** 2 > MOST_PIXELS:
            raise MvsError(f"{path} is larger than {MOST_PIXELS / 1e6:.0f} mm².\nCut it into cores or patches.")
        raster = from_pyramid(slide.levels, (wanted, wanted))
        return Brightfield(read(raster, raster.extent, spread), wanted, wanted / own)


def same_field(real: Brightfield, virtual: Brightfield, paths: Sequence[Path]) -> tuple[Brightfield, Brightfield]:
    """Resampling may leave them a pixel apart."""
    if np.abs(np.subtract(real.rgb.shape, virtual.rgb.shape)).max() > 2:
        sizes = [" × ".join(f"{side * each.mpp:.0f}" for side in each.rgb.shape[1::-1]) for each in (real, virtual)]
        raise MvsError(
            f"{paths[0]} covers {sizes[0]} µm, and {paths[1]} covers {sizes[1]} µm.\n"
            "Give the same field. A serial section goes with --control, which aligns it."
        )
    part = Rect.sized(*real.rgb.shape[1::-1]) & Rect.sized(*virtual.rgb.shape[1::-1])
    return _cut(real, part), _cut(virtual, part)


def aligned(real: Brightfield, control: Brightfield) -> tuple[Brightfield, Brightfield] | str:
    """Both, on the field that they share, or else why the control cannot be placed."""
    levels = [ArrayRaster(control.rgb, (control.mpp, control.mpp))]
    shape = real.rgb.shape[:2]
    factor = math.ceil(math.sqrt(shape[0] * shape[1]) / 1100)
    small = cv2.resize(real.rgb, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    match = Registration(haematoxylin(np.asarray(small, np.uint8)), real.mpp * factor, levels).search()
    part = covered_part(levels[0], match.placement, small.shape, real.mpp * factor).scaled(factor) & Rect.sized(
        *shape[::-1]
    )
    if match.problem or not part:
        return match.problem or "no overlap"
    return _cut(real, part), _cut(Brightfield(placed_he(levels, match.placement, shape, real.mpp), real.mpp), part)


def _cut(image: Brightfield, part: Rect) -> Brightfield:
    return Brightfield(np.ascontiguousarray(image.rgb[part.slices]), image.mpp, image.scale)
