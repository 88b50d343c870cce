"""The options of `mvs-run`, and which of them make a stain another stain."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from multivstain.errors import check_choice
from multivstain.files import PathLike
from multivstain.runtime.model import Model
from multivstain.runtime.setup import Setup, channels_of

if TYPE_CHECKING:
    from multivstain.slides.regions.outline import Outline


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a stain, with their defaults. `stain` and `stain_cohort` make one, and pass it on whole."""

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
        """Check the options, and turn them into a window layout and a request for a back end."""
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

    def for_provenance(self, setup: Setup) -> dict[str, Any]:
        """The options as a stain records them: with the tile and blend that were used, and with no file's name."""
        layout = setup.layout
        return {
            "mpp": None if self.mpp is None else float(self.mpp),
            "dtype": self.dtype,
            "tissue": self.tissue,
            "roi": self.roi is not None,
            "decode": self.decode,
            "tile": int(layout.step * layout.geometry.downscale),
            "blend": int(layout.overlap * layout.geometry.downscale),
            "skip_stain_check": bool(self.skip_stain_check),
        }

    def digest(self, model: Model, roi: Outline | None) -> str:
        """A hash of the options that change the pixels. Stains store it, so its recipe must not change.

        Where the work is done is left out: every back end must give the same stain.
        """
        channels = channels_of(model.markers, self.markers)
        mpp = self.mpp and float(self.mpp)
        outline = roi and roi.shape.wkb_hex
        asked = mpp, channels, self.dtype, self.tissue, self.tile, self.blend, outline
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options` as keywords, for editors and type checkers, which cannot derive them from a dataclass."""

    mpp: float | None
    markers: Sequence[str] | str | None
    dtype: str
    tissue: str
    roi: PathLike | None
    backend: str
    devices: Sequence[int] | str
    decode: str
    tile: int | None
    blend: int | None
    skip_stain_check: bool
