"""The report's linked panes, in Bokeh. `templates/viewer.js` fills them with the tiles that are in view."""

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
from multivstain.analysis.slide.results import Results
from multivstain.errors import MvsError
from multivstain.markers import is_nuclear, position_of
from multivstain.slides.colours import as_rgb

# Red, green and blue of each panel in the paper's Figure 3.
_FIGURE_3 = (("MelanA", "CD20", "CD8a"), ("MelanA", "HLA-DR", "HLA-ABC"), ("MelanA", "CD16", "CD31"))
_PRIMARIES = ("#FF0000", "#00FF00", "#2060FF", "#FFFF00", "#FF00FF", "#00FFFF", "#FFFFFF")
_MOST_OUTLINE_POINTS = 100_000
_FINEST_OUTLINE_SQUARES = 0.8
# Without a choice, a composite has this many markers beside the nuclear one, and no more than the second are shown.
_MARKERS_IN_A_GROUP = 3
_MOST_GROUPED_MARKERS = 9
# The first view leaves a little room around the slide.
_FIRST_VIEW_FACTOR = 1.02
_TRUST_MAP = "Trust map"

# A marker's colour, by its name.
Composite = dict[str, str]


def composites(markers: Sequence[str], colours: Sequence[str], chosen: Sequence[Sequence[str]]) -> list[Composite]:
    """The user's, or those of Figure 3 that the panel allows, or else all markers, four at a time."""
    if chosen:
        return [_in_primaries(names, markers) for names in chosen]
    if allowed := [names for names in _FIGURE_3 if _has_all(names, markers)]:
        return [_in_primaries(names, markers) for names in allowed]
    return _in_own_colours(markers, colours)


def _has_all(names: Sequence[str], markers: Sequence[str]) -> bool:
    return all(position_of(name, markers) is not None for name in names)


def _in_primaries(names: Sequence[str], markers: Sequence[str]) -> Composite:
    as_in_stain = []
    for name in names:
        position = position_of(name, markers)
        if position is None:
            raise MvsError(f"The stain has no marker {name}.\nChoose --composite from {', '.join(markers)}.")
        as_in_stain.append(markers[position])
    if len(names) > len(_PRIMARIES):
        raise MvsError(f"A composite has {len(names)} markers.\nGive up to {len(_PRIMARIES)}.")
    return dict(zip(as_in_stain, _PRIMARIES, strict=False))


def _in_own_colours(markers: Sequence[str], colours: Sequence[str]) -> list[Composite]:
    colour_of = dict(zip(markers, colours, strict=True))
    nuclear = [name for name in markers if is_nuclear(name)][:1]
    others = [name for name in markers if not is_nuclear(name)][:_MOST_GROUPED_MARKERS]
    # A stain of a nuclear marker alone still gets one composite.
    starts = range(0, max(1, len(others)), _MARKERS_IN_A_GROUP)
    groups = [nuclear + others[start : start + _MARKERS_IN_A_GROUP] for start in starts]
    return [{name: colour_of[name] for name in group} for group in groups]


@dataclass(frozen=True)
class Pane:
    """One of the report's views of the slide. A layer is the index of a picture in each tile.

    It shows either one `layer` as it is, or the sum of several, each in its colour of `colours`.
    """

    title: str
    layer: int | None = None
    colours: dict[int, str] | None = None


def panes_of(results: Results, shown: Sequence[Composite]) -> list[Pane]:
    markers = results.markers
    he_layer = len(markers)
    panes = [Pane("H&E", layer=he_layer)]
    for composite in shown:
        colours = {markers.index(name): colour for name, colour in composite.items()}
        panes.append(Pane("Predicted", colours=colours))
    panes.append(Pane("Cells", layer=he_layer + 1))
    if results.provenance.appearance:
        panes.append(Pane(_TRUST_MAP, layer=he_layer))
    return panes


