"""Generated nuclei of every kind, drawn on real tissue whose own nuclei have been covered over.

Outlined tiles are few, and hold mostly small dark nuclei. These add the pale, the large, the long and the crowded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from multivstain.analysis.cells.stars import DIRECTIONS, Stars
from multivstain.slides.absorbance import EOSIN, HAEMATOXYLIN, absorbance
from multivstain.train.detector.fields import Field, Plane

_SIDE = 256
_MPP = 0.4
_BACKGROUNDS = 6
# For each kind of nucleus: how often it comes, its mean radius in µm, its length over its width, and its absorbance.
_KINDS = {
    "lymphocyte": (0.22, (1.7, 3.2), (1.0, 1.3), (0.8, 2.2)),
    "epithelial": (0.26, (2.6, 4.6), (1.1, 2.0), (0.35, 1.6)),
    "columnar": (0.08, (2.8, 4.6), (1.8, 3.2), (0.5, 1.6)),
    "tumour": (0.26, (4.0, 7.5), (1.05, 1.8), (0.25, 1.4)),
    "spindle": (0.18, (1.7, 3.4), (2.2, 5.5), (0.5, 1.9)),
}
_RED_CELL_SHARE = 0.3
_RED_CELL_DYE = (0.15, 1.0, 0.7)
_CLEAR_SHARE = 0.2
_SHEET_SHARE = 0.6


@dataclass(frozen=True)
class _Population:
    """Nuclei that look alike. `packing` is how close two may come, as a share of the distance at which they touch."""

    radius_um: float
    spread: float
    aspect: float
    dye: Plane
    grain: Plane
    rim: float
    nucleoli: int
    # How much of the tissue shows through, and how far clear cytoplasm reaches, in radii.
    sheerness: float
    clearing: float
    packing: float
    tries: int


@dataclass(frozen=True)
class _Shape:
    """An ellipse with a wavy edge, in pixels."""

    centre: np.ndarray
    axes: np.ndarray
    waves: np.ndarray

    def edge(self, angles: np.ndarray) -> np.ndarray:
        """Its distance on the unit circle that `axes` stretch."""
        turns = np.multiply.outer(angles, np.arange(2, 2 + len(self.waves)))
        return np.asarray(1 + np.cos(turns + self.waves[:, 1]) @ self.waves[:, 0])

    def corners(self) -> np.ndarray:
        angles = np.arctan2(DIRECTIONS[:, 1], DIRECTIONS[:, 0])
        return np.asarray(self.centre + (DIRECTIONS * self.edge(angles)[:, None]) @ self.axes)


def drawn_field(stained: Sequence[Field], random: np.random.Generator) -> Field:
    canvas = _background(stained, random)
    if random.random() < _RED_CELL_SHARE:
        red_cells = _red_cells(random)
        for shape in _scattered(red_cells, _region(random), [], random):
            _draw(canvas, shape, red_cells, random)
    populations = sorted((_population(random) for _ in range(random.integers(1, 5))), key=lambda p: -p.radius_um)
    regions = [_region(random) for _ in populations]
    for region in regions:
        if random.random() < _SHEET_SHARE:
            _lay_cytoplasm(canvas, region, random)
    shapes: list[_Shape] = []
    for population, region in zip(populations, regions, strict=True):
        new = _scattered(population, region, shapes, random)
        shapes += new
        for shape in new:
            _clear(canvas, shape, population)
        for shape in new:
            _draw(canvas, shape, population, random)
    light = cv2.GaussianBlur(np.exp(-canvas.clip(min=0)), (0, 0), random.uniform(0.3, 0.9))
    centres = np.array([shape.centre for shape in shapes]).reshape(-1, 2)
    corners = np.array([shape.corners() for shape in shapes]).reshape(-1, len(DIRECTIONS), 2)
    return Field.of((255 * light).astype(np.uint8), _MPP, Stars.around(centres * _MPP, corners * _MPP))


def _noise(sigma: float, random: np.random.Generator) -> Plane:
    """Smooth over `sigma` pixels, with a deviation of 1."""
    side = min(_SIDE, round(2 * _SIDE / sigma))
    coarse = cv2.GaussianBlur(random.standard_normal((side, side), np.float32), (0, 0), sigma * side / _SIDE)
    fine = cv2.resize(coarse, (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)
    return np.asarray((fine - fine.mean()) / fine.std(), np.float32)


def _background(stained: Sequence[Field], random: np.random.Generator) -> Plane:
    """As absorbance. Each pixel comes from one of a few tiles that has no nucleus there, if possible from tissue."""
    total = np.zeros((_SIDE, _SIDE, 3), np.float32)
    weights = np.zeros((_SIDE, _SIDE), np.float32)
    for rank, index in enumerate(random.integers(len(stained), size=_BACKGROUNDS)):
        field = stained[index]
        turns = int(random.integers(4))
        dyes = np.rot90(absorbance(np.asarray(cv2.resize(field.rgb, (_SIDE, _SIDE)), np.uint8)), turns)
        empty = np.rot90(cv2.resize(cv2.GaussianBlur(field.known, (0, 0), 0.8), (_SIDE, _SIDE)), turns)
        tissue = cv2.blur(dyes[..., 1], (15, 15)).clip(0.02, 0.4)
        weight = empty**6 * tissue**3 * 0.3**rank
        total += dyes * weight[..., None]
        weights += weight
    # The few places where every tile has a nucleus take the mean of the rest.
    mean = total.sum(axis=(0, 1)) / max(float(weights.sum()), 1e-9)
    return np.asarray((total + 1e-9 * mean) / (weights[..., None] + 1e-9) * random.uniform(0.5, 1.3), np.float32)


def _region(random: np.random.Generator) -> Plane:
    """From 0 to 1, with a soft edge: anything from a few nests to all of the image."""
    return np.asarray((4 * (_noise(random.uniform(12, 40), random) + random.uniform(-0.8, 1.8))).clip(0, 1))


def _dye(eosin_share: float, random: np.random.Generator) -> Plane:
    mixed = (1 - eosin_share) * np.array(HAEMATOXYLIN) + eosin_share * np.array(EOSIN) + random.normal(0, 0.03, 3)
    return np.asarray(mixed / np.linalg.norm(mixed), np.float32)


def _lay_cytoplasm(canvas: Plane, region: Plane, random: np.random.Generator) -> None:
    texture = 1 + random.uniform(0.05, 0.3) * _noise(random.uniform(0.7, 2), random) + 0.15 * _noise(6, random)
    cytoplasm = texture[..., None] * (random.uniform(0.25, 1.0) * _dye(random.uniform(0.35, 0.85), random))
    canvas += (random.uniform(0.4, 0.95) * region)[..., None] * (cytoplasm - canvas)


def _population(random: np.random.Generator) -> _Population:
    kinds = list(_KINDS.values())
    _, radii, aspects, absorbances = kinds[random.choice(len(kinds), p=[kind[0] for kind in kinds])]
    radius_um = random.uniform(*radii)
    aspect = random.uniform(*aspects)
    amount = random.uniform(*absorbances)
    # Open chromatin is pale, and shows the membrane and the nucleoli.
    is_open = amount < 1 and radius_um > 2.6
    grain = random.uniform(0.1, 0.5 if is_open else 0.25) * _noise(random.uniform(0.6, 1.6), random)
    room = (_SIDE * _MPP) ** 2 / (math.pi * radius_um**2)
    fullness = math.exp(random.uniform(math.log(0.03), math.log(0.3 if aspect > 3.2 else 3)))
    return _Population(
        radius_um=radius_um,
        spread=random.uniform(0.06, 0.25),
        aspect=aspect,
        dye=amount * _dye(random.uniform(0.05, 0.4), random),
        grain=grain + random.uniform(0, 0.2) * _noise(3.5, random),
        rim=random.uniform(0.3, 1.3) / math.sqrt(amount) if is_open else random.uniform(0, 0.3),
        nucleoli=int(random.integers(4)) if radius_um > 3 else 0,
        sheerness=random.uniform(0.1, 0.6) if is_open else random.uniform(0.3, 0.8),
        clearing=random.uniform(1.2, 2.0) if random.random() < _CLEAR_SHARE else 0,
        packing=random.uniform(0.8, 1.15),
        tries=min(700, math.ceil(room * fullness)),
    )


def _red_cells(random: np.random.Generator) -> _Population:
    dye = random.uniform(0.6, 1.5) * (np.array(_RED_CELL_DYE) + random.normal(0, 0.05, 3))
    grain = 0.04 * _noise(2, random)
    return _Population(
        2.5, 0.12, 1.4, dye.astype(np.float32), grain, 0.1, 0, 0.1, 0, 0.8, int(random.integers(10, 150))
    )


def _scattered(
    population: _Population, region: Plane, others: Sequence[_Shape], random: np.random.Generator
) -> list[_Shape]:
    """Long nuclei lie along their neighbours."""
    grain_angles = random.uniform(0, math.pi) + 0.7 * _noise(40, random)
    disorder = random.uniform(0.1, 0.4) if population.aspect > 1.8 else 1.5
    centres = np.array([shape.centre for shape in others]).reshape(-1, 2)
    inverses = np.array([np.linalg.inv(shape.axes) for shape in others]).reshape(-1, 2, 2)
    shapes = []
    for centre in random.uniform(0, _SIDE, (population.tries, 2)):
        x, y = centre.astype(int)
        if region[y, x] < 0.7:
            continue
        radius = population.radius_um / _MPP * math.exp(random.normal(0, population.spread))
        stretch = math.sqrt(population.aspect ** random.uniform(0.5, 1.2))
        angle = grain_angles[y, x] + random.normal(0, disorder)
        cos, sin = math.cos(angle), math.sin(angle)
        axes = radius * np.array([[stretch * cos, stretch * sin], [-sin / stretch, cos / stretch]])
        inverse = np.linalg.inv(axes)
        offsets = centres - centre
        # The share of the way to each other centre that the two ellipses fill.
        own = 1 / np.hypot(*(offsets @ inverse).T)
        theirs = 1 / np.hypot(*np.einsum("ni,nij->jn", offsets, inverses))
        if (population.packing * (own + theirs) > 1).any():
            continue
        waves = np.column_stack([random.normal(0, population.spread / 5, 3), random.uniform(0, 2 * math.pi, 3)])
        shapes.append(_Shape(centre, axes, waves))
        centres = np.vstack([centres, centre])
        inverses = np.concatenate([inverses, inverse[None]])
    return shapes


def _patch(shape: _Shape, reach: float) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
    """The pixels within `reach` radii, where they lie on the shape's unit circle, and how far out: 1 at its edge."""
    half = reach * np.hypot(*shape.axes) + 2
    left, top = np.maximum(shape.centre - half, 0).astype(int)
    right, bottom = np.minimum(shape.centre + half, _SIDE).astype(int)
    pixels = np.dstack(np.meshgrid(np.arange(left, right), np.arange(top, bottom))) + 0.5
    unit = (pixels - shape.centre) @ np.linalg.inv(shape.axes)
    outness = np.hypot(unit[..., 0], unit[..., 1]) / shape.edge(np.arctan2(unit[..., 1], unit[..., 0]))
    return (slice(top, bottom), slice(left, right)), unit, outness


