"""Opening the slide and the model that belong to a stain."""

from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from multivstain.errors import MvsError
from multivstain.files import PathLike
from multivstain.slides.output.metadata import Provenance
from multivstain.slides.slide import Slide

if TYPE_CHECKING:
    from multivstain.runtime.model import Model


def open_he_of(provenance: Provenance, stain: PathLike, he: PathLike) -> Slide:
    """As it was read for staining. Any other slide is refused."""
    slide = Slide(Path(he), mpp=provenance.options.get("mpp"), colour=provenance.colour)
    try:
        if not any(slide.fingerprint(file) == provenance.source_fingerprint for file in slide.files):
            raise MvsError(f"{stain} was not made from {he}.\nGive the very file that mvs-run stained.")
        if not provenance.is_of(slide.bounds):
            raise MvsError(f"{stain} shows another part of {he} than QuPath does.\nStain the slide again.")
    except BaseException:
        slide.close()
        raise
    return slide


def with_figures_of(model: PathLike | Model | None, provenance: Provenance, stain: PathLike) -> Provenance:
    """The stain's provenance, with the figures that its model's card has now."""
    if model is None:
        return provenance
    from multivstain.runtime.model import load_model

    loaded = load_model(model)
    if loaded.hash != provenance.model_hash:
        raise MvsError(f"{stain} was not made by {loaded.path}.\nGive that model, or leave out --model.")
    card = loaded.card
    figures = {"validation": card.validation, "appearance": card.appearance, "model_note": card.statement}
    return msgspec.structs.replace(provenance, **figures)
