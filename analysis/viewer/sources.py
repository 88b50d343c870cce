"""What the user asked to see: one slide, or the slides of a cohort."""

from dataclasses import dataclass
from pathlib import Path

from multivstain.analysis.cohort.listing import SLIDES, TABLE_NOTE, listed_slides, noted_table
from multivstain.analysis.slide.folder import SUMMARY
from multivstain.errors import MvsError
from multivstain.files import bare_name
from multivstain.runtime.cohort.summary import SUMMARY as RUN_SUMMARY
from multivstain.tables import TABLE_SUFFIXES

_REVIEW = "review"


@dataclass(frozen=True)
class Source:
    """`review` is the folder for what the user draws and sets."""

    name: str
    stain: Path
    he: Path
    analysis: Path | None
    review: Path


def sources_of(given: Path, he: Path | None, analysis: Path | None, out: Path | None) -> list[Source]:
    """`given` is a stain, a table of stains, or a folder that `mvs-analyze` or `mvs-run` made of many slides."""
    if not (given.is_dir() or given.suffix.lower() in TABLE_SUFFIXES):
        if he is None:
            raise MvsError(f"The stain is shown beside its H&E.\nPass the slide that {given} was made from with --he.")
        return [_source(bare_name(given), given, he, analysis, out)]
    if he:
        raise MvsError("A cohort's slides are a column of its table.\nLeave out --he.")
    table = given
    if given.is_dir():
        is_analysed = (given / TABLE_NOTE).is_file()
        table = noted_table(given) if is_analysed else given / RUN_SUMMARY
        analysis = analysis or (given if is_analysed else None)
        if not table.is_file():
            raise MvsError(
                f"{given} is no cohort's folder, or its table has moved.\n"
                f"Give a stain with --he, or a table of stains, and add: --analysis {given}"
            )
    if analysis and not (analysis / SLIDES).is_dir():
        raise MvsError(f"{analysis} is no cohort's folder.\nGive the folder that mvs-analyze made of that table.")
    sources = []
    for name, row in listed_slides(table).items():
        own = analysis / SLIDES / name if analysis and (analysis / SLIDES / name / SUMMARY).is_file() else None
        sources.append(_source(name, row.path("stain"), row.path("he"), own, out and out / name))
    return sources


def _source(name: str, stain: Path, he: Path, analysis: Path | None, out: Path | None) -> Source:
    usual = analysis / _REVIEW if analysis else stain.with_name(f"{bare_name(stain)}-{_REVIEW}")
    return Source(name, stain, he, analysis, out or usual)
