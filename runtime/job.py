"""What is to be stained: an image, the blocks of its output, and the windows of each."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multivstain.errors import ModelError
from multivstain.geometry import Rect
from multivstain.runtime.backends.runner import Runner
from multivstain.runtime.plan import Block, Layout
from multivstain.runtime.window_reader import Reader
from multivstain.slides.output.mask import Mask
from multivstain.workers import Spread

Store = Callable[[Rect, NDArray[Any], Spread], None]

# An endless wait would hold back Ctrl-C on Windows.
POLL_S = 0.1


@dataclass(frozen=True)
class Job:
    """`reader` gives the model's input pixel size; `mask` covers the output."""

    reader: Reader
    mask: Mask
    layout: Layout
    blocks: Sequence[Block]
    dtype: np.dtype[Any]

    def windows(self) -> Iterator[Rect]:
        """In output pixels, without their context."""
        return (window for block in self.blocks for window in block.windows)

    def inputs(self) -> Iterator[Rect]:
        """What the network reads for each window, in input pixels."""
        return map(self.layout.input_of, self.windows())


def check_finite(checksum: float, window: Rect, runner: Runner) -> None:
    if not math.isfinite(checksum):
        raise ModelError(
            f"The network gave NaN or infinity near output pixel ({window.left}, {window.top}) on back end "
            f"{runner.backend.name}.\nTry --backend cpu; if that fails too, retrain the model."
        )
