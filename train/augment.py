"""Random training batches: crops that are scaled, flipped, turned, blurred and restained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multivstain.slides.raster import Rgb
from multivstain.train.examples import Example
from multivstain.train.translator import DOWNSCALE

# A crop covers between 1/MOST_SCALE and MOST_SCALE times its nominal field.
MOST_SCALE = 1.2
# Many slides are scanned at 20x and enlarged, so a share of the crops loses detail in the same way.
_BLURRED_SHARE = 0.4
_BLUR_FACTORS = (1.3, 3.0)
# Labs and scanners differ in the strength of the dyes, their hues, and the colour of bare glass.
_DYE_STRENGTH = (0.5, 1.3)
_HUE_MIXING = 0.1
_GLASS_ABSORBANCE = 0.05


@dataclass(frozen=True)
class Batch:
    """Both are batch × channels × height × width, in 0 to 1."""

    he: Tensor
    protein: Tensor


class Batches:
    """The batch of a step depends on the seed and the step alone. Every pixel is equally likely in it."""

    def __init__(self, examples: Sequence[Example], *, size: int, crop: int, seed: int, device: torch.device) -> None:
        self._examples, self._size, self._crop, self._seed, self._device = examples, size, crop, seed, device
        areas = np.array([example.protein.size for example in examples], np.float64)
        self._chances = areas / areas.sum()

    def at(self, step: int) -> Batch:
        random = np.random.default_rng([self._seed, step])
        chosen = random.choice(len(self._examples), self._size, p=self._chances)
        crops = [random_crop(self._examples[i].he, self._examples[i].protein, self._crop, random) for i in chosen]
        he, protein = (torch.from_numpy(np.stack(images)).to(self._device) for images in zip(*crops, strict=True))
        # Permuting leaves the memory channels-last, which is twice as fast to train on.
        return Batch(restained(he, random).permute(0, 3, 1, 2), protein.permute(0, 3, 1, 2))


def random_crop(
    he: Rgb, protein: NDArray[np.float32], side: int, random: np.random.Generator
) -> tuple[Rgb, NDArray[np.float32]]:
    """The same random square of both images, `side` H&E pixels wide. A smaller image is mirrored."""
    small = side // DOWNSCALE
    field = round(small * MOST_SCALE ** random.uniform(-1, 1))
    top, left = (int(random.integers(max(size - field, 0) + 1)) for size in protein.shape[:2])
    turns, flipped = int(random.integers(4)), random.random() < 0.5

    def cut(image: NDArray[Any], scale: int) -> NDArray[Any]:
        part = image[top * scale : (top + field) * scale, left * scale : (left + field) * scale]
        below, after = (field * scale - size for size in part.shape[:2])
        part = cv2.copyMakeBorder(part, 0, below, 0, after, cv2.BORDER_REFLECT)
        part = cv2.resize(part, (small * scale,) * 2, interpolation=cv2.INTER_CUBIC)
        part = cv2.rotate(part, turns - 1) if turns else part
        return cv2.flip(part, 1) if flipped else part

    rgb = cut(he, DOWNSCALE)
    if random.random() < _BLURRED_SHARE:
        coarse = round(side / random.uniform(*_BLUR_FACTORS))
        rgb = cv2.resize(cv2.resize(rgb, (coarse, coarse), interpolation=cv2.INTER_AREA), (side, side))
    planes = [cut(protein[..., marker], 1) for marker in range(protein.shape[2])]
    return np.asarray(rgb, np.uint8), np.clip(np.stack(planes, axis=-1), 0, 1, dtype=np.float32)


def restained(he: Tensor, random: np.random.Generator) -> Tensor:
    """uint8 batch × height × width × 3 to floats, with each image's absorbances mixed at random."""
    count = len(he)
    strength = np.exp(random.uniform(math.log(_DYE_STRENGTH[0]), math.log(_DYE_STRENGTH[1]), (count, 1, 1)))
    mixing = strength * (np.eye(3) + random.normal(0, _HUE_MIXING, (count, 3, 3)))
    glass = random.normal(0, _GLASS_ABSORBANCE, (count, 1, 1)) + random.normal(0, 0.02, (count, 1, 3))
    log_light = he.flatten(1, 2).float().clamp_(min=1).div_(255).log_()
    shift, matrix = (torch.from_numpy(array).to(log_light) for array in (glass, mixing))
    return torch.baddbmm(shift, log_light, matrix).exp_().clamp_(max=1).view(he.shape)
