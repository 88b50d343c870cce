"""The model card: what a checkpoint or an ONNX file says about itself."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from multivstain.errors import ModelError, MvsError
from multivstain.limits import MOST_MARKERS

FORMAT = 5

Positive = Annotated[float, Meta(gt=0)]
Pixels = Annotated[int, Meta(ge=0)]
# The H&E's values as they are stored, or brought to sRGB by its embedded ICC profile.
Colour = Literal["raw", "srgb"]
Unit = Literal["counts", "intensity", "probability"]

IMPORTED_FROM = "imported_from"
# Among a card's figures: the cell mean above which a virtual and a real cell is positive.
THRESHOLD = "threshold"
REAL_THRESHOLD = "real_threshold"
# This is 1 for each marker whose thresholds were fitted on cells' outlines. The others' were fitted on discs of 10 µm.
ON_OUTLINES = "thresholds_on_outlines"

# The metrics that a card's description shows, in this order.
_METRIC_TITLES = {
    "pearson": "Pearson r",
    "pearson_median": "median r within a region",
    "colour_pearson": "r of colour alone",
    "cell_auc": "per-cell AUC",
    "density_r": "r of cell densities",
    "lab_shift": "shift under other labs' colours",
}


class Arcsinh(Struct, frozen=True):
    """The training split's statistics. Counts were cut at `clip`; the other four are of arcsinh(counts / cofactor)."""

    cofactor: Positive
    clip: float
    mean: float
    std: float
    least: float
    most: float


