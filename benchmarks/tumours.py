"""A generated tumour with known densities of T cells: its H&E, its stain, and its cells."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.card import Marker
from multivstain.geometry import Rect
from multivstain.slides.checks.trust import features_of_region, fit_appearance
from multivstain.slides.colours import marker_colours
from multivstain.slides.output.mask import Mask
from multivstain.slides.output.metadata import FULL_SCALE, Metadata, Provenance
from multivstain.slides.output.writer import PyramidWriter
from multivstain.slides.raster import Rgb, read
from multivstain.slides.slide import Slide
from multivstain.slides.synthetic import write_slide
from multivstain.workers import in_turn

PANEL = ("MelanA", "gp100", "S100", "CD20", "CD16", "CD3", "CD8a", "CD31", "HLA-ABC", "HLA-DR")
SHOWN = {
    "tumour": ("MelanA", "S100", "HLA-ABC"),
    "CD8 T": ("CD3", "CD8a"),
    "other T": ("CD3",),
    "B": ("CD20", "HLA-DR"),
    "other": ("CD31",),
}
HE_MPP = 0.5
SPACING_UM = 16
MARGIN_UM = 500
_TRAINED_PX = 2048
VALIDATED = {"threshold": 0.3, "density_r": 0.8, "colour_density_r": 0.4, "density_bias": 0.1}


@dataclass(frozen=True)
class Tumour:
    """A disc of `radius_um` in the middle of a square of tissue. `zones` is 0 inside, 1 in its margin and 2 beyond."""

    side_um: int
    radius_um: float
    centres: NDArray[np.float64]
    types: NDArray[np.str_]
    zones: NDArray[np.intp]

    @classmethod
    def generate(
        cls, side_um: int, radius_um: float, t_per_mm2: tuple[float, float, float], *, spacing_um: int = SPACING_UM
    ) -> Tumour:
        random = np.random.default_rng(0)
        steps = np.arange(spacing_um // 2, side_um, spacing_um)
        places = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
        centres = (places + random.integers(-2, 3, places.shape) + 0.5).clip(max=side_um - 0.5)
        zones = np.digitize(np.hypot(*(centres - side_um / 2).T), [radius_um, radius_um + MARGIN_UM])
        types = np.where(zones, random.choice(["other", "other T", "B"], len(zones), p=[0.9, 0.05, 0.05]), "tumour")
        for zone, density in enumerate(t_per_mm2):
            (own,) = (zones == zone).nonzero()
            types[random.choice(own, round(density * len(own) * spacing_um**2 / 1e6), replace=False)] = "CD8 T"
        return cls(side_um, radius_um, centres, types, zones)

    def outline_px(self) -> list[list[float]]:
        angles = np.linspace(0, 2 * np.pi, 361)
        ring = (self.side_um / 2 + self.radius_um * np.column_stack([np.cos(angles), np.sin(angles)])) / HE_MPP
        return [[x, y] for x, y in ring.round(2).tolist()]

    def write_he(self, path: Path) -> Path:
        rgb = np.full((round(self.side_um / HE_MPP),) * 2 + (3,), (225, 160, 200), np.uint8)
        for x, y in (self.centres / HE_MPP).astype(int).tolist():
            cv2.circle(rgb, (x, y), 6, (90, 60, 140), -1)
        write_slide(path, rgb, mpp=HE_MPP)
        return path

    def write_stain(
        self,
        path: Path,
        he: Path,
        *,
        markers: tuple[Marker, ...] = (),
        figures: dict[str, float] = VALIDATED,
        dtype: str = "uint8",
        mask: Mask | None = None,
        trained: Rgb | None = None,
        has_trust_map: bool = True,
    ) -> Path:
        """A cell's markers are 0.8 over its disc, and the rest is 0. The model has seen `trained`, or else this H&E."""
        markers = markers or tuple(
            Marker(n, c, 10, "counts") for n, c in zip(PANEL, marker_colours(PANEL), strict=True)
        )
        mask = mask or Mask.full(Rect.sized(self.side_um, self.side_um))
        with Slide(he) as slide:
            own = read(slide.levels[0], Rect.sized(_TRAINED_PX, _TRAINED_PX) & slide.bounds)
            features = features_of_region(own, HE_MPP) if trained is None else features_of_region(trained, 0.25)
            provenance = Provenance(
                model_note="Generated.",
                model_hash="0",
                version="0",
                backend="none",
                options={},
                source_fingerprint=slide.fingerprint(),
                source_size_px=(slide.bounds.width, slide.bounds.height),
                source_origin_px=(slide.bounds.left, slide.bounds.top),
                source_mpp=slide.mpp,
                stained_mm2=mask.pixel_count / 1e6,
                markers=markers,
                validation={key: {marker.name: value for marker in markers} for key, value in figures.items()},
                appearance=fit_appearance([features]) if has_trust_map else None,
            )
        kinds = np.zeros(mask.extent.shape, np.uint8)
        for code, name in enumerate(SHOWN, 1):
            kinds[*self.centres[self.types == name].astype(int).T[::-1]] = code
        kinds = np.asarray(cv2.dilate(kinds, np.ones((11, 11), np.uint8)), np.uint8)
        shown = [[0, *(marker.name in names for names in SHOWN.values())] for marker in markers]
        values = (0.8 * FULL_SCALE[dtype] * np.array(shown)).astype(dtype)
        with PyramidWriter(path, Metadata(provenance, np.dtype(dtype), (1.0, 1.0), mask), block_side=2048) as writer:
            for block in (cell & mask.extent for cell in mask.extent.squares(2048)):
                writer.write_block(block, values[:, kinds[block.slices]] * mask.pixels(block), in_turn)
            writer.finish(in_turn)
        return path
