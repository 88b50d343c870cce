"""Random crops of fields, warped and recoloured, and the maps that the detector should give for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from multivstain.analysis.cells.stars import RAYS, Stars
from multivstain.slides.other_labs import random_colouring
from multivstain.slides.raster import Rgb
from multivstain.train.data.augment import compressed, recoloured
from multivstain.train.detector.fields import Field, Plane
from multivstain.train.networks.residual import MPP

# In µm, which are also pixels of the maps.
CROP = 80
# The score falls from a nucleus's centre as a Gaussian, whose σ is this share of the radius.
_PEAK_WIDTH = 0.45
_LEAST_RADIUS_UM = 1.5
_MOST_STRETCH = 1.3
_GENTLE_SHARE = 0.25
_BLURRED_SHARE = 0.3
_SHARPENED_SHARE = 0.3
_COMPRESSED_SHARE = 0.2
_NOISY_SHARE = 0.3
_DIM_SHARE = 0.1
_GLASS_SHARE = 0.02
_PIXELS = np.dstack(np.meshgrid(np.arange(CROP), np.arange(CROP))).reshape(-1, 2).astype(np.float32) + 0.5
_X, _Y = torch.from_numpy(_PIXELS).T
_POWERS = torch.column_stack([_X * _X, _X * _Y, _X * _Y, _Y * _Y, _X, _Y, torch.ones_like(_X)])


@dataclass(frozen=True)
class Source:
    """Fields of one kind, the share of crops that come from them, and how far those are shrunk and enlarged."""

    fields: Sequence[Field]
    share: float
    zooms: tuple[float, float]


class Batch(NamedTuple):
    """All are batch × channels × height × width. `known` and `seen` weigh the errors of `score` and `nuclear`.

    `shape` holds the offset to the nearest nucleus's centre, and its radii. They travel to the device as float16.
    """

    he: Tensor
    score: Tensor
    known: Tensor
    nuclear: Tensor
    seen: Tensor
    shape: Tensor


def random_batch(sources: Sequence[Source], size: int, random: np.random.Generator) -> Batch:
    shares = np.array([source.share for source in sources])
    crops = []
    for index in random.choice(len(sources), size, p=shares / shares.sum()):
        source = sources[index]
        crops.append(_crop(source.fields[random.integers(len(source.fields))], source.zooms, random))
    return Batch(*(torch.stack(part).half().permute(0, 3, 1, 2) for part in zip(*crops, strict=True)))


def _crop(field: Field, zooms: tuple[float, float], random: np.random.Generator) -> list[Tensor]:
    zoom = math.exp(random.uniform(*np.log(zooms)))
    size_um = np.array(field.rgb.shape[1::-1]) * field.mpp
    warp = _random_warp(size_um, zoom, random)
    rgb = _warped_he(field, warp, zoom)
    seen = _warped(np.ones((8, 8), np.float32), size_um, warp, CROP, cv2.BORDER_CONSTANT, cv2.INTER_NEAREST)
    known = seen * _warped(field.known, size_um, warp, CROP)

    centres = field.nuclei.centres @ warp[:, :2].T + warp[:, 2]
    is_near = (np.abs(centres - CROP / 2) < CROP / 2 + 8).all(axis=1)
    corners = field.nuclei[is_near].corners() @ warp[:, :2].T + warp[:, 2]
    score, nuclear, shape = _maps_of(centres[is_near], corners, field.sureness[is_near])
    if field.nuclear is None:
        seen = known
    else:
        nuclear = _warped(field.nuclear, size_um, warp, CROP)
    if random.random() < _GLASS_SHARE:
        rgb = np.full_like(rgb, random.integers(215, 256))
        score = nuclear = np.zeros_like(score)
    planes = [torch.from_numpy(plane).view(CROP, CROP, -1) for plane in (score, known, nuclear, seen, shape)]
    return [_from_another_lab(rgb, field.restain, random), *planes]


def _random_warp(size_um: np.ndarray, zoom: float, random: np.random.Generator) -> np.ndarray:
    """From µm of the field to µm of the crop, as a matrix of 2 × 3."""

    def turn() -> np.ndarray:
        angle = random.uniform(0, 2 * math.pi)
        return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])

    stretch = _MOST_STRETCH ** (random.random() ** 2)
    linear = zoom * turn() @ np.diag([stretch * random.choice([-1, 1]), 1 / stretch]) @ turn()
    slack = (size_um - 0.8 * CROP / zoom).clip(min=0)
    middle = size_um / 2 + slack * random.uniform(-0.5, 0.5, 2)
    return np.column_stack([linear, CROP / 2 - linear @ middle])


def _warped(
    image: np.ndarray,
    size_um: np.ndarray,
    warp: np.ndarray,
    side: int,
    border: int = cv2.BORDER_REFLECT,
    interpolation: int = cv2.INTER_LINEAR,
) -> np.ndarray:
    """An image that covers `size_um`, as a crop of `side` pixels. OpenCV counts from the middle of a pixel."""
    to_pixels = side / CROP
    linear = warp[:, :2] * (size_um / image.shape[1::-1]) * to_pixels
    shift = warp[:, 2] * to_pixels + linear.sum(axis=1) / 2 - 0.5
    return cv2.warpAffine(image, np.column_stack([linear, shift]), (side, side), None, interpolation, border)


def _warped_he(field: Field, warp: np.ndarray, zoom: float) -> Rgb:
    size_um = np.array(field.rgb.shape[1::-1]) * field.mpp
    side = round(CROP / MPP)
    if field.mpp * zoom > 0.75 * MPP:
        return _warped(field.rgb, size_um, warp, side, interpolation=cv2.INTER_CUBIC)
    # Finer pixels are averaged, as they are when a slide is read.
    fine = _warped(field.rgb, size_um, warp, 2 * side)
    return np.asarray(cv2.resize(fine, (side, side), interpolation=cv2.INTER_AREA), np.uint8)


def _maps_of(centres: np.ndarray, corners: np.ndarray, sureness: Plane) -> tuple[Plane, Plane, Plane]:
    """For each pixel: the score, whether it lies in a nucleus, and that nucleus's shape."""
    if not len(centres):
        nothing = np.zeros(len(_PIXELS), np.float32)
        return nothing, nothing, np.ones((len(_PIXELS), 2 + RAYS), np.float32)
    # Each nucleus counts as the ellipse that fits its corners, on which the distance is a quadratic in x and y.
    spokes = corners - centres[:, None]
    ellipses = np.einsum("nki,nkj->nij", spokes, spokes) * (2 / RAYS)
    variances, axes = np.linalg.eigh(ellipses)
    inverses = np.einsum("nik,nk,njk->nij", axes, 1 / variances.clip(min=_LEAST_RADIUS_UM**2), axes)
    pulls = np.einsum("nij,nj->ni", inverses, centres)
    terms = np.column_stack([inverses.reshape(-1, 4), -2 * pulls, (pulls * centres).sum(axis=1)])
    # numpy's product would start threads in every process that makes batches.
    squared = (_POWERS @ torch.from_numpy(terms.T.astype(np.float32))).numpy()
    nearest = squared.argmin(axis=1)
    outness = np.take_along_axis(squared, nearest[:, None], 1)[:, 0].clip(0, 9)
    score = sureness[nearest] * np.exp(-outness / np.float32(2 * _PEAK_WIDTH**2))
    nuclear = sureness[nearest] * (2.5 - 2 * outness).clip(0, 1)
    shape = np.column_stack([centres[nearest] - _PIXELS, Stars.around(centres, corners).radii[nearest]])
    return score, nuclear, shape.astype(np.float32)


