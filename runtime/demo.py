"""The demonstration: a generated slide, stained by the bundled model."""

import logging
from dataclasses import dataclass
from pathlib import Path

from multivstain.files import check_replaceable, written_whole
from multivstain.runtime.model import load_model
from multivstain.runtime.preview import write_preview
from multivstain.runtime.staining import Summary, stain
from multivstain.slides.output.reader import open_stained
from multivstain.slides.slide import Slide
from multivstain.slides.synthetic import generate_section, write_slide

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demo:
    stain: Summary
    preview: Path


def run_demo(folder: Path, *, overwrite: bool = False) -> Demo:
    slide = folder / "slide.tiff"
    output = folder / "stain.ome.tif"
    preview = folder / "preview.png"
    for path in (slide, output, preview):
        check_replaceable(path, overwrite=overwrite)
    with written_whole(slide, overwrite=overwrite) as partial:
        write_slide(partial, generate_section(4800, 3600, glass=True).rgb)
    model = load_model("demo")
    log.info("%s", model.card.describe())
    summary = stain(slide, model, output, overwrite=overwrite, progress=True)
    with (
        written_whole(preview, overwrite=overwrite) as partial,
        Slide(slide) as he,
        open_stained(output) as stained,
    ):
        write_preview(partial, he, stained)
    return Demo(summary, preview)
