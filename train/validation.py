"""Scoring a network on whole images while it trains."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from multivstain.geometry import round_up
from multivstain.slides.raster import Rgb
from multivstain.train.translator import DOWNSCALE, STRIDE, Translator


@torch.inference_mode()
def translate(network: Translator, rgb: Rgb) -> NDArray[np.float32]:
    """One pass of the bare network, in evaluation mode: markers × height × width, unclipped."""
    height, width = rgb.shape[:2]
    padding = (0, round_up(height, STRIDE) - height), (0, round_up(width, STRIDE) - width), (0, 0)
    image = torch.from_numpy(np.pad(rgb, padding, mode="reflect")).to(next(network.parameters()).device)
    was_training = network.training
    output = network.eval()(image[None].permute(0, 3, 1, 2) / 255)
    network.train(was_training)
    return np.asarray(output[0, :, : height // DOWNSCALE, : width // DOWNSCALE].cpu())


def pooled_pearson(images: Iterable[tuple[NDArray[np.floating], NDArray[np.floating]]]) -> list[float]:
    """Each marker's r over all pixels of all (predicted, true) images. It is 0 where either is constant."""
    count, sums = 0, np.zeros((5, 1))
    for predicted, true in images:
        x, y = (image.reshape(len(image), -1).astype(np.float64) for image in (predicted, true))
        count += x.shape[1]
        sums = sums + [term.sum(axis=1) for term in (x, y, x * x, y * y, x * y)]
    x, y, xx, yy, xy = sums / count
    variances = np.array([xx - x * x, yy - y * y])
    defined = ~(variances < 1e-12).any(axis=0)
    spread = np.sqrt(np.where(defined, variances.prod(axis=0), 1))
    return [float(r) for r in np.where(defined, (xy - x * y) / spread, 0)]
