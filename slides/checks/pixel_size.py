"""Deciding whether a pixel size can be believed, and whether a model can work with it."""

from pathlib import Path
from xml.etree import ElementTree

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.limits import MOST_SIDE_MM
from multivstain.slides.raster import Mpp

# From a 100x oil lens to a 1x overview. Outside lie screen resolutions (352.78) and unit mix-ups (0.00499).
PLAUSIBLE_MPP = (0.05, 10.0)
_MICROMETRE_SPELLINGS = ("µm", "μm", "um", "micron", r"\u00B5m")
UM_PER_UNIT = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(_MICROMETRE_SPELLINGS, 1.0)
# Nuclei survive enlarging from 10x to 40x; from anything coarser the network would invent them.
_MOST_ENLARGEMENT = 4.4


def physical_size(pixels: ElementTree.Element, path: Path) -> Mpp | None:
    """As OME-XML's element Pixels states it."""
    keys = ("PhysicalSizeX", "PhysicalSizeY")
    if not set(keys) <= pixels.attrib.keys():
        return None
    try:
        x, y = (float(pixels.attrib[key]) * UM_PER_UNIT[pixels.get(f"{key}Unit", "µm")] for key in keys)
    except (KeyError, ValueError) as error:
        raise SlideError(f"{path} has an unreadable pixel size ({error}).\nSave it with a size in µm.") from error
    return x, y


def is_plausible(mpp: Mpp) -> bool:
    return all(PLAUSIBLE_MPP[0] <= size <= PLAUSIBLE_MPP[1] for size in mpp)


def checked_mpp(claimed: Mpp | None, given: float | None, *, name: str, option: str = "--mpp") -> Mpp:
    """The size that the user has `given` through `option`, or else the one that the file `name` claims."""
    fix = f"Pass the real size with {option} (about 0.25 for 40x, 0.5 for 20x)."
    mpp = claimed if given is None else (float(given), float(given))
    if mpp is None:
        raise SlideError(f"{name} does not say how large its pixels are.\n{fix}")
    for size in mpp:
        if not is_plausible((size, size)):
            verb = "claims" if given is None else "was given"
            raise SlideError(f"{name} {verb} {size:.5g} µm per pixel, which no slide scanner produces.\n{fix}")
    return mpp


def check_fits_glass(extent: Rect, mpp: Mpp, *, name: str) -> None:
    side_mm = max(extent.width * mpp[0], extent.height * mpp[1]) / 1000
    if side_mm > MOST_SIDE_MM:
        raise SlideError(
            f"{name} would be {side_mm:,.0f} mm across; the limit is {MOST_SIDE_MM}.\n"
            "Correct its pixel size with --mpp, or export it in parts."
        )


def check_fine_enough(mpp: Mpp, model_mpp: float, *, name: str, option: str = "--mpp") -> None:
    if max(mpp) > model_mpp * _MOST_ENLARGEMENT:
        raise SlideError(
            f"{name} has {max(mpp):.3g} µm per pixel, too coarse for a model that works at {model_mpp:g}.\n"
            f"Use a scan of {model_mpp * _MOST_ENLARGEMENT:.3g} µm per pixel or finer, "
            f"or correct the size with {option}."
        )
