"""Generated inputs: a width-32 model, and slides of equal tissue area in the forms that scanners write."""

import math
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np

from multivstain.slides.multiplex import write_multiplex
from multivstain.slides.raster import Rgb
from multivstain.slides.synthetic import MPP, generate_section, write_slide
from multivstain.tables import write_table
from multivstain.train.settings import Architecture

_APERIO = "Aperio Image Library\nGenerated|MPP = 0.25"
# Sensor noise, which brings the tiles to the 0.3 bytes a pixel of real scans at quality 80.
_NOISE = 7


@dataclass(frozen=True)
class Case:
    description: str
    mpp: float = MPP
    options: tuple[str, ...] = ()
    slides: int = 1


CASES = {
    "reference": Case("0.25 µm, 256 px JPEG tiles, all tissue"),
    "20x": Case("0.5 µm", mpp=0.5),
    "0.263": Case("0.263 µm", mpp=0.263),
    "0.227": Case("0.227 µm", mpp=0.227),
    "aperio": Case("RGB-coded JPEG, 240 px tiles"),
    "biopsies": Case("scattered pieces, seven eighths glass"),
    "uint16": Case("uint16 output", options=("--dtype", "uint16")),
    "jpeg2000": Case("JPEG 2000 tiles"),
    "openslide": Case("JPEG tiles that only OpenSlide reads", options=("--mpp", "0.25")),
    "webp": Case("WebP tiles, which OpenSlide refuses"),
    "twenty": Case("twenty small slides in one call", slides=20),
}


@cache
def _tissue() -> Rgb:
    rgb = generate_section(4096, 4096).rgb
    noise = np.random.default_rng(0).standard_normal((4096, 4096, 1), np.float32) * _NOISE
    return np.asarray((rgb + noise).clip(0, 255), np.uint8)


def generate_slides(name: str, size: int, folder: Path) -> list[Path]:
    """Slides that hold as much tissue as a square of `size` pixels at 0.25 µm."""
    case = CASES[name]
    rgb = _tissue()
    tissue_share = 1.0
    form: dict[str, Any] = {}
    if name == "aperio":
        rgb, form = (
            rgb[:3840, :3840],
            {"tile": 240, "compression": "jpeg", "photometric": "rgb", "description": _APERIO},
        )
        form["compressionargs"] = {"outcolorspace": "rgb"}
        form["encode"] = lambda tile: imagecodecs.jpeg8_encode(tile, 80, colorspace="rgb", outcolorspace="rgb")
    elif name == "jpeg2000":
        form = {"compression": 33005, "photometric": "rgb", "description": _APERIO}
        form["encode"] = lambda tile: imagecodecs.jpeg2k_encode(tile, 34, codecformat="j2k", reversible=False)
    elif name == "webp":
        form = {"compression": "webp", "photometric": "rgb"}
        form["encode"] = lambda tile: imagecodecs.webp_encode(tile, 80, lossless=False)
    elif name == "openslide":
        # Trestle's tiles may overlap, like 3DHistech's, so they are never decoded directly.
        form = {"compression": "jpeg", "photometric": "ycbcr", "software": "MedScan", "description": "OverlapsXY=0 0"}
    elif name == "biopsies":
        piece = generate_section(4096, 4096, glass=True)
        rgb = np.where(piece.tissue[..., None], rgb, piece.rgb)
        rgb = np.asarray(cv2.copyMakeBorder(rgb, 1500, 2596, 1500, 2596, cv2.BORDER_REPLICATE), np.uint8)
        tissue_share = float(piece.tissue.mean()) / 4
    side = round(size * MPP / case.mpp / math.sqrt(tissue_share * case.slides))
    paths = [folder / f"{name}-{index}.tiff" for index in range(case.slides)]
    write_slide(paths[0], rgb, mpp=case.mpp, size=(side, side), **form)
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    return paths


def generate_pairs(folder: Path) -> Path:
    """A table of four pairs, whose H&E are slides named by number. The markers are two of the demo model's."""
    rows = []
    for index in range(4):
        section = generate_section(1024, 1024, seed=index)
        write_slide(folder / f"{index}.tif", section.rgb)
        masks = np.stack([section.nuclei, section.epithelium]).astype(np.float32)
        write_multiplex(folder / f"{index}.ome.tif", masks[:, 2::4, 2::4].copy(), ["DAPI", "panCK"], 4 * MPP)
        rows.append({"he": f"{index}.tif", "protein": f"{index}.ome.tif", "patient": index})
        rows[-1]["split"] = "valid" if index == 3 else "train"
    write_table(folder / "pairs.csv", rows)
    return folder / "pairs.csv"


def generate_model(width: int, markers: int, folder: Path, network: Architecture = "paper") -> Path:
    """Random weights take as long as trained ones. They are scaled so that the stain is as hard to compress."""
    import torch

    from multivstain.card import Card, Marker, Training
    from multivstain.export.exporting import export
    from multivstain.train.checkpoint import Checkpoint, save_checkpoint
    from multivstain.train.networks.registry import Shape

    torch.manual_seed(0)
    shape = Shape(network=network, width=width, head="linear", input_mpp=0.25 if network == "paper" else 0.5)
    member = shape.member(markers)
    with torch.no_grad():
        for _ in range(40):
            member(torch.tensor(_tissue()[None, :1024, :1024]).permute(0, 3, 1, 2) / 255)
        member.output.conv.weight.mul_(1.5)
    card = Card(
        markers=tuple(Marker(f"M{index}", "#FFFFFF", 1.0, "intensity") for index in range(markers)),
        geometry=shape.geometry,
        note="Random weights, for timing only.",
        training=Training({"width": width, "head": shape.head}, 0, 0, ()),
        validation={},
    )
    save_checkpoint(Checkpoint(card, shape, member), folder / "random.pt")
    return export(folder / "random.pt", folder / "random.onnx").model
