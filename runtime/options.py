"""The options of `mvs-run`, and which of them make a stain another stain."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from multivstain.errors import check_choice
from multivstain.files import PathLike
from multivstain.runtime.model import Model
from multivstain.runtime.setup import Setup, channels_of

if TYPE_CHECKING:
    from multivstain.slides.regions.outline import Outline


@dataclass(frozen=True, kw_only=True)
class Options:
    mpp: float | None = None
    markers: Sequence[str] | str | None = None
    dtype: str = "uint8"
    tissue: str = "auto"
    roi: PathLike | None = None
    backend: str = "auto"
    devices: Sequence[int] | str = (0,)
    decode: str = "auto"
    tile: int | None = None
    blend: int | None = None
    skip_stain_check: bool = False

    def setup(self, model: Model) -> Setup:
        """This checks them."""
        check_choice("tissue", self.tissue, ["auto", "all"])
        check_choice("decode", self.decode, ["auto", "cpu"])
        return Setup.choose(
            model.file,
            markers=self.markers,
            dtype=self.dtype,
            backend=self.backend,
            devices=self.devices,
            tile=self.tile,
            blend=self.blend,
        )

    def digest(self, model: Model, roi: "Outline | None") -> str:
        """Where the work is done is left out: every back end must give the same stain."""
        channels = channels_of(model.markers, self.markers)
        mpp = self.mpp and float(self.mpp)
        asked = mpp, channels, self.dtype, self.tissue, self.tile, self.blend, roi and roi.shape.wkb_hex
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]