def _clear(canvas: Plane, shape: _Shape, population: _Population) -> None:
    if population.clearing:
        box, _, outness = _patch(shape, 1.2 * population.clearing)
        canvas[box] *= 1 - 0.7 * (4 * (population.clearing - outness)).clip(0, 1)[..., None]


def _draw(canvas: Plane, shape: _Shape, population: _Population, random: np.random.Generator) -> None:
    box, unit, outness = _patch(shape, 1.25)
    radius = math.sqrt(abs(np.linalg.det(shape.axes)))
    depth = (1 - outness) * radius
    grain = population.grain[box]
    amount = 1 + grain + population.rim * (1 + grain) * np.exp(-0.5 * (depth - 0.7) ** 2)
    for _ in range(random.integers(population.nucleoli + 1)):
        distance = np.linalg.norm(unit - random.uniform(-0.45, 0.45, 2), axis=2) * radius
        amount += random.uniform(0.6, 2) * (random.uniform(1.5, 1.5 + radius / 5) - distance).clip(0, 1)
    # A nucleus that the section only grazes is paler, and its edge is softer.
    strength = math.exp(random.normal(0, 0.2))
    cover = (depth / random.uniform(0.8, 2.2) + 0.5).clip(0, 1)[..., None]
    nucleus = strength * amount.clip(min=0.1)[..., None] * population.dye + population.sheerness * canvas[box]
    canvas[box] += cover * (nucleus - canvas[box])
