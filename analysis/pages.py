"""Filling in an HTML template, with its pictures inside it. Users' text is escaped."""

import base64
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np
from numpy.typing import NDArray

_ENCODING = {"jpeg": [cv2.IMWRITE_JPEG_QUALITY, 80], "png": [cv2.IMWRITE_PNG_COMPRESSION, 4]}
# OpenCV takes blue, green, red and then alpha.
_OPENCV_ORDER = [2, 1, 0, 3]


def render(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("multivstain.analysis"), autoescape=True)
    path.write_text(environment.get_template(template).render(**values), encoding="utf-8")


def as_address(image: NDArray[np.uint8], kind: str = "png") -> str:
    """A grey, RGB or RGBA picture as an address that holds the whole file."""
    if image.ndim == 3:
        image = image[..., _OPENCV_ORDER[: image.shape[2]]]
    _, encoded = cv2.imencode(f".{kind}", image, _ENCODING[kind])
    return embedded(encoded.tobytes(), kind)


def embedded(file: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"
