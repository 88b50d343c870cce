"""The pictures that the page asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from multivstain.analysis.pictures import marks
from multivstain.analysis.pictures.composites import key_of
from multivstain.analysis.pictures.tissue import Light, he_in, overlaid, stain_in
from multivstain.analysis.pictures.view import View
from multivstain.analysis.slide.gating import Gates
from multivstain.analysis.viewer.analysed import Analysed
from multivstain.analysis.viewer.requests import Look
from multivstain.card import are_probabilities
from multivstain.slides.colours import type_colours
from multivstain.slides.output.reader import Stained
from multivstain.slides.raster import Raster, Rgb
from multivstain.slides.regions.annotations import Annotation
from multivstain.workers import Spread

SIGN_COLOURS = {"negative": "#707070", "positive": "#00FF60"}

_KEPT_PICTURES = 4
_GAP_PX = 6


@dataclass(frozen=True)
class Overlays:
    """`gates` are there wherever `analysed` is."""

    regions: Sequence[Annotation]
    analysed: Analysed | None = None
    gates: Gates | None = None


class Painter:
    """It keeps the last few pictures of the tissue, so that a change to what lies over them is quick."""

    def __init__(self, he: Sequence[Raster], stain: Stained, spread: Spread) -> None:
        self._stain = stain
        self._he_in = lru_cache(_KEPT_PICTURES)(lambda view: he_in(view, he, spread))
        self._stain_in = lru_cache(_KEPT_PICTURES)(lambda view, lights: stain_in(view, stain, lights, spread))

    def picture(self, look: Look, overlays: Overlays) -> Rgb:
        view = _view_of(look)
        picture = self._tissue(look)
        if analysed := overlays.analysed:
            _draw_layer(picture, view, look, analysed)
            if look.outlines != "none" and overlays.gates:
                _draw_cells(picture, view, look, analysed, overlays.gates)
        if look.regions:
            marks.draw_regions(picture, view, overlays.regions)
        return picture

    def figure(self, looks: Sequence[Look], overlays: Overlays) -> Rgb:
        """Side by side, with scale bars, a key, and the words that the stain is predicted."""
        pictures = []
        key: list[tuple[str, str]] = []
        for look in looks:
            picture = self.picture(look, overlays)
            marks.draw_scale_bar(picture, _view_of(look))
            pictures += [picture, np.full((look.height, _GAP_PX, 3), 255, np.uint8)]
            key += self._key(look, overlays)
        unit = "probabilities" if are_probabilities(self._stain.metadata.markers) else "markers"
        key.append((f"The {unit} are predicted from H&E, not measured.", ""))
        return marks.with_key(np.hstack(pictures[:-1]), _view_of(looks[0]), list(dict.fromkeys(key)))

    def _tissue(self, look: Look) -> Rgb:
        view = _view_of(look)
        if look.base == "he":
            return self._he_in(view).copy()
        stain = self._stain_in(view, _lights_of(look))
        return stain.copy() if look.base == "stain" else overlaid(self._he_in(view), stain, look.opacity)

    def _key(self, look: Look, overlays: Overlays) -> list[tuple[str, str]]:
        markers = self._stain.markers
        key = [] if look.base == "he" else key_of(_lights_of(look), markers)
        if overlays.gates is None:
            return key
        if look.outlines != "none" and look.by_marker is not None:
            key += [(f"{markers[look.by_marker]}-{sign} cell", colour) for sign, colour in SIGN_COLOURS.items()]
        elif look.outlines != "none":
            types = zip(overlays.gates.types, type_colours(overlays.gates.types), strict=True)
            key += [(f"cell: {name}", colour) for name, colour in types if name not in look.hidden_types]
        layers = {"compartments": marks.COMPARTMENT_COLOURS, "trust": marks.TRUST_COLOURS}
        return key + list(layers.get(look.layer, {}).items())


def _view_of(look: Look) -> View:
    return View(look.left_um, look.top_um, look.um, look.width, look.height)


def _lights_of(look: Look) -> tuple[Light, ...]:
    return tuple(Light(each.channel, each.colour, each.top) for each in look.lights)


def _draw_layer(picture: Rgb, view: View, look: Look, analysed: Analysed) -> None:
    if look.layer == "none":
        return
    drawing = analysed.drawing
    squares, unlikeness = analysed.large("grids")
    if look.layer == "trust":
        marks.draw_trust(picture, view, unlikeness, squares, drawing.side_um)
    else:
        marks.draw_compartments(picture, view, squares, drawing.side_um)
        marks.draw_aggregates(picture, view, drawing.aggregates)


def _draw_cells(picture: Rgb, view: View, look: Look, analysed: Analysed, gates: Gates) -> None:
    which = marks.cells_in(view, analysed.centres)
    codes = analysed.types(gates, which)
    is_shown = np.array([name not in look.hidden_types for name in gates.types])[codes]
    which = which[is_shown]
    codes = codes[is_shown]
    colours = type_colours(gates.types)
    if look.by_marker is not None:
        threshold = gates.thresholds.get(analysed.markers[look.by_marker], 1)
        codes = (analysed.means[which, look.by_marker].astype(float) > threshold).astype(np.int16)
        colours = list(SIGN_COLOURS.values())
    outlines = "bodies" if look.outlines == "cells" else "nuclei"
    marks.draw_cells(picture, view, analysed.centres[which], lambda: analysed.large(outlines)[which], codes, colours)
