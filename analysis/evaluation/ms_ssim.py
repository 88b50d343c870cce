"""Multi-scale structural similarity (Wang, Simoncelli and Bovik, 2003), from scikit-image's single-scale one.

torchmetrics has its own, but that takes over twice as long, and refuses the smallest regions that four scales fit.
"""

import numpy as np
from numpy.typing import NDArray
from skimage.metrics import structural_similarity

_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_WINDOW = 11
# The paper's constant K1.
_LUMINANCE = 0.01
# A constant this large makes the luminance term 1, which leaves contrast and structure.
_NO_LUMINANCE = 1e3


def scales_for(side: int) -> int:
    """Five, or four if the window does not fit the fifth, or else none."""
    for scales in (5, 4):
        if side >= _WINDOW * 2 ** (scales - 1):
            return scales
    return 0


def ms_ssim(predicted: NDArray[np.float32], true: NDArray[np.float32], scales: int) -> float:
    """Both planes are in 0 to 1. Luminance counts at the coarsest scale alone."""
    similarity = 1.0
    for scale, weight in enumerate(_WEIGHTS[:scales], 1):
        constant = _LUMINANCE if scale == scales else _NO_LUMINANCE
        term = structural_similarity(  # type: ignore[no-untyped-call]
            predicted, true, data_range=1, gaussian_weights=True, use_sample_covariance=False, K1=constant
        )
        similarity *= max(float(term), 0) ** weight
        predicted = _halved(predicted)
        true = _halved(true)
    return similarity


def _halved(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    """The means of 2 × 2 pixels. An odd last row or column is dropped."""
    height, width = plane.shape
    even = plane[: height // 2 * 2, : width // 2 * 2]
    rows = even[::2] + even[1::2]
    return np.asarray((rows[:, ::2] + rows[:, 1::2]) / 4, np.float32)
