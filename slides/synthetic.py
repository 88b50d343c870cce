"""Generated H&E, for the demo, the models' reference tiles, tests and benchmarks."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray

from multivstain.geometry import Rect
from multivstain.slides.raster import Rgb

MPP = 0.25

# Absorbance of red, green and blue for one unit of each dye.
_HAEMATOXYLIN = (0.85, 1.05, 0.45)
_EOSIN = (0.12, 0.80, 0.45)
_GLASS = 244
_GLAND_SPACING = 640
_PIXELS_PER_STROMAL_CELL = 5000


@dataclass(frozen=True)
class Section:
    """The picture, and the truth behind it."""

    rgb: Rgb
    nuclei: NDArray[np.bool_]
    epithelium: NDArray[np.bool_]
    tissue: NDArray[np.bool_]


def generate_section(width: int, height: int, *, seed: int = 0, glass: bool = False) -> Section:
    """Glands and scattered cells in fibrous stroma, at `MPP`. With `glass`, a rounded piece on a slide."""
    random = np.random.default_rng(seed)

    def noise(grain_x: int, grain_y: int) -> NDArray[np.float32]:
        coarse = random.standard_normal((height // grain_y + 2, width // grain_x + 2), np.float32)
        fine = cv2.resize(coarse, None, fx=grain_x, fy=grain_y, interpolation=cv2.INTER_CUBIC)
        return np.asarray(fine[:height, :width], np.float32)

    nuclei, epithelium, lumen = (np.zeros((height, width), np.uint8) for _ in range(3))
    for x, y, angle, radius in random.random((width * height // _PIXELS_PER_STROMAL_CELL + 1, 4)):
        axes = (22, 7) if radius < 0.4 else (round(9 + 5 * radius), round(8 + 4 * radius))
        cv2.ellipse(nuclei, (int(x * width), int(y * height)), axes, 180 * angle, 0, 360, (1,), -1)
    for square in Rect.sized(width, height).squares(_GLAND_SPACING):
        centre = np.array([square.left, square.top]) + _GLAND_SPACING / 2 + random.uniform(-70, 70, 2)
        _draw_gland(nuclei, epithelium, lumen, centre, round(random.uniform(160, 235)), random)

    tissue = np.ones((height, width), bool)
    if glass:
        rows, columns = (np.linspace(-1, 1, side, dtype=np.float32) ** 2 for side in (height, width))
        edge_grain = max(width, height) // 6 + 1
        tissue = rows[:, None] + columns + 0.06 * noise(edge_grain, edge_grain) < 0.62
    is_nucleus = (nuclei > 0) & tissue
    is_epithelium = (epithelium > 0) & (lumen == 0) & tissue
    solid = tissue & (lumen == 0)
    grain = noise(4, 4)
    stroma = np.clip(0.55 + 0.2 * noise(40, 8) + 0.12 * noise(10, 30), 0.02, None)
    eosin = np.where(is_nucleus, 0.25, np.where(is_epithelium, 0.8, stroma)) * (1 + 0.1 * grain)
    in_cytoplasm = np.where(is_epithelium, np.float32(0.3), np.float32(0.08))
    haematoxylin = np.where(is_nucleus, np.float32(1), in_cytoplasm)
    dyes = cv2.merge([haematoxylin * (1 + 0.2 * grain) * solid, eosin * solid])
    absorbance = cv2.transform(cv2.GaussianBlur(dyes, (0, 0), 1.0), np.array([_HAEMATOXYLIN, _EOSIN]).T)
    rgb = cv2.convertScaleAbs(cv2.exp(-absorbance), alpha=_GLASS)
    return Section(np.asarray(rgb, np.uint8), is_nucleus, is_epithelium, tissue)


def _draw_gland(
    nuclei: NDArray[np.uint8],
    epithelium: NDArray[np.uint8],
    lumen: NDArray[np.uint8],
    centre: NDArray[np.float64],
    radius: int,
    random: np.random.Generator,
) -> None:
    """A ring of tall cells around a lumen, their nuclei at the base."""
    middle = centre.round().astype(int).tolist()
    cv2.circle(nuclei, middle, radius + 10, (0,), -1)
    cv2.circle(epithelium, middle, radius, (1,), -1)
    cv2.circle(lumen, middle, radius - 115, (1,), -1)
    for angle in np.linspace(0, 2 * np.pi, radius // 6, endpoint=False):
        place = centre + (radius - random.uniform(28, 44)) * np.array([np.cos(angle), np.sin(angle)])
        cv2.ellipse(nuclei, place.round().astype(int).tolist(), (21, 11), np.degrees(angle), 0, 360, (1,), -1)


def _as_jpeg(tile: Rgb) -> bytes:
    return bytes(simplejpeg.encode_jpeg(tile, quality=80, colorsubsampling="420", fastdct=False))


def write_slide(
    path: Path,
    rgb: Rgb,
    *,
    mpp: float = MPP,
    size: tuple[int, int] | None = None,
    tile: int = 256,
    encode: Callable[[Rgb], bytes] = _as_jpeg,
    **tags: Any,
) -> None:
    """A pyramid of quality-80 JPEG tiles, as scanners write. `rgb` repeats to fill `size` (width, height).

    A repeated tile is encoded once, so any size takes seconds if the sides of `rgb` are whole tiles.
    Another `encode` needs the `tags`, as tifffile takes them, that describe it.
    """
    width, height = size or (rgb.shape[1], rgb.shape[0])
    tags = tags or {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level in itertools.count():
            tiff.write(
                _encoded_tiles(rgb, Rect.sized(width, height), tile, encode),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(tile, tile),
                resolution=(1e4 / mpp / 4**level,) * 2,
                resolutionunit="centimeter",
                subfiletype=1 if level else 0,
                metadata=None,
                **tags,
            )
            if max(width, height) <= 4 * tile or min(width, height, *rgb.shape[:2]) < 4:
                break
            width, height = width // 4, height // 4
            whole = rgb[: rgb.shape[0] // 4 * 4, : rgb.shape[1] // 4 * 4]
            rgb = np.asarray(cv2.resize(whole, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA), np.uint8)


def _encoded_tiles(rgb: Rgb, extent: Rect, side: int, encode: Callable[[Rgb], bytes]) -> Iterator[bytes]:
    height, width = rgb.shape[:2]

    @cache
    def encoded(left: int, top: int) -> bytes:
        rows = rgb.take(range(top, top + side), axis=0, mode="wrap")
        return encode(rows.take(range(left, left + side), axis=1, mode="wrap"))

    return (encoded(square.left % width, square.top % height) for square in extent.squares(side))
