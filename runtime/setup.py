"""The user's options, checked, and turned into a window layout and a request for a back end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from multivstain.errors import MvsError, check_choice
from multivstain.geometry import Rect, round_up
from multivstain.markers import position_of
from multivstain.runtime.backends import choice
from multivstain.runtime.backends.interface import Request
from multivstain.runtime.graph.prepare import Tail
from multivstain.runtime.model_file import ModelFile
from multivstain.runtime.plan import Layout
from multivstain.runtime.stitch import lanes_give_uint8
from multivstain.slides.output.metadata import FULL_SCALE

_MOST_DEVICES = 16
# In output pixels. Unless context is wide, a larger window saves a CPU less than it costs to check and to hold.
_MOST_CPU_STEP = 1024
# An image is cut into at least this many windows, down to a side in output pixels at which context dominates.
_FEWEST_WINDOWS = 3
_LEAST_STEP = 256


@dataclass(frozen=True)
class Setup:
    layout: Layout
    dtype: np.dtype[Any]
    backend: str
    request: Request
    has_gpu: bool
    tile_is_free: bool

    @classmethod
    def choose(
        cls,
        model: ModelFile,
        *,
        markers: Sequence[str] | str | None = None,
        dtype: str = "uint8",
        backend: str = "auto",
        devices: Sequence[int] | str = (0,),
        tile: int | None = None,
        blend: int | None = None,
    ) -> Setup:
        check_choice("dtype", dtype, list(FULL_SCALE))
        channels = channels_of(model.card.marker_names, markers)
        numbers = _devices(devices)
        card = model.card
        gpus = choice.gpus_for(backend, numbers)
        layout = Layout.choose(card.geometry, tile=tile, blend=blend, fitting=choice.largest_tile(model, gpus))
        layout = replace(layout, has_few_shapes=bool(gpus))
        tail = Tail(channels, lanes_give_uint8(layout, np.dtype(dtype)))
        assert card.reference is not None
        most_side = max(layout.most_side, card.reference.kept + card.geometry.context)
        request = Request(model, tail, most_side, numbers, choice.batch_size(model, gpus))
        free = tile is None and card.geometry.exact
        return cls(layout, np.dtype(dtype), backend, request, has_gpu=bool(gpus), tile_is_free=free)

    def fitted_to(self, extent: Rect, most_cpu_step: int = _MOST_CPU_STEP) -> Setup:
        """On a CPU a small image gets smaller windows, which keep all lanes busy and are quicker to check."""
        step = self.layout.step
        stride = self.layout.stride
        if self.tile_is_free and not self.has_gpu:
            if self.layout.geometry.context <= most_cpu_step // 2:
                step = min(step, round_up(most_cpu_step, stride))
            while extent.area < _FEWEST_WINDOWS * step**2 and step > _LEAST_STEP and step % (2 * stride) == 0:
                step //= 2
        return replace(self, layout=replace(self.layout, step=step))

    def largest_input(self, extent: Rect) -> tuple[int, int]:
        """The height and width of the largest window that the network reads for an output of `extent`."""
        return self.layout.input_of(self.layout.largest_window(extent)).shape


def channels_of(known: Sequence[str], markers: Sequence[str] | str | None) -> tuple[int, ...]:
    """The channels of the named markers, in the order given; all for None."""
    if markers is None:
        return tuple(range(len(known)))
    names = [name.strip() for name in (markers.split(",") if isinstance(markers, str) else markers)]
    channels = {name: position_of(name, known) for name in names if name}
    unknown = [name for name, channel in channels.items() if channel is None]
    if unknown or not channels:
        problem = f"The model has no marker {', '.join(unknown)}" if unknown else "--markers names no marker"
        raise MvsError(f"{problem}.\nChoose from {', '.join(known)}.")
    return tuple(dict.fromkeys(channel for channel in channels.values() if channel is not None))


def _devices(devices: Sequence[int] | str) -> tuple[int, ...]:
    parts = devices.split(",") if isinstance(devices, str) else [str(number) for number in devices]
    if not 0 < len(parts) <= _MOST_DEVICES or not all(re.fullmatch(r"\s*[0-9]{1,4}\s*", part) for part in parts):
        raise MvsError(f"--devices is {devices!r}.\nGive up to {_MOST_DEVICES} GPU numbers, such as 0,1.")
    return tuple(dict.fromkeys(map(int, parts)))
