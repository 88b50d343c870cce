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
_FINEST_MPP = 0.5
_COARSEST_MPP = 1.0
_WANTED_PIXELS = 36e6
MOST_PIXELS = 120e6
_SAMPLES = 40_000
_STRIP_PIXELS = 100_000
_BLUR_UM = 0.4
# A serial section is aligned on a copy of about this many pixels a side.
_ALIGNING_SIDE = 1100
# Resampling may leave two images of one field this many pixels apart.
_MOST_SIZE_DIFFERENCE = 2
_GLASS_PERCENTILE = 98
# What is dimmer, or more coloured, is pale tissue and not glass.
_DIMMEST_GLASS = 215
_MOST_CAST = 12


@dataclass(frozen=True)
class Brightfield:
    """`scale` is the width of one pixel of `rgb`, in pixels of the file."""

    rgb: Rgb
    mpp: float
    scale: float = 1

    @property
    def extent(self) -> Rect:
        height, width = self.rgb.shape[:2]
        return Rect.sized(width, height)

    @property
    def glass(self) -> Floats:
        """Its absorbance: I₀ of Beer and Lambert's law. Without any glass, I₀ is 255."""
        pixels = self._sample()
        brightness = pixels.min(axis=1)
        is_bright = brightness >= np.percentile(brightness, _GLASS_PERCENTILE)
        brightest = np.median(pixels[is_bright], axis=0)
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
            absorbances = absorbance(self.rgb[top : top + rows]).reshape(-1, 3) - glass
            amounts = non_negative(absorbances, colours).T
            # Storing as uint8 rounds down, so half a level is added first.
            levels = (LEVELS * amounts + 0.5).clip(max=255)
            result[:, top : top + rows] = levels.reshape(len(colours), -1, width)

        spread(unmix, range(0, height, rows))
        for plane in result:
            cv2.GaussianBlur(plane, (0, 0), _BLUR_UM / self.mpp, dst=plane)
        return result

    def _sample(self) -> Rgb:
        pixels = self.rgb.reshape(-1, 3)
        return pixels[np.random.default_rng(0).integers(len(pixels), size=_SAMPLES)]


def read_brightfield(path: Path, mpp: float | None, spread: Spread, *, like: Brightfield | None = None) -> Brightfield:
    """At the pixel size of `like`, or else at one that shows nuclei and is no finer than it need be."""
    with Slide(path, mpp=mpp) as slide:
        own_mpp = max(slide.mpp)
        pixel_count = slide.bounds.area
        if own_mpp > 2 * _COARSEST_MPP:
            raise MvsError(
                f"{path} has {own_mpp:.3g} µm per pixel, too coarse to show nuclei.\nUse a finer scan, or --mpp."
            )
        wanted_mpp = like.mpp if like else _working_mpp(own_mpp, pixel_count)
        if pixel_count * (own_mpp / wanted_mpp) ** 2 > MOST_PIXELS:
            raise MvsError(f"{path} is larger than {MOST_PIXELS / 1e6:.0f} mm².\nCut it into cores or patches.")
        raster = from_pyramid(slide.levels, (wanted_mpp, wanted_mpp))
        return Brightfield(read(raster, raster.extent, spread), wanted_mpp, scale=wanted_mpp / own_mpp)


def same_field(real: Brightfield, virtual: Brightfield, paths: Sequence[Path]) -> tuple[Brightfield, Brightfield]:
    """Both, cut to the same size. `paths` names them in an error."""
    if np.abs(np.subtract(real.rgb.shape, virtual.rgb.shape)).max() > _MOST_SIZE_DIFFERENCE:
        raise MvsError(
            f"{paths[0]} covers {_size_text(real)}, and {paths[1]} covers {_size_text(virtual)}.\n"
            "Give the same field. A serial section goes with --control, which aligns it."
        )
    shared = real.extent & virtual.extent
    return _cut(real, shared), _cut(virtual, shared)


def aligned(real: Brightfield, control: Brightfield) -> tuple[Brightfield, Brightfield] | str:
    """Both, on the field that they share, or else why the control cannot be placed."""
    control_raster = ArrayRaster(control.rgb, (control.mpp, control.mpp))
    factor = math.ceil(math.sqrt(real.extent.area) / _ALIGNING_SIDE)
    small = cv2.resize(real.rgb, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    small_mpp = real.mpp * factor
    match = Registration(haematoxylin(np.asarray(small, np.uint8)), small_mpp, [control_raster]).search()
    if match.problem:
        return match.problem
    covered = covered_part(control_raster, match.placement, small.shape, small_mpp)
    shared = covered.scaled(factor) & real.extent
    if not shared:
        return "no overlap"
    placed = placed_he([control_raster], match.placement, real.extent.shape, real.mpp)
    return _cut(real, shared), _cut(Brightfield(placed, real.mpp), shared)


def _working_mpp(own_mpp: float, pixel_count: int) -> float:
    fitting_mpp = own_mpp * math.sqrt(pixel_count / _WANTED_PIXELS)
    return max(own_mpp, float(np.clip(fitting_mpp, _FINEST_MPP, _COARSEST_MPP)))


def _size_text(image: Brightfield) -> str:
    return f"{image.extent.width * image.mpp:.0f} × {image.extent.height * image.mpp:.0f} µm"


def _cut(image: Brightfield, part: Rect) -> Brightfield:
    return Brightfield(np.ascontiguousarray(image.rgb[part.slices]), image.mpp, image.scale)