def _from_another_lab(rgb: Rgb, restain: float, random: np.random.Generator) -> Tensor:
    """Height × width × 3, in 0 to 1."""
    chance = random.random()
    if chance < _BLURRED_SHARE:
        rgb = np.asarray(cv2.GaussianBlur(rgb, (0, 0), random.uniform(0.4, 1.2)), np.uint8)
    elif chance < _BLURRED_SHARE + _SHARPENED_SHARE:
        gain = random.uniform(0, 2)
        smooth = cv2.GaussianBlur(rgb, (0, 0), random.uniform(0.7, 1.5))
        rgb = np.asarray(cv2.addWeighted(rgb, 1 + gain, smooth, -gain, 0), np.uint8)
    if random.random() < _COMPRESSED_SHARE:
        rgb = compressed(rgb, random, zoom=1)
    if random.random() < _GENTLE_SHARE:
        restain *= random.uniform(0, 0.5)
    he = recoloured(torch.from_numpy(rgb) / 255, random_colouring(restain, random))
    if random.random() < _DIM_SHARE:
        he *= random.uniform(0.55, 1)
    if random.random() < _NOISY_SHARE:
        he += random.uniform(0, 0.025) * torch.from_numpy(random.standard_normal(he.shape, np.float32))
    return he.clamp_(0, 1)
