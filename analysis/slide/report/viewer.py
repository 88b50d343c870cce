"""The report's linked panels, in Bokeh. `templates/viewer.js` fills them with the tiles that are in view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from bokeh.embed import components
from bokeh.models import ColumnDataSource, Range1d, WheelZoomTool
from bokeh.models.annotations.dimensional import MetricLength
from bokeh.models.annotations.legends import ScaleBar
from bokeh.palettes import YlOrRd9, interp_palette
from bokeh.plotting import figure

from multivstain.analysis.pages import as_address
from multivstain.analysis.slide.he_pass import SQUARE_UM
from multivstain.analysis.slide.results import Findings
from multivstain.errors import MvsError
from multivstain.markers import plain_marker
from multivstain.slides.colours import as_rgb, is_nuclear

# Red, green and blue of each panel in the paper's Figure 3.
_FIGURE_3 = (("MelanA", "CD20", "CD8a"), ("MelanA", "HLA-DR", "HLA-ABC"), ("MelanA", "CD16", "CD31"))
_PRIMARIES = ("#FF0000", "#00FF00", "#2060FF", "#FFFF00", "#FF00FF", "#00FFFF", "#FFFFFF")
_MOST_OUTLINE_POINTS = 100_000

# A marker's colour, by its name.
Composite = dict[str, str]


def composites(
    found_markers: Sequence[str], colours: Sequence[str], chosen: Sequence[Sequence[str]]
) -> list[Composite]:
    """The user's, or those of Figure 3 that the panel allows, or else all markers, four at a time."""
    spelt = {plain_marker(name): name for name in found_markers}
    for names in chosen:
        if unknown := [name for name in names if plain_marker(name) not in spelt]:
            raise MvsError(
                f"The stain has no marker {unknown[0]}.\nChoose --composite from {', '.join(found_markers)}."
            )
        if len(names) > len(_PRIMARIES):
            raise MvsError(f"A composite has {len(names)} markers.\nGive up to {len(_PRIMARIES)}.")
    if sets := chosen or [names for names in _FIGURE_3 if all(plain_marker(name) in spelt for name in names)]:
        return [
            {spelt[plain_marker(name)]: colour for name, colour in zip(names, _PRIMARIES, strict=False)}
            for names in sets
        ]
    own = dict(zip(found_markers, colours, strict=True))
    nuclear = [name for name in own if is_nuclear(name)][:1]
    rest = [name for name in own if not is_nuclear(name)]
    groups = [[*nuclear, *rest[start : start + 3]] for start in range(0, max(1, min(len(rest), 9)), 3)]
    return [{name: own[name] for name in group} for group in groups]


@dataclass(frozen=True)
class Panel:
    """`layer` is the index of its picture in a tile, or None for a composite of `colours`, which is by such index."""

    title: str
    layer: int | None = None
    colours: dict[int, str] | None = None


def panels_of(found: Findings, shown: Sequence[Composite]) -> list[Panel]:
    markers = found.markers
    count = len(found.markers)
    stains = [Panel("Predicted", None, {markers.index(name): c for name, c in each.items()}) for each in shown]
    trust = [Panel("Trust map", count)] if found.made.appearance else []
    return [Panel("H&E", count), *stains, Panel("Cells", count + 1), *trust]


def plots(found: Findings, panels: Sequence[Panel]) -> tuple[str, list[str]]:
    """As a script, and an element for each panel. Every plot shares the two ranges, which links pan and zoom."""
    width, height = (side * found.grid.side_um for side in found.grid.extent.shape[::-1])
    side = 1.02 * max(width, height)
    ranges: dict[str, Any] = {
        "x_range": Range1d(start=(width - side) / 2, end=(width + side) / 2),
        "y_range": Range1d(start=(height + side) / 2, end=(height - side) / 2),
    }
    outline = ColumnDataSource(_outline(found))
    made = []
    for index, panel in enumerate(panels):
        is_light = panel.layer == len(found.markers)
        plot: Any = figure(
            name=f"panel {index}",
            tools="pan",
            toolbar_location=None,
            sizing_mode="stretch_both",
            min_border=0,
            x_axis_type=None,
            y_axis_type=None,
            background_fill_color="#F4F4F4" if is_light else "black",
            **ranges,
        )
        plot.toolbar.active_scroll = zoom = WheelZoomTool(speed=1 / 400)
        plot.add_tools(zoom)
        for name in ("overview", "detail"):
            source = ColumnDataSource({key: [] for key in ("url", "x", "y", "w", "h")}, name=f"{name} {index}")
            plot.image_url(url="url", x="x", y="y", w="w", h="h", anchor="top_left", source=source)
        if panel.title == "Trust map":
            rows, columns = found.survey.unlikeness.shape
            plot.image_url(url=[_trust_picture(found)], x=0, y=0, w=columns * SQUARE_UM, h=rows * SQUARE_UM)
        else:
            plot.multi_line(
                "x",
                "y",
                source=outline,
                color="#008000" if is_light else "white",
                line_width=1.5 if is_light else 0.6,
                name=f"outline {index}",
            )
        plot.add_layout(
            ScaleBar(
                range=ranges["x_range"],
                unit="µm",
                dimensional=MetricLength(),
                location="bottom_right",
                bar_length=0.15,
                margin=6,
                padding=4,
            )
        )
        made.append(plot)
    script, divs = components(made)
    return script, list(divs)


def _outline(found: Findings) -> dict[str, Any]:
    contours, _ = cv2.findContours(found.regions.tumour.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    tolerance = max(0.8, sum(map(len, contours)) / _MOST_OUTLINE_POINTS)
    rings = [(cv2.approxPolyDP(each, tolerance, True)[:, 0] + 0.5) * found.grid.side_um for each in contours]
    return {
        axis: [[*ring[:, i].tolist(), ring[0, i]] for ring in rings if len(ring) > 2] for i, axis in enumerate("xy")
    }


def _trust_picture(found: Findings) -> str:
    """Clear where the slide is like the training data; beyond that from yellow at 1 to dark red at 3."""
    unlikeness = np.nan_to_num(found.survey.unlikeness)
    colours = np.array([(*as_rgb(colour), 200) for colour in interp_palette(YlOrRd9[6::-1], 101)], np.uint8)
    rgba = colours[(50 * (unlikeness.clip(1, 3) - 1)).astype(int)] * (unlikeness > 1)[..., None]
    zoom = max(1, min(16, 2048 // max(unlikeness.shape)))
    return as_address(rgba.repeat(zoom, axis=0).repeat(zoom, axis=1))
