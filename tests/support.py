"""Builders, and independent ways to compute what the product should give."""

import csv
import json
import os
import subprocess
import sysconfig
import time
from pathlib import Path

import cv2
import numpy as np
import openslide
import tifffile
import torch

from multivstain.card import Card, Marker, Training
from multivstain.slides.synthetic import generate_section
from multivstain.train.checkpoint import Checkpoint
from multivstain.train.losses.encoders import Encoder
from multivstain.train.networks.registry import Shape, members_of

MARKERS = (
    Marker("DNA", "#0050FF", 40.0, "counts"),
    Marker("CD8a", "#00FF00", 12.5, "counts"),
    Marker('Ki-67 <é & "x">', "#FF0000", 255.0, "intensity"),
)
TABLE = """he,protein,patient,split,he_mpp
0.png,0.ome.tif,a,train,0.25
1.png,1.ome.tif,b,train,0.25
2.png,2.ome.tif,c,valid,0.25
broken.png,broken.png,d,test,0.25
"""


def truth_of(section):
    masks = np.stack([section.nuclei, section.epithelium]).astype(np.float32)
    return masks.reshape(2, masks.shape[1] // 4, 4, -1, 4).mean(axis=(2, 4))


def tiny_encoder():
    """Two random layers, where the encoder's quality does not matter."""

    class Body(torch.nn.ModuleList):
        def forward(self, x):
            return [x := layer(x).relu() for layer in self]

    return Encoder(Body([torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.Conv2d(8, 12, 3, 2, 1)]), (8, 12))


def command_path(name):
    return Path(sysconfig.get_path("scripts"), name)


def run_command(name, *arguments, **environment):
    command = [command_path(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def random_checkpoint(width=8, head="linear", seed=0, **kind):
    """Batch norm is fitted to tissue, so that every level counts and the outputs spread over 0 to 1."""
    torch.manual_seed(seed)
    shape = Shape(width=width, head=head, **kind)
    network = shape.build(len(MARKERS))
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
                module.weight.uniform_(0.7, 1.3)
                module.bias.uniform_(-0.2, 0.2)
        network(as_batch(generate_section(1536, 1536, glass=True).rgb))
        for member in members_of(network):
            member.output.conv.weight.mul_(3)
            member.output.conv.bias.fill_(0.45)
    training = Training({"width": width, "head": head}, 0, 0, ())
    card = Card(markers=MARKERS, geometry=shape.geometry, note="Random weights.", training=training, validation={})
    return Checkpoint(card, shape, network.eval())


def as_batch(rgb):
    return torch.tensor(rgb).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def one_pass(network, rgb):
    """The bare network over the whole image, mirrored so far that its own padding cannot matter."""
    height, width = rgb.shape[:2]
    padded = np.pad(rgb, [(768, 512 + -height % 256), (768, 512 + -width % 256), (0, 0)], mode="reflect")
    output = network(as_batch(padded))[0].numpy()
    return output[:, 192 : 192 - (-height // 4), 192 : 192 - (-width // 4)].clip(0, 1)


def openslide_pixels(path, level=0):
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))[..., :3]


def write_tiff(path, rgb, mpp=0.25, **options):
    """A one-level tiled slide, lossless unless `options` say otherwise."""
    x, y = mpp if isinstance(mpp, tuple) else (mpp, mpp)
    size = {"resolution": (1e4 / x, 1e4 / y), "resolutionunit": "centimeter"} if mpp else {}
    tifffile.imwrite(path, rgb, **{"tile": (256, 256), "compression": "zlib", "metadata": None, **size, **options})
    return path


def damage_tile(path, index, how):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        page = tiff.pages[0]
        file = tiff.filehandle
        sizes = list(page.databytecounts)
        offsets = list(page.dataoffsets)
        if how == "cut":
            sizes[index] //= 2
        elif how == "missing":
            sizes[index] = offsets[index] = 0
        elif how == "beyond the end":
            offsets[index] = file.size - 10
        else:
            start, count = {
                "header": (0, 40),
                "zeroed end": (sizes[index] // 2, sizes[index] // 2),
                "marker": (900, 8),
            }[how]
            file.seek(offsets[index] + start)
            file.write(b"\xff\xd9" * 4 if how == "marker" else bytes(count))
        page.tags["TileByteCounts"].overwrite(sizes)
        page.tags["TileOffsets"].overwrite(offsets)
    return path


def write_protein(path, channels, names, mpp=1.0):
    sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
    metadata = {"axes": "CYX", "Channel": {"Name": list(names)}, **sizes}
    tifffile.imwrite(path, channels, ome=True, photometric="minisblack", metadata=metadata)


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def annotation(*rings, kind=None, name=None, object_type="annotation"):
    """As QuPath exports it."""
    properties = {"objectType": object_type, "name": name, "classification": kind and {"name": kind}}
    geometry = {"type": "Polygon", "coordinates": list(rings)}
    return {"type": "Feature", "geometry": geometry, "properties": {k: v for k, v in properties.items() if v}}


def write_geojson(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def with_bounds(monkeypatch, **bounds):
    """OpenSlide reports them for every slide, as it does for an MRXS."""
    known = {f"openslide.bounds-{k}": str(v) for k, v in bounds.items()}
    original = openslide.lowlevel.get_property_value
    monkeypatch.setattr(openslide.lowlevel, "get_property_value", lambda s, name: known.get(name) or original(s, name))


def rows_in(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def wait_until(condition):
    """The limit only keeps a broken test from hanging."""
    for _ in range(24_000):
        if found := condition():
            return found
        time.sleep(0.005)
    raise TimeoutError


def picture_of(locator):
    """What the browser shows of an element, as RGB."""
    return cv2.imdecode(np.frombuffer(locator.screenshot(), np.uint8), cv2.IMREAD_COLOR_RGB).astype(int)
