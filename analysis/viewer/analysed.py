"""An analysis as the viewer holds it: its cells, typed by whatever gates are set at the moment."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from multivstain.analysis.pictures.marks import cells_in
from multivstain.analysis.pictures.view import View
from multivstain.analysis.slide.folder import Drawing, read_summary
from multivstain.analysis.slide.gating import Gates, gates_from, model_thresholds
from multivstain.slides.output.metadata import Provenance

_BINS = 64
_BINNED_CELLS = 100_000
_CELLS_TO_TRY = 8


class Analysed:
    def __init__(self, folder: Path, stain: Provenance) -> None:
        self.summary = read_summary(folder)
        self.drawing = Drawing(folder)
        self.drawing.check_is_of(stain, folder)
        self.markers = self.summary.markers
        self.centres = self.drawing.array("centres")
        self.means = self.drawing.array("means")
        self._in_outline = self.drawing.array("in_outline")
        self._reading = threading.Lock()
        gates = self.summary.gates
        own = {name: value for name, value in gates.thresholds.items() if name not in gates.given}
        self._fitted = model_thresholds(self.drawing.provenance) | own

    def gates(self, written: dict[str, Any]) -> Gates:
        return gates_from(written, "The gates", self.markers, self._fitted)

    def types(self, gates: Gates, which: Any = slice(None)) -> NDArray[np.int16]:
        return gates.with_tumour(gates.apply(self.means[which], self.markers), self._in_outline[which])

    def large(self, name: str) -> Any:
        """One of the parts that are read when first needed. Two threads must not both read it."""
        with self._reading:
            return getattr(self.drawing if name in ("bodies", "nuclei") else self, name)

    @cached_property
    def grids(self) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """The squares' compartments, and the trust map."""
        return self.drawing.array("squares"), self.drawing.array("unlikeness")

    @cached_property
    def details(self) -> tuple[list[str], list[str], NDArray[np.float32]]:
        """Each cell's id, its given class, and its means over the nucleus."""
        return self.drawing.texts("ids"), self.drawing.texts("classes"), self.drawing.array("of_nuclei")

    def histogram(self, channel: int) -> dict[str, Any]:
        """Of the cells' means, up to a round value above nearly all of them and above the threshold."""
        means = self.means[:: len(self.means) // _BINNED_CELLS + 1, channel]
        threshold = self.summary.gates.thresholds.get(self.markers[channel], 0)
        wanted = max(np.quantile(means, 0.999) if len(means) else 1, 1.5 * threshold)
        most = next((end for end in (0.05, 0.1, 0.2, 0.3, 0.5, 0.7) if end > wanted), 1)
        return {"most": most, "counts": np.histogram(means.clip(max=most), _BINS, (0, most))[0].tolist()}

    def cell_at(self, x_um: float, y_um: float, gates: Gates) -> dict[str, Any] | None:
        near = cells_in(View(x_um, y_um, 1, 0, 0), self.centres)
        near = near[np.argsort(np.hypot(*(self.centres[near] - (x_um, y_um)).T))[:_CELLS_TO_TRY]]
        if not len(near):
            return None
        bodies = self.large("bodies")[near]
        holding: Sequence[int] = np.flatnonzero(shapely.intersects_xy(bodies.polygons(), x_um, y_um)).tolist()
        if not holding:
            return None
        cell = near[holding[0]]
        ids, classes, of_nuclei = self.large("details")
        return {
            "id": ids[cell],
            "type": gates.types[self.types(gates, [cell])[0]],
            "given_class": classes[cell],
            "area_um2": float(bodies.areas()[holding[0]]),
            "means": self.means[cell].tolist(),
            "of_nucleus": of_nuclei[cell].tolist(),
        }
