"""All that a run learns from and is judged by: real pairs, a teacher's stains, or both."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from multivstain.card import Appearance, Card, Colour, Marker
from multivstain.errors import MvsError
from multivstain.files import file_digest
from multivstain.markers import position_of
from multivstain.pairs import Pair
from multivstain.runtime.cohort.listing import Entry
from multivstain.runtime.model import Model
from multivstain.slides.checks.trust import features_of_region, fit_appearance
from multivstain.slides.pair_images import fit_markers
from multivstain.train.data.cache import Example, store_examples
from multivstain.train.data.teaching import Lessons, Teaching
from multivstain.train.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examples:
    """`validation` is real. `held` is a teacher's, and is not learnt from."""

    training: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    held: list[Example] = field(default_factory=list)

    def of_marker(self, index: int) -> Examples:
        return Examples(
            training=[example.of_marker(index) for example in self.training],
            validation=[example.of_marker(index) for example in self.validation],
            held=[example.of_marker(index) for example in self.held],
        )


@dataclass(frozen=True)
class Data:
    """`digest` changes with any of it. `appearance` is of the H&E that had real protein images."""

    markers: tuple[Marker, ...]
    colour: Colour
    appearance: Appearance | None
    examples: Examples = field(default_factory=Examples)
    digest: str = ""
    patients: int = 0
    pair_hashes: tuple[str, ...] = ()
    slide_hashes: tuple[str, ...] = ()
    scanners: tuple[str, ...] = ()


def read_real(training: Sequence[Pair], validation: Sequence[Pair], settings: Settings, folder: Path) -> Data:
    markers = fit_markers(training)
    colour = training[0].colour
    mpp = settings.input_mpp
    log.info("Reading %d pairs to train on, and %d to validate on.", len(training), len(validation))
    identities = [_identities(training), _identities(validation)]
    examples = store_examples(training, markers, folder / "train", mpp)
    return Data(
        markers=markers,
        colour=colour,
        appearance=fit_appearance(features_of_region(example.he, mpp) for example in examples),
        examples=Examples(examples, store_examples(validation, markers, folder / "valid", mpp)),
        digest=_digest(identities if colour == "raw" else (identities, colour)),
        patients=len({pair.patient for pair in training}),
        pair_hashes=tuple(pair_hash for pair_hash, _, _ in identities[0]),
        scanners=tuple(sorted({pair.text("he_scanner") for pair in training} - {""})),
    )


def _identities(pairs: Sequence[Pair]) -> list[tuple[str, str, float | None]]:
    """What must be unchanged for a run to go on."""
    return [(pair.hash, file_digest(pair.protein), pair.he_mpp) for pair in pairs]


def with_lessons(
    real: Data | None, teacher: Model, slides: Sequence[Entry], settings: Settings, folder: Path, *, progress: bool
) -> Data:
    """Without real pairs, the pupil takes the teacher's markers and scales."""
    card = teacher.card
    data = real or Data(card.markers, card.colour, card.appearance)
    _check_can_teach(teacher, data)
    teaching = Teaching(teacher, data.markers, settings.input_mpp)
    if real and not _is_on_the_scale_of(real, card):
        teaching = teaching.fitted_to(real.examples.training)
    lessons = teaching.lessons(slides, folder / "taught", most_mm2=settings.teacher_mm2, progress=progress)
    areas = [example.area for example in lessons.training]
    return replace(
        data,
        examples=_joined(data.examples, lessons, settings.taught_share),
        digest=_digest((data.digest, teacher.hash, lessons.slide_hashes, areas)),
        slide_hashes=lessons.slide_hashes,
    )


def _is_on_the_scale_of(real: Data, teacher: Card) -> bool:
    """A teacher that learnt these very markers from some of these pairs is already as bright as they are."""
    has_the_markers = set(real.markers) <= set(teacher.markers)
    shares_pairs = not set(real.pair_hashes).isdisjoint(teacher.training.pair_hashes)
    return has_the_markers and shares_pairs


def _check_can_teach(teacher: Model, data: Data) -> None:
    if missing := [marker.name for marker in data.markers if position_of(marker.name, teacher.markers) is None]:
        raise MvsError(
            f"The teacher has no marker {', '.join(missing)}; it has {', '.join(teacher.markers)}.\n"
            "Give pairs with its markers alone, or leave the pairs out."
        )
    if teacher.card.colour != data.colour:
        raise MvsError(
            f"The teacher takes {teacher.card.colour} colours, and the H&E of the pairs is {data.colour}.\n"
            f"Prepare the pairs with --colour {teacher.card.colour}."
        )


def _joined(real: Examples, lessons: Lessons, taught_share: float) -> Examples:
    def with_share(examples: Sequence[Example], share: float) -> list[Example]:
        total = sum(example.area * example.weight for example in examples)
        return [replace(example, weight=example.weight * share / total) for example in examples]

    training = with_share(real.training, 1 - taught_share) + with_share(lessons.training, taught_share)
    return Examples(training, real.validation, lessons.held)


def _digest(known: object) -> str:
    return hashlib.sha256(repr(known).encode()).hexdigest()
