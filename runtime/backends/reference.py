"""Proving that a lane computes what the model's card says, before it touches a slide."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from multivstain.errors import BackendError
from multivstain.runtime.backends.interface import Backend, Lane, Request
from multivstain.slides.raster import Rgb

TOLERANCE = 1 / 255


def reference_window(tile: bytes, side: int, shape: tuple[int, int]) -> Rgb:
    """The tile, repeated to a window of `shape`."""
    pixels = np.frombuffer(tile, np.uint8).reshape(side, side, 3)
    return np.tile(pixels, (shape[0] // side, shape[1] // side, 1))


def check_lanes(backend: Backend, request: Request, shape: tuple[int, int]) -> None:
    """Prepare every lane for windows of `shape`, and check its answer to one.

    With exact context a repeated input gives a repeated output, so the reference serves any shape.
    Without, it serves only the window it was made for.
    """
    card = request.model.card
    tail = request.tail
    geometry = card.geometry
    reference = card.reference
    assert reference is not None
    if not geometry.exact:
        shape = (reference.kept + geometry.context,) * 2
    side = reference.kept // geometry.downscale
    all_markers = np.frombuffer(reference.output, "<f4").reshape(-1, side, side)
    expected = all_markers[list(tail.channels)].clip(0, 1)
    rows, columns = ((length - geometry.context) // reference.kept for length in shape)
    batch = (request.batch,) if request.batch > 1 else ()
    window = np.tile(reference_window(reference.tile, geometry.reference_side, shape), (*batch, 1, 1, 1))
    full_scale = 255 if tail.uint8 else 1
    rounding = 0.5 / 255 if tail.uint8 else 0

    def check(lane: Lane) -> None:
        out = np.zeros((*batch, len(expected), rows * side, columns * side), tail.dtype)
        checksum = lane.run(window, out)
        repeats = out.reshape(-1, len(expected), rows, side, columns, side)
        # The worst repeat of each pixel is its lowest or its highest, which spares a float copy of the whole window.
        lowest = repeats.min(axis=2).min(axis=3)
        highest = repeats.max(axis=2).max(axis=3)
        extremes = np.array([lowest, highest], np.float32)
        error = np.abs(extremes / full_scale - expected).max() if np.isfinite(checksum) else np.nan
        if not error <= TOLERANCE + rounding:
            raise BackendError(
                f"Back end {backend.name} does not reproduce the model's reference: "
                f"it is off by {255 * error:.1f} of 255.\n"
                "The model file is damaged, or the back end is broken. Copy or export the model again, "
                "or choose another --backend."
            )

    for lane in backend.lanes:
        lane.prepare((*batch, *shape))
    # Side by side, as they will work.
    with ThreadPoolExecutor(len(backend.lanes), "mvs-check") as pool:
        list(pool.map(check, backend.lanes))
