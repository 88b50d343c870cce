"""Trying another program's graph on generated tissue, since a wrong card gives a plausible stain."""

import logging
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from multivstain.card import Card, Geometry
from multivstain.errors import BackendError, ModelError
from multivstain.export.verify import run_float16, run_float32
from multivstain.markers import nuclear_position
from multivstain.runtime.backends.reference import TOLERANCE
from multivstain.runtime.graph.prepare import typed
from multivstain.slides import synthetic
from multivstain.slides.raster import Rgb

# A card fits if more than this share of the outputs lies near its range.
_LEAST_PLAUSIBLE_SHARE = 0.8
_LEAST_NUCLEAR_R = 0.3
_SECTION_UM = 256
# A network that gives a vector is tried on this many nuclei, and on as many places without one.
_PLACES = 6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """`name` is for messages. `folder` holds the weights that are not in the graph."""

    model: onnx.ModelProto
    name: object
    folder: Path | None

    @staticmethod
    def tissue(height: int, width: int, seed: int = 1) -> Rgb:
        return synthetic.generate_section(width, height, seed=seed).rgb

    def run(self, windows: list[Rgb]) -> list[NDArray[np.float32]]:
        try:
            return run_float32(self.model, windows, self.folder)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            height, width = windows[0].shape[-3:-1]
            raise ModelError(
                f"{self.name} fails on {height} × {width} px: {error}\nGive the size or size_step it needs in the card."
            ) from error

    def keeps_windows_apart(self, geometry: Geometry) -> bool:
        """Whether a window gets the same values in a batch as alone. Many graphs only claim to take batches."""
        side = geometry.reference_side
        window = self.tissue(side, side)
        try:
            together, alone = self.run([np.stack([window // 2, window]), window])
        except ModelError:
            return False
        return len(together) == 2 and bool(np.abs(together[1] - alone).max() <= TOLERANCE / 10)

    def check(self, card: Card, *, leeway: float) -> float | None:
        """Refuse a graph that its card does not fit, and return its largest error in float16, if it has such a form.

        `leeway` is how far outside its range a value may lie, in full scales.
        """
        geometry = card.geometry
        shape = (geometry.fixed_side,) * 2 if geometry.fixed_side else (geometry.stride, 3 * geometry.stride)
        window = self.tissue(*shape)
        first, second = self.run([window, window])
        if first.shape[1:] != tuple((side - geometry.context) // geometry.downscale for side in shape):
            raise ModelError(f"The output of {self.name} does not grow with its input.\nGive its size in the card.")
        plausible_share = (np.abs(first - 0.5) <= 0.5 + leeway).mean()
        if plausible_share <= _LEAST_PLAUSIBLE_SHARE or not np.isfinite(first).all():
            raise ModelError(
                f"On generated tissue {self.name} gives {first.min():.3g} to {first.max():.3g} of its full scale.\n"
                "Correct input_range, mean, std and output_range in the card. For logits, add: activation = 'sigmoid'"
            )
        if np.abs(first - second).max() > TOLERANCE:
            raise ModelError(f"{self.name} gives a different stain each time.\nExport it without dropout or noise.")
        self._check_nuclei(card)
        return self._float16_error(window, first)

    def _float16_error(self, window: Rgb, expected: NDArray[np.float32]) -> float | None:
        try:
            onnx.shape_inference.infer_shapes(typed(self.model, half=True), check_type=True, strict_mode=True)
            return float(np.abs(run_float16(self.model, window, self.folder) - expected).max())
        except BackendError, KeyError, RuntimeError, TypeError, ValueError, onnx.shape_inference.InferenceError:
            return None

    def _check_nuclei(self, card: Card) -> None:
        channel = nuclear_position(card.marker_names)
        if channel is None:
            return
        windows, truths = _windows_with_nuclei(card.geometry)
        predicted = np.ravel([values[channel] for values in self.run(windows)])
        r = np.nan_to_num(np.corrcoef(predicted, np.ravel(truths))[0, 1])
        if r < _LEAST_NUCLEAR_R:
            log.warning(
                "Warning: on generated tissue, %s does not lie on the nuclei (r %.2f). The weights may be untrained, "
                "or the card's colours or pixel size wrong. Compare a real stain with its H&E before you use it.",
                card.marker_names[channel],
                r,
            )


def _windows_with_nuclei(geometry: Geometry) -> tuple[list[Rgb], list[NDArray[np.float32]]]:
    """Windows at the network's pixel size, and for each the share of nucleus in every output pixel."""
    side = geometry.reference_side
    whole = max(2 * side, round(_SECTION_UM / geometry.input_mpp))
    drawn = min(4096, round(whole * geometry.input_mpp / synthetic.MPP))
    section = synthetic.generate_section(drawn, drawn, seed=2)
    rgb = np.asarray(cv2.resize(section.rgb, (whole, whole), interpolation=cv2.INTER_AREA), np.uint8)
    nuclei = cv2.resize(section.nuclei.astype(np.float32), (whole, whole), interpolation=cv2.INTER_AREA)
    kept = side - geometry.context
    pixels = kept // geometry.downscale

    def truth_at(x: int, y: int) -> NDArray[np.float32]:
        inside = nuclei[y + geometry.context_before :, x + geometry.context_before :][:kept, :kept]
        return np.asarray(cv2.resize(inside, (pixels, pixels), interpolation=cv2.INTER_AREA), np.float32)

    tried = np.random.default_rng(0).integers(whole - side, size=(200, 2)).tolist()
    tried.sort(key=lambda corner: float(truth_at(*corner).mean()))
    corners = tried[-1:] if pixels > 1 else tried[:_PLACES] + tried[-_PLACES:]
    return [rgb[y : y + side, x : x + side] for x, y in corners], [truth_at(x, y) for x, y in corners]
