"""One open slide: what the page is told about it, and what each of its requests does."""

import shlex
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from multivstain.analysis.pages import encoded
from multivstain.analysis.pictures import marks
from multivstain.analysis.pictures.composites import composites, spare_colours, top_of
from multivstain.analysis.slide.folder import FILES, GEOJSON, SUMMARY
from multivstain.analysis.slide.gating import model_thresholds
from multivstain.analysis.slide.inputs import open_he_of, with_figures_of
from multivstain.analysis.standing import standing_of
from multivstain.analysis.viewer import requests
from multivstain.analysis.viewer.analysed import Analysed
from multivstain.analysis.viewer.painting import SIGN_COLOURS, Overlays, Painter
from multivstain.analysis.viewer.review import Review, check_are_ours
from multivstain.analysis.viewer.sources import Source
from multivstain.errors import MvsError, in_words, printable
from multivstain.files import PathLike
from multivstain.slides.colours import type_colours
from multivstain.slides.output.reader import open_stained
from multivstain.workers import Spread

Answer = dict[str, Any]

_REPEATED = "analysis"


class Session:
    """Threads may share it. `model` is the stain's own, with newer figures."""

    def __init__(self, source: Source, model: PathLike | None, spread: Spread) -> None:
        self._source = source
        self._model = model
        self._changing = threading.RLock()
        self._problem = ""
        self.is_analysing = False
        with ExitStack() as stack:
            self._stain = stack.enter_context(open_stained(source.stain))
            own = self._stain.metadata.provenance
            self._he = stack.enter_context(open_he_of(own, source.stain, source.he))
            self._first = self._analysed = Analysed(source.analysis, own) if source.analysis else None
            first = self._first
            self._provenance = with_figures_of(model, first.drawing.provenance if first else own, source.stain)
            self._lacks_model = model is None and self._provenance.validation != own.validation
            regions, written = (first.drawing.annotations, first.summary.gates.written) if first else ([], {})
            self._review = Review(source.review, own.source_fingerprint + own.model_hash, regions, written)
            self._painter = Painter(self._he.levels, self._stain, spread)
            self.close = stack.pop_all().close
        self._size_um = np.multiply(self._he.bounds.shape[::-1], self._he.mpp).tolist()

    def about(self, _: requests.Nothing) -> Answer:
        """What never changes."""
        provenance = self._provenance
        names = self._stain.markers
        first = composites(names)[0]
        colours = spare_colours(names, first) | first
        thresholds = model_thresholds(provenance)
        markers = [
            {
                "name": marker.name,
                "colour": colours[marker.name],
                "top": top_of(marker.name, thresholds),
                "is_on": marker.name in first,
                "scale": f"1 is {float(marker.to_counts(np.ones(()))):.3g} counts"
                if marker.unit == "counts"
                else marker.unit,
                "standing": standing_of(marker.name, provenance.validation),
            }
            for marker in provenance.markers
        ]
        return {
            "statement": f"{provenance.statement} {provenance.model_note}",
            "size_um": self._size_um,
            "finest_um": min(self._he.mpp),
            "outlined_um": marks.OUTLINED_UM,
            "markers": markers,
            "keys": {
                "compartments": marks.COMPARTMENT_COLOURS | {"lymphoid aggregate": marks.AGGREGATE_COLOUR},
                "trust": marks.TRUST_COLOURS,
                "signs": SIGN_COLOURS,
            },
        }

    def state(self, _: requests.Nothing | None = None) -> Answer:
        """What the user's changes, and a new analysis, may alter."""
        overlays = self._overlays()
        regions = [
            {
                "key": key,
                "name": each.name,
                "kind": each.kind,
                "mm2": each.shape.area / 1e6,
                "colour": marks.colour_of(each),
            }
            for key, each in self._review.regions.items()
        ]
        state = {"regions": regions, "is_analysing": self.is_analysing, "problem": self._problem, "analysis": None}
        analysed = overlays.analysed
        gates = overlays.gates
        if analysed is None or gates is None:
            return state
        summary = analysed.summary
        counts = np.bincount(analysed.types(gates), minlength=len(gates.types)).tolist()
        types = zip(gates.types, type_colours(gates.types), counts, strict=True)
        drawn = [(each.name, each.kind, round(each.shape.area)) for each in overlays.regions]
        analysed_with = [(each.name, each.kind, round(each.shape.area)) for each in analysed.drawing.annotations]
        analysis = {
            "phenotype": summary.phenotype,
            "reason": summary.regions[0]["reason"],
            "notes": summary.notes,
            "is_outdated": gates.thresholds != summary.gates.thresholds or not _are_alike(drawn, analysed_with),
            "types": [{"name": name, "colour": colour, "cells": count} for name, colour, count in types],
            "thresholds": [gates.thresholds.get(name) for name in summary.markers],
            "histograms": [analysed.histogram(channel) for channel in range(len(summary.markers))],
        }
        return state | {"analysis": analysis}

    def picture(self, look: requests.Look) -> bytes:
        self._check_channels(look)
        return encoded(self._painter.picture(look, self._overlays(look.dragged)), "jpeg")

    def figure(self, figure: requests.Figure) -> bytes:
        if len({look.height for look in figure.looks}) > 1:
            raise MvsError("The pictures differ in height.\nReload the page.")
        for look in figure.looks:
            self._check_channels(look)
        return encoded(self._painter.figure(figure.looks, self._overlays()), "png")

    def cell(self, point: requests.Point) -> Answer | None:
        overlays = self._overlays()
        if overlays.analysed is None or overlays.gates is None:
            return None
        return overlays.analysed.cell_at(point.x_um, point.y_um, overlays.gates)

    def threshold(self, change: requests.Threshold) -> Answer:
        with self._changing:
            self._review.set_threshold(self._marker(change.channel), change.value)
        return self.state()

    def add_region(self, region: requests.NewRegion) -> Answer:
        with self._changing:
            self._review.add_region(
                region.name.strip(), region.kind, region.points_um, shapely.box(0, 0, *self._size_um)
            )
        return self.state()

    def remove_region(self, region: requests.OldRegion) -> Answer:
        with self._changing:
            self._review.remove_region(region.key)
        return self.state()

    def save(self, saving: requests.Saving) -> Answer:
        """Also gives the command that uses the files."""
        files = self._saved(saving)
        source = self._source
        options = {"he": source.he, **files, **self._other_options(), "out": source.review / _REPEATED}
        words = ["mvs-analyze", source.stain, *(word for name, path in options.items() for word in (f"--{name}", path))]
        return {"files": list(map(printable, files.values())), "command": shlex.join(map(printable, words))}

    def analyse(self, saving: requests.Saving) -> Answer:
        """It runs in the background, into the review's own folder."""
        if self._lacks_model:
            raise MvsError(
                "This analysis used newer figures of the model.\nStart mvs-view again with the same --model."
            )
        folder = self._source.review / _REPEATED
        with self._changing:
            if not self.is_analysing:
                if not saving.replace:
                    check_are_ours(folder, SUMMARY, FILES)
                files = self._saved(saving)
                self.is_analysing = True
                self._problem = ""
                threading.Thread(target=self._analyse, args=[folder, files], daemon=True).start()
        return self.state()

    def _analyse(self, folder: Path, files: dict[str, Any]) -> None:
        try:
            from multivstain.analysis.slide.analyzing import analyze

            analyze(self._source.stain, self._source.he, folder, **files, **self._other_options(), overwrite=True)
            self._analysed = Analysed(folder, self._provenance)
        except Exception as error:  # The page must hear of any failure, or it would wait for ever.
            self._problem = in_words(error, self._source.name)
        finally:
            self.is_analysing = False

    def _other_options(self) -> dict[str, Any]:
        """Cells that did not come from the built-in detector are taken over from the first analysis."""
        first = self._first
        nuclei = Path(first.summary.folder, GEOJSON) if first and first.summary.has_given_cells else None
        return {name: path for name, path in {"nuclei": nuclei, "model": self._model}.items() if path}

    def _saved(self, saving: requests.Saving) -> dict[str, Path]:
        with self._changing:
            return self._review.save(self._he.mpp, replace=saving.replace)

    def _overlays(self, dragged: tuple[int, float] | None = None) -> Overlays:
        with self._changing:
            regions = list(self._review.regions.values())
            written = self._review.gates({self._marker(dragged[0]): dragged[1]} if dragged else {})
        analysed = self._analysed
        return Overlays(regions, analysed, analysed.gates(written)) if analysed else Overlays(regions)

    def _check_channels(self, look: requests.Look) -> None:
        for channel in (*(light.channel for light in look.lights), look.by_marker or 0):
            self._marker(channel)

    def _marker(self, channel: int) -> str:
        if channel >= len(self._stain.markers):
            raise MvsError(f"The stain has no channel {channel}.\nReload the page.")
        return self._stain.markers[channel]


def _are_alike(first: list[tuple[str, str, int]], second: list[tuple[str, str, int]]) -> bool:
    """Each region is a name, a kind and an area. Saving rounds the corners a little."""
    is_same_kind = [each[:2] for each in first] == [each[:2] for each in second]
    return is_same_kind and np.allclose([each[2] for each in first], [each[2] for each in second], 1e-3, 2)
