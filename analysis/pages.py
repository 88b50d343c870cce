"""Filling in an HTML template, with its pictures and plots inside it. Users' text is escaped."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from multivstain.analysis.pictures.marks import draw_scale_bar
from multivstain.analysis.pictures.view import View

_ENCODING = {
    # Thin coloured lines need their colour at full resolution.
    "jpeg": [cv2.IMWRITE_JPEG_QUALITY, 88, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444],
    "png": [cv2.IMWRITE_PNG_COMPRESSION, 4],
}


@dataclass(frozen=True)
class Picture:
    """`key` has a text and a colour for each entry. An entry without a colour is a remark."""

    title: str
    address: str
    key: Sequence[tuple[str, str]] = ()

    @classmethod
    def of(cls, title: str, image: NDArray[np.uint8], view: View, key: Sequence[tuple[str, str]] = ()) -> Picture:
        """With a scale bar."""
        marked = image.copy() if image.ndim == 3 else np.dstack([image] * 3)
        draw_scale_bar(marked, view)
        return cls(title, embedded(encoded(marked, "jpeg"), "jpeg"), key)


def render(path: Path, template: str, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader("multivstain.analysis"), autoescape=True)
    path.write_text(environment.get_template(template).render(**values), encoding="utf-8")


def encoded(rgb: NDArray[np.uint8], kind: str) -> bytes:
    _, file = cv2.imencode(f".{kind}", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), _ENCODING[kind])
    return file.tobytes()


def embedded(file: bytes, kind: str) -> str:
    """An address that holds the whole file."""
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"


def plotted(draw: Callable[[Any], None], width_in: float, height_in: float) -> str:
    """The address of a matplotlib figure that `draw` has filled."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    buffer = io.BytesIO()
    # A name may hold dollar signs, which must not be read as mathematics.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((width_in, height_in), layout="constrained")
        draw(figure)
        figure.savefig(buffer, format="png", dpi=130)
    return embedded(buffer.getvalue(), "png")
