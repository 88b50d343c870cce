"""One slide of a cohort: staining it unless that is done, and turning whatever happens into a result."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from multivstain.errors import BusyError, ImmunostainError, SlideError, in_words, printable
from multivstain.locks import claimed
from multivstain.runtime.cohort.listing import Entry
from multivstain.runtime.model import Model
from multivstain.runtime.options import Options
from multivstain.runtime.staining import Staining, Summary
from multivstain.slides.output.metadata import Metadata
from multivstain.slides.slide import Slide

State = Literal["stained", "skipped", "stale", "passed over", "failed", "busy"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """How one slide fared. It has a `summary` if it has a sound stain, whether new or skipped.

    `scanner_in_training` is None where the slide or the model's card does not tell.
    """

    slide: Path
    output: Path
    state: State
    reason: str = ""
    seconds: float = 0
    scanner: str = ""
    scanner_in_training: bool | None = None
    summary: Summary | None = None


@dataclass(frozen=True)
class Task:
    """One slide to stain. `overwrite` replaces a stale output, and `again` a finished one too."""

    key: str
    entry: Entry
    output: Path
    options: Options
    overwrite: bool
    again: bool = False

    def absolute(self) -> Task:
        """The same task with absolute paths, for a process in another folder."""
        roi = self.entry.roi and self.entry.roi.absolute()
        entry = replace(self.entry, slide=self.entry.slide.absolute(), roi=roi)
        return replace(self, entry=entry, output=self.output.absolute())

    def failed(self, reason: str) -> Result:
        return Result(self.entry.slide, self.output, "failed", printable(reason))

    def run(self, model: Model, *, wait: bool, progress: bool = False) -> Result:
        """Unless told to `wait`, a slide that another run holds comes back as busy."""
        started = time.perf_counter()
        result = self.failed(self.entry.problem)
        if self.entry.problem:
            return result
        try:
            options = replace(self.options, mpp=self.entry.pixel_size(), roi=self.entry.roi)
            with Slide(self.entry.slide, mpp=options.mpp, colour=model.card.colour) as slide:
                seen = _was_in_training(slide.scanner, model)
                result = replace(result, scanner=slide.scanner, scanner_in_training=seen)
                with claimed(self.output, wait=wait):
                    result = self._unless_done(Staining(slide, model, options), slide, result, progress=progress)
        except BusyError:
            return replace(result, state="busy")
        except ImmunostainError as error:
            result = replace(result, state="passed over", reason=printable(error))
        except Exception as error:  # Not even a fault of ours may cost the other slides.
            log.debug("%s failed.", self.entry.slide, exc_info=True)
            result = replace(result, reason=in_words(error, self.entry.slide))
        return replace(result, seconds=time.perf_counter() - started)

    def _unless_done(self, staining: Staining, slide: Slide, result: Result, *, progress: bool) -> Result:
        is_input = self.output.exists() and any(map(self.output.samefile, slide.files))
        if self.output.is_file() and not self.again and not is_input:
            change: str | None = "it is damaged, or is no stain of this release"
            if metadata := _metadata_of(self.output):
                change = staining.change_since(metadata.provenance)
                if not change:
                    return replace(result, state="skipped", summary=Summary.of(slide.path, self.output, metadata))
            if not self.overwrite:
                reason = f"{self.output} already exists, but {change}.\nPass --overwrite to replace it."
                return replace(result, state="stale", reason=printable(reason))
        summary = staining.write(self.output, overwrite=self.overwrite, progress=progress)
        return replace(result, state="stained", reason="" if summary.stained_mm2 else "no tissue", summary=summary)


def _was_in_training(scanner: str, model: Model) -> bool | None:
    known = [name.casefold() for name in model.card.training.scanners]
    if not known or not scanner:
        return None
    return scanner.casefold() in known


def _metadata_of(output: Path) -> Metadata | None:
    """None if the file cannot be read as a stain."""
    # Only a rerun pays for importing Dask.
    from multivstain.slides.output.reader import open_stained

    try:
        with open_stained(output) as stain:
            return stain.metadata
    except SlideError:
        return None
