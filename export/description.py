"""What a user's card says of another program's network, and the windows and pixels that follow from it."""

import logging
import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from multivstain.card import Card, Geometry, Positive
from multivstain.errors import ModelError
from multivstain.geometry import round_up
from multivstain.toml import as_struct
from multivstain.train.networks.imported import imported_card

EXAMPLE = """\
markers = ["CD3", "CD20"]
input_mpp = 0.5
input_range = [-1, 1]   # what the network takes for black and for white
output_range = [-1, 1]  # what it gives for none and for full scale"""

USUAL_MPP = 1.0

# Enough for eight halvings.
_STRIDE = 256
_MOST_FIXED_SIDE = 4096
_MOST_POOLED = 64
_NATIVE_TOLERANCE = 0.02

Side = Annotated[int, Meta(gt=0, le=_MOST_FIXED_SIDE)]

log = logging.getLogger(__name__)


class Description(msgspec.Struct, forbid_unknown_fields=True):
    """The two ranges have no default: a wrong one gives a plausible, wrong stain.

    `output_mpp` is the network's own pixel size, and `stain_mpp` the one that is wanted.
    """

    markers: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
    input_mpp: Positive
    input_range: tuple[float, float]
    output_range: tuple[float, float] | None = None
    activation: Literal["none", "sigmoid"] = "none"
    vector: bool = False
    background: list[str] = []
    output_mpp: Positive | None = None
    stain_mpp: Annotated[float, Meta(gt=0, le=1000)] | None = None
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[Positive, Positive, Positive] = (1, 1, 1)
    channel_order: Literal["rgb", "bgr"] = "rgb"
    size: Side | None = None
    enlarged_to: Side | None = None
    size_step: Annotated[int, Meta(gt=0, le=1024)] = _STRIDE
    output: str | None = None
    note: str = "Another program's model."
    licence: str = ""
    citation: str = ""

    def __post_init__(self) -> None:
        names = {name.casefold() for name in self.markers}
        if len(names) < len(self.markers):
            raise ValueError("two markers have one name")
        if not {name.casefold() for name in self.background} < names:
            raise ValueError("background must name some of the markers, and not all")
        if (self.output_range is None) != (self.activation == "sigmoid"):
            raise ValueError("give either output_range or activation = 'sigmoid'")
        if any(ends and ends[0] == ends[1] for ends in (self.input_range, self.output_range)):
            raise ValueError("a range has no width")
        if self.enlarged_to and not (self.size and self.size <= self.enlarged_to):
            raise ValueError("enlarged_to needs a size that is no larger")

    @property
    def kept_channels(self) -> list[int]:
        background = {name.casefold() for name in self.background}
        return [channel for channel, name in enumerate(self.markers) if name.casefold() not in background]

    def own_downscale(self, side: int | None) -> int:
        """Input pixels along one of the network's own. Unless the card says otherwise, a vector is a whole window's."""
        if self.output_mpp is None:
            return side if self.vector and side else 1
        downscale = round(self.output_mpp / self.input_mpp)
        is_whole = math.isclose(downscale * self.input_mpp, self.output_mpp, rel_tol=1e-3)
        if not is_whole or downscale not in _possible_downscales(side, 1, self.vector):
            raise ModelError("In the card, an output pixel is no whole number of input pixels.\nCorrect output_mpp.")
        return downscale

    def geometry(self, graphs_side: int | None, usual_mpp: float | None) -> Geometry:
        """`graphs_side` is the one that the graph insists on. `usual_mpp` holds where the card has no `stain_mpp`."""
        side = self.size or graphs_side
        if graphs_side not in (None, self.enlarged_to or side) or (side or 0) > _MOST_FIXED_SIDE:
            raise ModelError(
                f"The card gives the size {side}, which the graph or the limit of {_MOST_FIXED_SIDE} rules out.\n"
                "Leave size out, or export the model again."
            )
        if self.vector and not side:
            raise ModelError("A network that gives a vector takes windows of one size.\nGive that size in the card.")
        downscale = self._stains_downscale(side, usual_mpp)
        context = (side - downscale) // 2 if self.vector and side else 0
        return Geometry(
            input_mpp=self.input_mpp,
            output_mpp=round(downscale * self.input_mpp, 9),
            native_mpp=(self.input_mpp * (1 - _NATIVE_TOLERANCE), self.input_mpp * (1 + _NATIVE_TOLERANCE)),
            stride=downscale if side else round_up(_STRIDE, math.lcm(self.size_step, downscale)),
            context_before=context,
            context_after=context,
            exact=False,
            fixed_side=side,
        )

    def _stains_downscale(self, side: int | None, usual_mpp: float | None) -> int:
        own = self.own_downscale(side)
        own_mpp = own * self.input_mpp
        if self.stain_mpp and self.stain_mpp < own_mpp * (1 - _NATIVE_TOLERANCE):
            raise ModelError(f"This network's own pixels are {own_mpp:g} µm wide.\nAsk for that size, or a larger one.")
        wanted = (self.stain_mpp or usual_mpp or own_mpp) / self.input_mpp
        downscale = min(_possible_downscales(side, own, self.vector), key=lambda each: abs(math.log(each / wanted)))
        if self.stain_mpp and not math.isclose(downscale, wanted, rel_tol=1e-3):
            log.info("The stain's pixels will be %g µm, the nearest size that fits.", downscale * self.input_mpp)
        return downscale

    def card(self, geometry: Geometry, origin: str) -> Card:
        names = [self.markers[channel] for channel in self.kept_channels]
        unit: Any = "probability" if self.activation == "sigmoid" else "intensity"
        card = imported_card(names, geometry, origin=origin, note=self.note, unit=unit)
        return msgspec.structs.replace(card, licence=self.licence, citation=self.citation)


def described(values: dict[str, Any], source: object) -> Description:
    words = {key: values[key].lower() for key in ("activation", "channel_order") if isinstance(values.get(key), str)}
    spelt = {"licence" if key == "license" else key: value for key, value in (values | words).items()}
    return as_struct(spelt, Description, source=str(source))


def _possible_downscales(side: int | None, least: int, is_vector: bool) -> list[int]:
    """A vector's pixel lies in the middle of its window. Other pixels fill the window."""
    if is_vector and side:
        return [each for each in range(least, side + 1) if not (side - each) % 2]
    return [each for each in range(least, (side or least * _MOST_POOLED) + 1, least) if not (side or 0) % each]
