"""The interface of an inference back end."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from multivstain.slides.raster import Rgb


class Lane(Protocol):
    """Runs one window at a time. Several lanes of a back end run side by side."""

    def prepare(self, shape: tuple[int, int]) -> None:
        """Most windows will have this height and width. No lane is running during the call."""

    def run(self, window: Rgb, out: NDArray[Any]) -> float:
        """Stain height × width × 3 into markers × h × w, and return the checksum. Both are contiguous."""


class Backend(Protocol):
    """Failures are raised as BackendError."""

    @property
    def name(self) -> str: ...

    @property
    def lanes(self) -> Sequence[Lane]: ...

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        """Memory for windows and results, of the kind that the lanes copy fastest."""