def plots(results: Results, panes: Sequence[Pane]) -> tuple[str, list[str]]:
    """As a script, and an element for each pane. Every plot shares the two ranges, which links pan and zoom."""
    width_um = results.grid.extent.width * results.grid.side_um
    height_um = results.grid.extent.height * results.grid.side_um
    side_um = _FIRST_VIEW_FACTOR * max(width_um, height_um)
    ranges = {
        "x_range": Range1d(start=(width_um - side_um) / 2, end=(width_um + side_um) / 2),
        "y_range": Range1d(start=(height_um + side_um) / 2, end=(height_um - side_um) / 2),
    }
    outline = ColumnDataSource(_outline(results))
    figures = []
    for index, pane in enumerate(panes):
        is_light = pane.layer == len(results.markers)
        plot = _empty_plot(index, ranges, is_light=is_light)
        if pane.title == _TRUST_MAP:
            rows, columns = results.he_pass.unlikeness.shape
            plot.image_url(url=[_trust_picture(results)], x=0, y=0, w=columns * SQUARE_UM, h=rows * SQUARE_UM)
        else:
            plot.multi_line(
                "x",
                "y",
                source=outline,
                color="#008000" if is_light else "white",
                line_width=1.5 if is_light else 0.6,
                name=f"outline {index}",
            )
        plot.add_layout(_scale_bar(ranges["x_range"]))
        figures.append(plot)
    script, elements = components(figures)
    return script, list(elements)


def _empty_plot(index: int, ranges: dict[str, Any], *, is_light: bool) -> Any:
    """`viewer.js` finds the plot and its two pictures by their names."""
    plot: Any = figure(
        name=f"pane {index}",
        tools="pan",
        toolbar_location=None,
        sizing_mode="stretch_both",
        min_border=0,
        x_axis_type=None,
        y_axis_type=None,
        background_fill_color="#F4F4F4" if is_light else "black",
        **ranges,
    )
    zoom = WheelZoomTool(speed=1 / 400)
    plot.toolbar.active_scroll = zoom
    plot.add_tools(zoom)
    for name in ("overview", "detail"):
        source = ColumnDataSource({key: [] for key in ("url", "x", "y", "w", "h")}, name=f"{name} {index}")
        plot.image_url(url="url", x="x", y="y", w="w", h="h", anchor="top_left", source=source)
    return plot


def _scale_bar(x_range: Range1d) -> ScaleBar:
    return ScaleBar(
        range=x_range,
        unit="µm",
        dimensional=MetricLength(),
        location="bottom_right",
        bar_length=0.15,
        margin=6,
        padding=4,
    )


def _outline(results: Results) -> dict[str, Any]:
    """The tumour's outline in µm: a list of x and a list of y for each of its rings."""
    contours, _ = cv2.findContours(results.regions.tumour.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    tolerance = max(_FINEST_OUTLINE_SQUARES, sum(map(len, contours)) / _MOST_OUTLINE_POINTS)
    outline: dict[str, Any] = {"x": [], "y": []}
    for contour in contours:
        corners = cv2.approxPolyDP(contour, tolerance, closed=True)[:, 0]
        if len(corners) > 2:
            ring_um = (np.vstack([corners, corners[:1]]) + 0.5) * results.grid.side_um
            outline["x"].append(ring_um[:, 0].tolist())
            outline["y"].append(ring_um[:, 1].tolist())
    return outline


def _trust_picture(results: Results) -> str:
    """Clear where the slide is like the training data; beyond that from yellow at 1 to dark red at 3."""
    unlikeness = np.nan_to_num(results.he_pass.unlikeness)
    colours = np.array([(*as_rgb(colour), 200) for colour in interp_palette(YlOrRd9[6::-1], 101)], np.uint8)
    percent = (50 * (unlikeness.clip(1, 3) - 1)).astype(int)
    is_unlike = unlikeness > 1
    rgba = colours[percent] * is_unlike[..., None]
    # Browsers blur a small picture when they enlarge it.
    zoom = max(1, min(16, 2048 // max(unlikeness.shape)))
    return as_address(rgba.repeat(zoom, axis=0).repeat(zoom, axis=1))
