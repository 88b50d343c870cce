"""Generated PIN-4 images, whose concentrations and cells are known."""

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.slides.raster import Rgb

# A few degrees off the colours that the product starts from, as a lab's own are.
COLOURS = np.array([(0.60, 0.72, 0.35), (0.14, 0.86, 0.49), (0.33, 0.58, 0.74)], np.float32)
SPACING_UM = 16


def amounts_of(cells: NDArray[np.integer], amacr: NDArray[np.bool_], mpp: float) -> NDArray[np.float32]:
    """Height × width × 3. Each square of the grid `cells` holds nothing (0), a nucleus (1) or a basal cell (2)."""
    side = round(SPACING_UM / mpp)
    disc = np.hypot(*np.indices((side, side)) - (side - 1) / 2) * mpp < 3.5
    planes = [
        1.2 * np.kron(cells == 1, disc).astype(np.float32),
        0.9 * np.kron(amacr, np.ones_like(disc)).astype(np.float32) * ~np.kron(cells > 0, disc),
        1.5 * np.kron(cells == 2, disc).astype(np.float32),
    ]
    return np.asarray(cv2.GaussianBlur(np.dstack(planes), (0, 0), 0.3 / mpp), np.float32)


def photographed(amounts: NDArray[np.float32], seed: int = 0) -> Rgb:
    noise = 2 * np.random.default_rng(seed).standard_normal(amounts.shape, np.float32)
    return np.asarray((255 * np.exp(-amounts @ COLOURS) + noise).clip(0, 255).round(), np.uint8)
