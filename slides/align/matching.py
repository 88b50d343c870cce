"""How well two images of nuclei agree, and where in a large one a small one might lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.geometry import Rect

Image = NDArray[np.float32]
# 3 × 3, on columns of (x, y, 1).
Affine = NDArray[np.floating]

# The σ in pixels of the blurs between which detail is kept, and of the one over which its contrast is evened out.
_FINEST = 0.8
_COARSEST = 3.0
_NEIGHBOURHOOD = 6.0
# Contrast is raised no further than to this share of the image's own, or glass would become all noise.
_LEAST_CONTRAST = 0.3
_ANGLES = 90
_BLOCK = 768
LEAST_OVERLAP = 0.4
# Refining closes a gap of this share of a region's side.
_REFINABLE_SHARE = 0.15


@dataclass(frozen=True)
class Agreement:
    """`score` is the correlation in standard errors: of what these two textures would give by chance."""

    correlation: float = 0.0
    score: float = 0.0


def structure(image: Image) -> Image:
    """Detail a few pixels wide, with the same contrast everywhere. No fold or bright clump outweighs the rest."""

    def blurred(values: Image, sigma: float) -> Image:
        return np.asarray(cv2.GaussianBlur(values, (0, 0), sigma), np.float32)

    detail = blurred(image, _FINEST) - blurred(image, _COARSEST)
    power = blurred(detail * detail, _NEIGHBOURHOOD)
    return np.asarray(detail / np.sqrt(power + _LEAST_CONTRAST**2 * np.percentile(power, 95) + 1e-12), np.float32)


def pulled(image: NDArray[np.generic], to_image: Affine, shape: tuple[int, ...], **options: int) -> NDArray[np.generic]:
    """`image`, seen in the frame whose pixels `to_image` maps into it."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, to_image[:2], (shape[1], shape[0]), flags=flags, **options)  # type: ignore[call-overload,no-any-return]


def agreement(template: Image, image: Image, to_image: Affine) -> Agreement:
    inside = pulled(np.ones_like(image), to_image, template.shape).astype(np.float32) > 0.99
    if inside.mean() < LEAST_OVERLAP:
        return Agreement()

    def centred(values: Image) -> Image:
        return np.asarray((values - values[inside].mean()) * inside)

    a = centred(template)
    b = centred(pulled(image, to_image, template.shape).astype(np.float32))
    norm = math.sqrt(float((a * a).sum()) * float((b * b).sum()))
    # Bartlett's formula: the variance of a chance correlation is that of the circular one, over all shifts.
    circular = np.fft.irfft2(np.fft.rfft2(a) * np.fft.rfft2(b).conj(), a.shape)
    chance = float(circular.std()) / math.sqrt(inside.mean())
    if norm < 1e-6 or not chance:
        return Agreement()
    product = float((a * b).sum())
    return Agreement(correlation=product / norm, score=product / chance)


def candidates(template: Image, image: Image, count: int) -> list[Affine]:
    """The likeliest distinct placements of `template`, at any angle and mirrored or not, as maps into `image`."""
    side = math.ceil(math.hypot(*template.shape)) + 2
    canvases = [_on_canvas(template.shape, side, index) for index in range(2 * _ANGLES)]
    turned = [np.asarray(pulled(template, np.linalg.inv(to), (side, side)), np.float32) for to in canvases]
    padded = np.pad(image, side // 2)
    peaks = []
    for block in Rect.sized(*image.shape[::-1]).squares(_BLOCK):
        part = padded[block.grown(0, side).slices]
        if np.abs(part).max() > 1:
            peaks += [(value, i, x + block.left, y + block.top) for value, i, x, y in _peaks(turned, part)]
    kept: list[Affine] = []
    for _, index, x, y in sorted(peaks, reverse=True):
        to_image = translation(x - side // 2, y - side // 2) @ canvases[index]
        if all(differ(to_image, other, template.shape[::-1]) for other in kept):
            kept.append(to_image)
            if len(kept) == count:
                break
    return kept


def differ(first: Affine, second: Affine, size: tuple[float, ...]) -> bool:
    """Whether two placements of something `size` wide and high part by more than refining would close."""
    gaps = np.linalg.norm((first - second) @ corners(size), axis=0)
    return bool(gaps.max() > _REFINABLE_SHARE * math.sqrt(math.prod(size)))


def corners(size: tuple[float, ...]) -> NDArray[np.float64]:
    return np.array([[0, size[0], size[0], 0], [0, 0, size[1], size[1]], [1, 1, 1, 1]], np.float64)


def translation(x: float, y: float) -> Affine:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def _on_canvas(shape: tuple[int, ...], side: int, index: int) -> Affine:
    """The map that puts an image in the middle of a square canvas, in the orientation of that `index`."""
    mirrored, step = divmod(index, _ANGLES)
    angle = 2 * math.pi * step / _ANGLES
    cos, sin = math.cos(angle), math.sin(angle)
    turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ np.diag([-1 if mirrored else 1, 1, 1])
    return np.asarray(translation(side / 2, side / 2) @ turn @ translation((1 - shape[1]) / 2, (1 - shape[0]) / 2))


def _peaks(templates: list[Image], image: Image) -> Iterator[tuple[float, int, int, int]]:
    """Each template's two highest correlations, and where its corner then lies. The second shows a twin."""
    side = len(templates[0])
    size = [cv2.getOptimalDFTSize(length) for length in image.shape]

    def spectrum(values: Image) -> Image:
        padded = np.zeros(size, np.float32)
        padded[: len(values), : values.shape[1]] = values
        return np.asarray(cv2.dft(padded, nonzeroRows=len(values)), np.float32)

    whole = spectrum(image)
    near = side // 8
    for index, template in enumerate(templates):
        product = cv2.mulSpectrums(whole, spectrum(template), 0, conjB=True)
        sums = cv2.idft(product, flags=cv2.DFT_REAL_OUTPUT)[: len(image) - side + 1, : image.shape[1] - side + 1]
        for _ in range(2):
            _, value, _, (x, y) = cv2.minMaxLoc(sums)
            yield value / math.prod(size), index, x, y
            sums[max(0, y - near) : y + near, max(0, x - near) : x + near] = 0
