"""The OME-XML of an image with one plane for each channel."""

import hashlib
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tifffile

from multivstain.slides.raster import Mpp

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def ome_xml_of(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    mpp: Mpp,
    names: Sequence[str],
    maps: Mapping[str, Mapping[str, str]],
    *,
    identity: bytes,
    creator: str,
    colours: Sequence[str] = (),
    title: str = "Image0",
    description: str | None = None,
) -> bytes:
    """`shape` is channels × height × width, and `maps` has the entries of each annotation by its namespace.

    The UUID follows from `identity`. The usual one would hold the time and the machine's network address.
    """
    count, height, width = shape
    channels: dict[str, Any] = {"Name": list(names)}
    if colours:
        channels["Color"] = [_as_signed_rgba(colour) for colour in colours]
    identifier = uuid.uuid5(uuid.NAMESPACE_OID, hashlib.sha256(identity).hexdigest())
    ome = tifffile.OmeXml(UUID=str(identifier), Creator=creator)
    ome.addimage(
        dtype,
        shape,
        (count, 1, 1, height, width, 1),
        axes="CYX",
        Name=title,
        Description=description,
        PhysicalSizeX=mpp[0],
        PhysicalSizeXUnit="µm",
        PhysicalSizeY=mpp[1],
        PhysicalSizeYUnit="µm",
        Channel=channels,
        MapAnnotation=[{"Namespace": namespace, "Value": dict(entries)} for namespace, entries in maps.items()],
    )
    xml = _NOT_IN_XML.sub("\ufffd", ome.tostring(declaration=True))
    # Bio-Formats garbles numeric character references, so this must be real UTF-8.
    return xml.encode()


def _as_signed_rgba(colour: str) -> int:
    return int.from_bytes(bytes.fromhex(f"{colour[1:]}FF"), signed=True)
