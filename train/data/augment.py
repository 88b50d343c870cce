"""Random training batches: crops that are scaled, flipped, turned, blurred, cut by glass and restained.

The host cuts squares out of the stored examples, and compresses some. All else is done on the training device.
The order of the random draws decides which weights a seed gives.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from multivstain.geometry import Rect
from multivstain.slides.other_labs import Colouring, random_colouring
from multivstain.slides.raster import Rgb
from multivstain.train.data.cache import Example
from multivstain.train.settings import Settings

# How many times its nominal field a crop covers. Labs differ in how far their processing shrinks the tissue.
_SCALES = {"one-lab": (1 / 1.2, 1.2), "other-labs": (0.78, 1.5)}
_DOWNSCALE_AT_20X = 2
# Interpolation smooths the protein image, so the other crops keep its true grain for the discriminator to see.
_WARPED_SHARE = 0.6
# Many slides are scanned at 20x and enlarged, so a share of the crops loses detail in the same way.
_BLURRED_SHARE = {"one-lab": 0.3, "other-labs": 0.2}
_BLUR_FACTORS = (1.3, 3.0)
_BLUR_FACTORS_AT_20X = (1.1, 2.2)
# Many scanners sharpen, by an unsharp mask of about this width.
_SHARPENED_SHARE = 0.7
_SHARPENED_UM = (0.6, 1.5)
_MOST_SHARPENING = 2.5
_NOISY_SHARE = 0.3
_MOST_NOISE = 0.03
# Colour does tell something, so some crops stay near their own.
_GENTLE_SHARE = 0.2
_MOST_GENTLE_STRENGTH = 0.5
# A small nest of one tissue inside another must be told by its own cells, and not by what surrounds it.
_PATCHED_SHARE = 0.35
_PATCH_RADII = (0.2, 1.0)
_CODECS = ((".jpg", cv2.IMWRITE_JPEG_QUALITY), (".webp", cv2.IMWRITE_WEBP_QUALITY))
_QUALITIES = (10, 90)
# Regions are chosen for their tissue, so bare glass, which holds no protein, has to be added.
_GLASS_SHARE = 0.08
_GLASS_LIGHT = (0.91, 0.98)
_GLASS_GRAIN = 0.006
# Even one lab's slides differ in the strength of the dyes, their hues, and the colour of bare glass.
_DYE_STRENGTH = (0.5, 1.3)
_HUE_MIXING = 0.1
_GLASS_ABSORBANCE = 0.05
_GLASS_TINT = 0.02

# The H&E and the protein image, as height × width × channels.
Crop = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Batch:
    """All are batch × channels × height × width, in 0 to 1. `mask` is 0 where `protein` is padding, and so zero."""

    he: Tensor
    protein: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Cut:
    """A square of an example, height × width × channels. The mask is the last channel of `protein`."""

    he: Tensor
    protein: Tensor
    # The crop is the square's middle, turned by `angle`. Its side is `share` of the square's.
    angle: float
    share: float
    random: np.random.Generator


class Batches:
    """A cut depends on the seed, the step and its place in the batch alone. Larger images are drawn more often.

    `side` is a crop's, in pixels of the protein image.
    """

    def __init__(self, examples: Sequence[Example], settings: Settings, *, side: int, device: torch.device) -> None:
        self._examples = examples
        self._settings = settings
        self._side = side
        self._device = device
        self._for_other_labs = settings.augmentation == "other-labs"
        self._downscale = examples[0].downscale
        chances = np.array([example.area * example.weight for example in examples], np.float64)
        self._chances = chances / chances.sum()

    def cut(self, step: int, place: int) -> Cut:
        """The host's part, which may run ahead on any thread."""
        settings = self._settings
        downscale = self._downscale
        random = np.random.default_rng([settings.seed, step, place])
        example = self._examples[random.choice(len(self._examples), p=self._chances)]
        warped = random.random() < _WARPED_SHARE
        scale = math.exp(random.uniform(*np.log(_SCALES[settings.augmentation])))
        angle = random.uniform(0, math.pi / 2)
        if not warped:
            scale = 1.0
            angle = 0.0
        crop_side = round(self._side * scale)
        # The square needs this much more on each side, to hold the crop when it is turned.
        margin = math.ceil(crop_side * (math.cos(angle) + math.sin(angle) - 1) / 2)
        square_side = crop_side + 2 * margin
        protein = example.protein
        top = _random_start(protein.shape[0], crop_side, random) - margin
        left = _random_start(protein.shape[1], crop_side, random) - margin
        square = Rect(left, top, left + square_side, top + square_side)
        he, protein = _square_of(example.he, protein, square, downscale)
        if settings.compress and random.random() < settings.compress:
            he = compressed(he, random, zoom=_DOWNSCALE_AT_20X / downscale)
        return Cut(self._for_transfer(he), self._for_transfer(protein), angle, crop_side / square_side, random)

    def finish(self, cuts: Sequence[Cut]) -> Batch:
        """The device's part."""
        crops = [self._augmented(cut) for cut in cuts]
        if self._for_other_labs:
            crops = _some_patched(crops, cuts)
        # Channels-last memory is twice as fast to train on.
        he = torch.stack([he for he, _ in crops]).permute(0, 3, 1, 2)
        protein = torch.stack([protein for _, protein in crops]).permute(0, 3, 1, 2)
        mask = (protein[:, -1:] > 0.5).float()
        background = self._settings.background
        signal = (protein[:, :-1] - background) / (1 - background)
        return Batch(he, signal.clamp(0, 1) * mask, mask)

    def _for_transfer(self, image: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(image)
        return tensor.pin_memory() if self._device.type == "cuda" else tensor

    def _augmented(self, cut: Cut) -> Crop:
        random = cut.random
        he, protein = self._turned(cut)
        he = self._refocused(he, random)
        he /= 255
        if random.random() < _GLASS_SHARE:
            he, markers = with_glass(he, protein[..., :-1], random)
            protein[..., :-1] = markers
        return self._coloured(he, random), protein

    def _turned(self, cut: Cut) -> Crop:
        """On the device, flipped, turned and scaled to the crop's size."""
        flips = [axis for axis in (0, 1) if cut.random.random() < 0.5]
        transposed = cut.random.random() < 0.5

        def flipped(image: Tensor) -> Tensor:
            image = image.to(self._device, non_blocking=True)
            if transposed:
                image = image.transpose(0, 1)
            return image.flip(flips).contiguous().float()

        he = flipped(cut.he)
        protein = flipped(cut.protein)
        if cut.angle:
            he = _warped(he, cut, self._side * self._downscale, "bilinear")
            protein = _warped(protein, cut, self._side, "bicubic")
        return he, protein

    def _refocused(self, he: Tensor, random: np.random.Generator) -> Tensor:
        """Blurred, sharpened, or left as it is."""
        if random.random() < _BLURRED_SHARE[self._settings.augmentation]:
            factors = _BLUR_FACTORS if self._downscale > _DOWNSCALE_AT_20X else _BLUR_FACTORS_AT_20X
            return _blurred(he, random.uniform(*factors))
        if self._for_other_labs and random.random() < _SHARPENED_SHARE:
            smooth = _blurred(he, self._downscale * random.uniform(*_SHARPENED_UM))
            return torch.lerp(he, smooth, -random.uniform(0, _MOST_SHARPENING))
        return he

    def _coloured(self, he: Tensor, random: np.random.Generator) -> Tensor:
        strength = self._settings.restain
        if not self._for_other_labs:
            return restained(he, strength, random)
        if random.random() < _GENTLE_SHARE:
            strength *= random.uniform(0, _MOST_GENTLE_STRENGTH)
        he = recoloured(he, random_colouring(strength, random))
        if random.random() < _NOISY_SHARE:
            he = _noisy(he, strength, random)
        return he


def _random_start(length: int, crop_side: int, random: np.random.Generator) -> int:
    """Where a crop starts along one side of an image. A smaller image lies anywhere in the crop."""
    slack = length - crop_side
    return int(random.integers(min(0, slack), max(0, slack) + 1))


def _square_of(he: Rgb, protein: NDArray[np.float16], square: Rect, downscale: int) -> tuple[Rgb, NDArray[np.float16]]:
    """Both images, padded where `square` leaves them. The protein image gains the mask as its last channel."""
    height, width = protein.shape[:2]
    inside = square & Rect.sized(width, height)
    padding = np.array(
        [
            (inside.top - square.top, square.bottom - inside.bottom),
            (inside.left - square.left, square.right - inside.right),
            (0, 0),
        ]
    )
    # Staining mirrors the H&E beyond its edge too.
    he = np.pad(he[inside.scaled(downscale).slices], padding * downscale, mode="reflect")
    markers = protein[inside.slices]
    mask = np.ones_like(markers[..., :1])
    return he, np.dstack([np.pad(markers, padding, mode="edge"), np.pad(mask, padding)])


def _some_patched(crops: Sequence[Crop], cuts: Sequence[Cut]) -> list[Crop]:
    """A share of the crops takes a patch from the crop before it."""
    result = list(crops)
    for place, cut in enumerate(cuts):
        if cut.random.random() < _PATCHED_SHARE:
            result[place] = patched(crops[place], crops[place - 1], cut.random)
    return result


def _tensor_like(image: Tensor, values: NDArray[Any]) -> Tensor:
    """In the image's type, on its device. A copy from memory that is not pinned would wait for all queued work."""
    tensor = torch.from_numpy(values).to(image.dtype)
    return tensor.pin_memory().to(image.device, non_blocking=True) if image.is_cuda else tensor


def _warped(image: Tensor, cut: Cut, side: int, mode: str) -> Tensor:
    across = (torch.arange(side, device=image.device) * 2 + 1 - side) * (cut.share / side)
    x = across[None]
    y = across[:, None]
    cos = math.cos(cut.angle)
    sin = math.sin(cut.angle)
    grid = torch.stack([cos * x - sin * y, sin * x + cos * y], 2)
    planes = functional.grid_sample(image[None].permute(0, 3, 1, 2), grid[None], mode, "border", align_corners=False)
    return planes[0].permute(1, 2, 0).contiguous()


def _resized(image: Tensor, side: int, *, antialias: bool = False) -> Tensor:
    planes = image[None].permute(0, 3, 1, 2)
    return functional.interpolate(planes, (side, side), mode="bilinear", antialias=antialias)[0].permute(1, 2, 0)


def _blurred(image: Tensor, factor: float) -> Tensor:
    """Shrunk by `factor`, and enlarged again."""
    return _resized(_resized(image, round(len(image) / factor), antialias=True), len(image))


def _noisy(he: Tensor, strength: float, random: np.random.Generator) -> Tensor:
    generator = torch.Generator(he.device).manual_seed(int(random.integers(2**62)))
    noise = torch.randn(he.shape, generator=generator, device=he.device)
    return he.add_(noise, alpha=strength * random.uniform(0, _MOST_NOISE)).clamp_(0, 1)


def compressed(he: Rgb, random: np.random.Generator, *, zoom: float) -> Rgb:
    """As a slide at 20x gives it back, after JPEG or WebP of any quality that scanners and converters use.

    `zoom` takes `he` to 20x.
    """
    suffix, quality_option = _CODECS[random.integers(len(_CODECS))]
    quality = int(random.integers(*_QUALITIES))
    small_bgr = cv2.resize(he[..., ::-1], None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(suffix, small_bgr, [quality_option, quality])
    decoded = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
    height, width = he.shape[:2]
    return np.asarray(cv2.resize(decoded, (width, height)), np.uint8)


def with_glass(he: Tensor, protein: Tensor, random: np.random.Generator) -> Crop:
    """Beyond a random line, which may lie before the whole crop, the H&E is glass and the markers are zero."""
    angle = random.uniform(0, 2 * math.pi)
    across = np.linspace(-1, 1, len(protein))
    towards_glass = np.add.outer(across * math.sin(angle), across * math.cos(angle))[..., None]
    is_tissue = towards_glass < random.uniform(-2, 0.6)
    light = random.uniform(*_GLASS_LIGHT, 3)
    grain = random.normal(0, random.uniform(0, _GLASS_GRAIN), is_tissue.shape)
    kept = _tensor_like(he, is_tissue)
    glass = _tensor_like(he, light + grain)
    he = torch.lerp(_resized(glass, len(he)), he, _resized(kept, len(he)))
    return he, protein * kept


def patched(crop: Crop, other: Crop, random: np.random.Generator) -> Crop:
    """Inside a random disc, both images are those of `other`."""
    he, protein = crop
    other_he, other_protein = other
    across = np.linspace(-1, 1, len(protein))
    x, y = random.uniform(-1, 1, 2)
    disc = np.hypot(across - x, across[:, None] - y)[..., None] < random.uniform(*_PATCH_RADII)
    inside = _tensor_like(he, disc)
    return torch.lerp(he, other_he, _resized(inside, len(he))), torch.lerp(protein, other_protein, inside)


def restained(he: Tensor, strength: float, random: np.random.Generator) -> Tensor:
    """Height × width × 3 in 0 to 1, with its absorbances mixed at random."""
    dyes = math.exp(strength * random.uniform(*np.log(_DYE_STRENGTH)))
    mixing = dyes * (np.eye(3) + strength * random.normal(0, _HUE_MIXING, (3, 3)))
    glass = strength * (random.normal(0, _GLASS_ABSORBANCE) + random.normal(0, _GLASS_TINT, 3))
    log_light = he.reshape(-1, 3).clamp(min=1 / 255).log_()
    mixed = torch.addmm(_tensor_like(he, glass), log_light, _tensor_like(he, mixing))
    return mixed.exp_().clamp_(max=1).view(he.shape)


def recoloured(he: Tensor, colouring: Colouring) -> Tensor:
    """`Colouring.apply`, on the training device, for height × width × 3 in 0 to 1."""
    glass = _tensor_like(he, colouring.glass)
    mixing = _tensor_like(he, colouring.mixing)
    absorbed = he.reshape(-1, 3).clamp(1 / 255, 1 - 1e-6).log_().neg_()
    # A power by way of the logarithm is several times as fast.
    curved = absorbed.log_().mul_(colouring.gamma).exp_()
    return torch.addmm(glass, curved, mixing).clamp_(min=0).neg_().exp_().view(he.shape)
