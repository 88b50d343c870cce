"""Scoring a network on whole images while it trains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from multivstain.analysis.pixels import PixelSums
from multivstain.geometry import Rect, round_up
from multivstain.slides.raster import Rgb
from multivstain.train.data.cache import Example
from multivstain.train.networks.registry import Network

# In output pixels. A larger image is scored in parts, which bounds the memory.
_PART_SIDE = 1024
_PICTURES = 3
_PICTURE_SIDE = 256
# Less would be written as 0 in a uint8 stain.
_FAINTEST = 0.5 / 255

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Validation:
    """A marker is dead if it is blank or constant where the truth is not. r is 0 where either is constant."""

    pearson: list[float]
    dead: list[bool]
    # Of the unclipped values. It is NaN if any of them is.
    largest: float
    # Each has the H&E and the true markers, above the predicted ones.
    pictures: list[Rgb]


@torch.inference_mode()
def translate(network: Network, rgb: Rgb) -> Values:
    """The bare network in evaluation mode, in one pass if it takes any size: markers × height × width, unclipped."""
    geometry = network.geometry
    height, width = rgb.shape[:2]
    whole = Rect.sized(round_up(width, geometry.least_side), round_up(height, geometry.least_side))
    padded = np.pad(rgb, [(0, whole.height - height), (0, whole.width - width), (0, 0)], mode="reflect")
    device = next(network.parameters()).device
    image = torch.from_numpy(padded).to(device)[None].permute(0, 3, 1, 2) / 255
    was_training = network.training
    network.eval()
    rows = []
    for row in image.split(geometry.fixed_side or whole.height, dim=2):
        windows = row.split(geometry.fixed_side or whole.width, dim=3)
        rows.append(torch.cat([network(window) for window in windows], dim=3))
    output = torch.cat(rows, dim=2)
    network.train(was_training)
    return np.asarray(output[0, :, : height // geometry.downscale, : width // geometry.downscale].cpu())


def validate(network: Network, examples: Sequence[Example]) -> Validation:
    sums = PixelSums.none()
    peaks = []
    largest = []
    pictures = list[Rgb]()
    picture_every = max(1, len(examples) // _PICTURES)
    for index, (he, true) in enumerate(_parts(examples)):
        unclipped = translate(network, he)
        predicted = unclipped.clip(0, 1)
        sums += PixelSums.of(predicted, true)
        peaks.append(predicted.max(axis=(1, 2)))
        largest.append(np.abs(unclipped).max())
        if index % picture_every == 0 and len(pictures) < _PICTURES:
            pictures.append(_picture(he, true, predicted))
    blank = np.max(peaks, axis=0) < _FAINTEST
    dead = sums.true_varies & (blank | ~sums.predicted_varies)
    return Validation(np.nan_to_num(sums.pearson).tolist(), dead.tolist(), float(np.max(largest)), pictures)


def _parts(examples: Sequence[Example]) -> Iterator[tuple[Rgb, Values]]:
    for example in examples:
        he = example.he
        protein = example.protein
        height, width = protein.shape[:2]
        for part in Rect.sized(width, height).squares(_PART_SIDE):
            true = protein[part.slices].transpose(2, 0, 1).astype(np.float32)
            yield he[part.scaled(example.downscale).slices], true


def _picture(he: Rgb, true: Values, predicted: Values) -> Rgb:
    corner = Rect.sized(_PICTURE_SIDE, _PICTURE_SIDE).slices
    height, width = true.shape[1:]
    small_he = cv2.resize(he, (width, height), interpolation=cv2.INTER_AREA)[corner]
    true_row = np.hstack(list(true[:, *corner]))
    predicted_row = np.hstack(list(predicted[:, *corner]))
    markers = np.nan_to_num(np.vstack([true_row, predicted_row]))
    grey = (255 * markers).round().astype(np.uint8)
    return np.hstack([np.vstack([small_he, small_he]), np.dstack([grey] * 3)])
