"""Multi-scale structural similarity (Wang, Simoncelli and Bovik, 2003), from scikit-image's single-scale one."""

import math

import numpy as np
from numpy.typing import NDArray
from skimage.metrics import structural_similarity

_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_WINDOW = 11
# A constant this large makes the luminance term 1, which leaves contrast and structure.
_NO_LUMINANCE = 1e3


def scales_for(side: int) -> int:
    """Five, or four if the window does not fit the fifth, or else none."""
    return next((scales for scales in (5, 4) if side >= _WINDOW * 2 ** (scales - 1)), 0)


def ms_ssim(predicted: NDArray[np.float32], true: NDArray[np.float32], scales: int) -> float:
    """Of two planes in 0 to 1."""
    terms = []
    images = np.stack([predicted, true])
    for scale in range(1, scales + 1):
        constant = 0.01 if scale == scales else _NO_LUMINANCE
        terms.append(
            structural_similarity(
                *images, data_range=1, gaussian_weights=True, use_sample_covariance=False, K1=constant
            )  # type: ignore[no-untyped-call]
        )
        even = images[:, : images.shape[1] // 2 * 2, : images.shape[2] // 2 * 2]
        rows = even[:, ::2] + even[:, 1::2]
        images = np.asarray((rows[..., ::2] + rows[..., 1::2]) / 4, np.float32)
    return math.prod(max(float(term), 0) ** weight for term, weight in zip(terms, _WEIGHTS, strict=False))
