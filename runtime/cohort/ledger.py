"""What an output folder knows of its slides: which name each has, and how it fared. All runs into it share this."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from multivstain.errors import MvsError, printable
from multivstain.files import bare_name, written_whole
from multivstain.locks import claimed
from multivstain.runtime.cohort.listing import Entry
from multivstain.runtime.cohort.summary import SUMMARY, write_summary
from multivstain.runtime.cohort.task import Result
from multivstain.runtime.outputs import ENDING, distinct_names
from multivstain.slides.slide import Slide

_LEDGER = ".mvs-ledger.json"
_IN_TRAINING_IN_WORDS = {True: "yes", False: "NO", None: "unknown"}


class _Line(msgspec.Struct):
    slide: str
    output: str
    state: str = "waiting"
    seconds: float | None = None
    reason: str = ""
    scanner: str = ""
    scanner_in_training: str = ""
    stained_mm2: float | None = None


class Ledger:
    """People open and edit the summary, so a hidden file holds the facts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def outputs_for(self, entries: Mapping[str, Entry]) -> dict[str, Path]:
        """A slide keeps the name that it first got, whichever others are listed with it."""
        with self._lines() as lines:
            new = {key: entry for key, entry in entries.items() if printable(key) not in lines}
            self._free_names(lines, listed=set(map(printable, entries)), new=new.values())
            taken = self._names_of_inputs(entries.values())
            taken += [line.output.removesuffix(ENDING) for line in lines.values()]
            names = distinct_names({key: entry.called for key, entry in new.items()}, taken)
            for key, name in names.items():
                lines[printable(key)] = _Line(printable(entries[key].slide.absolute()), printable(name + ENDING))
            return {key: self._folder / lines[printable(key)].output for key in entries}

    def _free_names(self, lines: dict[str, _Line], *, listed: set[str], new: Iterable[Entry]) -> None:
        """Drop the lines of slides that are gone, if they were only moved or never got a stain."""
        arrived = defaultdict[str, list[Path]](list)
        for entry in new:
            arrived[entry.slide.name].append(entry.slide)
        for key, line in list(lines.items()):
            if key in listed or os.path.exists(line.slide):  # noqa: PTH110  # It never raises.
                continue
            # A slide that was moved comes back under another key, and takes its name back. A namesake must not.
            output = self._folder / line.output
            was_moved = any(_is_stain_of(output, slide) for slide in arrived[Path(line.slide).name])
            if was_moved or (line.state == "failed" and not output.exists()):
                del lines[key]

    def _names_of_inputs(self, entries: Iterable[Entry]) -> list[str]:
        """The names under which a stain would replace a slide that lies in this folder."""
        here = self._folder.resolve()
        slides = [entry.slide for entry in entries]
        return [bare_name(slide) for slide in slides if slide.resolve() == here / (bare_name(slide) + ENDING)]

    def record(self, results: Mapping[str, Result]) -> None:
        with self._lines() as lines:
            for key, result in results.items():
                before = lines.get(printable(key))
                lines[printable(key)] = _Line(
                    slide=printable(result.slide.absolute()),
                    output=result.output.name,
                    state=result.state,
                    seconds=before.seconds if before and result.state == "skipped" else round(result.seconds, 1),
                    reason=printable(" ".join(result.reason.splitlines())),
                    scanner=printable(result.scanner),
                    scanner_in_training=_IN_TRAINING_IN_WORDS[result.scanner_in_training],
                    stained_mm2=result.summary.stained_mm2 if result.summary else None,
                )

    @contextmanager
    def _lines(self) -> Iterator[dict[str, _Line]]:
        """Lend the lines, by key, to one run at a time. Afterwards they are stored, and the summary is written."""
        path = self._folder / _LEDGER
        with claimed(self._folder / SUMMARY, wait=True):
            try:
                lines = msgspec.json.decode(path.read_bytes(), type=dict[str, _Line]) if path.exists() else {}
            except (msgspec.DecodeError, OSError) as error:
                raise MvsError(f"Cannot read {path}: {error}.\nDelete it: finished slides are still found.") from error
            yield lines
            with written_whole(path, overwrite=True, resumable=True) as partial:
                partial.write_bytes(msgspec.json.encode(lines))
            write_summary(self._folder, _Line.__struct_fields__, map(msgspec.structs.asdict, lines.values()))


def _is_stain_of(output: Path, path: Path) -> bool:
    from multivstain.slides.output.reader import open_stained

    try:
        with open_stained(output) as stain, Slide(path) as slide:
            return stain.metadata.provenance.source_fingerprint == slide.fingerprint()
    except MvsError:
        return False