class Marker(Struct, frozen=True):
    """One output channel. A network value of 1 stands for `full_scale` in `unit`.

    Values from 0 to 1 are proportional to that unit, unless they run from `arcsinh.least` to `arcsinh.most`.
    The unit is "intensity" where the training images came already scaled, and so held no counts. It is "probability"
    where the network says how likely the marker is to be there, and not how much of it is.
    """

    name: Annotated[str, Meta(min_length=1)]
    colour: Annotated[str, Meta(pattern="^#[0-9A-F]{6}$")]
    full_scale: Positive
    unit: Unit
    arcsinh: Arcsinh | None = None

    @property
    def is_blank(self) -> bool:
        """Whether it had no signal in the training split."""
        return self.arcsinh is not None and not self.arcsinh.std

    def to_counts(self, values: NDArray[Any]) -> NDArray[Any]:
        """From 0 to 1 back to the training data's unit."""
        if (arcsinh := self.arcsinh) is None:
            return np.asarray(values * self.full_scale)
        return np.asarray(arcsinh.cofactor * np.sinh(arcsinh.least + values * (arcsinh.most - arcsinh.least)))

    def from_counts(self, counts: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `to_counts`."""
        if (arcsinh := self.arcsinh) is None:
            return np.asarray(counts / self.full_scale)
        return np.asarray((np.arcsinh(counts / arcsinh.cofactor) - arcsinh.least) / (arcsinh.most - arcsinh.least))

    def formula(self, full: int) -> str:
        """`to_counts` as text, for pixels whose value `full` is a network value of 1."""
        if (arcsinh := self.arcsinh) is None:
            return f"{self.unit} = pixel * {self.full_scale:.9g} / {full}"
        span = arcsinh.most - arcsinh.least
        return f"{self.unit} = {arcsinh.cofactor:.9g} * sinh({arcsinh.least:.9g} + pixel * {span:.9g} / {full})"


class Geometry(Struct, frozen=True):
    """How the network's input relates to its output. Lengths are in input pixels.

    A window starts on the `stride` grid, and loses `context_before` at its top and left and `context_after`
    at its bottom and right. With `exact` context, what remains equals one pass over the whole image.
    A network with a `fixed_side` takes square windows of that size alone, their context included.
    """

    input_mpp: Positive
    output_mpp: Positive
    native_mpp: tuple[Positive, Positive]
    stride: Annotated[int, Meta(gt=0)]
    context_before: Pixels
    context_after: Pixels
    exact: bool
    fixed_side: Annotated[int, Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        if self.downscale < 1 or self.stride % self.downscale:
            raise ValueError("the stride is not a whole number of output pixels")

    @property
    def downscale(self) -> int:
        """Input pixels along one output pixel."""
        return round(self.output_mpp / self.input_mpp)

    @property
    def context(self) -> int:
        return self.context_before + self.context_after

    @property
    def least_side(self) -> int:
        """Of a window, without its context."""
        return self.fixed_side - self.context if self.fixed_side else self.stride

    @property
    def reference_side(self) -> int:
        """Of the tile that fills the reference window."""
        return self.fixed_side or self.stride

    def takes(self, mpp: float) -> bool:
        """Whether pixels of this size go into the network without resampling."""
        return self.native_mpp[0] <= mpp <= self.native_mpp[1]

    def output_mpp_for(self, mpp: float) -> float:
        """An image is taken as it is, or halved, if that gives a size that the network takes."""
        for input_mpp in (mpp, 2 * mpp):
            if self.takes(input_mpp):
                return input_mpp * self.downscale
        return self.output_mpp


class Training(Struct, frozen=True):
    """How and on what the model was trained. Pairs are known by a hash of their H&E file, never by name."""

    settings: dict[str, Any]
    step: int
    patients: int
    pair_hashes: tuple[str, ...]
    # Empty where the pairs did not say.
    scanners: tuple[str, ...] = ()
    # The fingerprints of the slides that a teacher stained for it.
    slide_hashes: tuple[str, ...] = ()


class Teacher(Struct, frozen=True):
    """The model that this one learnt from, by its file's name, its hash and its note.

    `agreement` is each marker's Pearson r between the two, on tissue that the pupil did not learn from.
    """

    name: str
    hash: str
    note: str
    agreement: dict[str, float]

    def describe(self) -> str:
        figures = ", ".join(f"{marker} {r:.2f}" for marker, r in self.agreement.items())
        return f"It is a pupil of {self.name} ({self.hash[:12]}), and follows it with a Pearson r of {figures}."


class Appearance(Struct, frozen=True):
    """How the training H&E looked: a square is like it where |(features − mean) · whitening| is at most 1."""

    mean: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]


class Reference(Struct, frozen=True):
    """A generated uint8 RGB square, and the network's answer to a window filled with it.

    `output` is little-endian float32, markers × side × side, for a window that keeps `kept` input pixels.
    """

    tile: bytes
    kept: Annotated[int, Meta(gt=0)]
    output: bytes


class Card(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    markers: Annotated[tuple[Marker, ...], Meta(min_length=1)]
    geometry: Geometry
    note: str
    training: Training
    # Metric, then marker.
    validation: dict[str, dict[str, float]]
    colour: Colour = "raw"
    appearance: Appearance | None = None
    teacher: Teacher | None = None
    # The publisher's, of an imported model or of the one that this has learnt from.
    licence: str = ""
    citation: str = ""
    # Export fills in these two.
    float16_safe: bool = False
    reference: Reference | None = None

    def __post_init__(self) -> None:
        check_marker_count(len(self.markers), "The model")

    @property
    def marker_names(self) -> list[str]:
        return [marker.name for marker in self.markers]

    @property
    def statement(self) -> str:
        """The note, with all else that must travel with the model's stains."""
        parts = [self.note]
        if IMPORTED_FROM in self.training.settings and not self.validation:
            parts.append("This model is not validated here: mvs-eval has stored no figures for it.")
        if are_probabilities(self.markers):
            parts.append("Each value is the probability that the marker is positive, and not its amount.")
        if self.licence:
            parts.append(f"Licence: {self.licence.rstrip('.')}.")
        if self.citation:
            parts.append(f"Cite: {self.citation.rstrip('.')}.")
        return " ".join(filter(None, parts))

    def at_step(self, step: int, pearson: dict[str, float], agreement: dict[str, float]) -> Card:
        """With what training has measured there: against real pairs, and against the teacher."""
        return replace(
            self,
            training=replace(self.training, step=step),
            validation={"pearson": pearson} if pearson else {},
            teacher=self.teacher and replace(self.teacher, agreement=agreement),
        )

    def describe(self) -> str:
        """The note, and how far each marker can be trusted, in a few lines."""
        leaks = {metric: metric.replace("_", " ") for metric in self.validation if metric.startswith("leak_in_")}
        titles = _METRIC_TITLES | leaks
        lines = []
        for marker in self.marker_names:
            known = {title: self.validation.get(metric, {}).get(marker) for metric, title in titles.items()}
            figures = ", ".join(f"{title} {value:.2f}" for title, value in known.items() if value is not None)
            lines.append(f"  {marker}: {figures or 'never validated'}")
        origin = [self.statement, self.teacher.describe()] if self.teacher else [self.statement]
        if not self.validation and IMPORTED_FROM in self.training.settings:
            return "\n".join(origin)
        return "\n".join([*origin, "On held-out data, as the model's card records:", *lines]).strip()

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def are_probabilities(markers: Sequence[Marker]) -> bool:
    return any(marker.unit == "probability" for marker in markers)


def check_marker_count(count: int, source: object) -> None:
    if count > MOST_MARKERS:
        raise MvsError(f"{source} has {count:,} markers; the limit is {MOST_MARKERS}.\nKeep those that you need.")


class _Versioned(Struct):
    format: int


def parse_card(text: str, *, source: str) -> Card:
    """Read the card that was found in the file `source`."""
    try:
        version = msgspec.json.decode(text, type=_Versioned).format
        if version > FORMAT:
            raise ModelError(
                f"{source} comes from a newer release (card format {version}; this one reads {FORMAT}).\n"
                "Upgrade multi-v-stain."
            )
        # Each format only added fields, and their defaults say what the earlier ones meant.
        return replace(msgspec.json.decode(text, type=Card), format=FORMAT)
    except msgspec.DecodeError as error:
        raise ModelError(f"{source} has a damaged model card: {error}.\nCopy or export it again.") from error
