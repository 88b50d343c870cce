"""What a stain's OME-XML says: channels, sizes, and where the values came from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

import msgspec
import numpy as np

from multivstain.card import Appearance, Colour, Marker
from multivstain.geometry import Rect
from multivstain.slides.output.mask import Mask
from multivstain.slides.raster import Mpp

FORMAT = 3
STATEMENT = (
    "Virtual stain: every value is predicted from an H&E image by a model, and none is measured. "
    "For research use only, not for diagnosis."
)
# The pixel value that stands for a network value of 1.
FULL_SCALE = {"uint8": 255, "uint16": 65535, "float32": 1}

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_XSI = "http://www.w3.org/2001/XMLSchema-instance"
_NAMESPACE = "multivstain/provenance"
_MASK_NAMESPACE = "multivstain/stained-cells"
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """No file name or property of the slide belongs here: they often hold a patient's name or number."""

    format: int = FORMAT
    statement: str = STATEMENT
    model_note: str
    model_hash: str
    version: str
    backend: str
    options: dict[str, Any]
    source_fingerprint: str
    source_size_px: tuple[int, int]
    source_origin_px: tuple[int, int]
    source_mpp: Mpp
    stained_mm2: float
    markers: tuple[Marker, ...]
    # As in the model's card. Format 1 did not record these, and format 2 only the first.
    validation: dict[str, dict[str, float]] = {}
    colour: Colour = "raw"
    appearance: Appearance | None = None
    # From format 3 on: what a rerun compares.
    source_checksum: str = ""
    source_stamp: str = ""
    options_digest: str = ""

    def is_of(self, bounds: Rect) -> bool:
        """Whether it shows that part of its slide's file."""
        return Rect.sized(*self.source_size_px).moved(*self.source_origin_px) == bounds


@dataclass(frozen=True)
class Metadata:
    provenance: Provenance
    dtype: np.dtype[Any]
    mpp: Mpp
    mask: Mask

    @property
    def markers(self) -> Sequence[Marker]:
        return self.provenance.markers

    @property
    def formulas(self) -> dict[str, str]:
        """For each marker, how a pixel value maps back to the training data's unit."""
        return {marker.name: marker.formula(FULL_SCALE[self.dtype.name]) for marker in self.markers}


def to_ome_xml(metadata: Metadata) -> bytes:
    provenance = metadata.provenance
    extent = metadata.mask.extent
    root = Element("OME", xmlns=_SCHEMA, Creator=f"Multi-V-Stain {provenance.version}")
    root.attrib |= {"xmlns:xsi": _XSI, "xsi:schemaLocation": f"{_SCHEMA} {_SCHEMA}/ome.xsd"}
    image = SubElement(root, "Image", ID="Image:0", Name="Virtual stain (predicted)")
    SubElement(image, "Description").text = f"{STATEMENT} {provenance.model_note}".strip()
    sizes = {"X": extent.width, "Y": extent.height, "C": len(metadata.markers), "Z": 1, "T": 1}
    pixels = SubElement(image, "Pixels", {f"Size{axis}": str(size) for axis, size in sizes.items()})
    pixels.attrib |= {"ID": "Pixels:0", "DimensionOrder": "XYCZT", "BigEndian": "false"}
    pixels.set("Type", metadata.dtype.name.removesuffix("32"))
    for axis, size in zip("XY", metadata.mpp, strict=True):
        pixels.attrib |= {f"PhysicalSize{axis}": repr(size), f"PhysicalSize{axis}Unit": "µm"}
    for index, marker in enumerate(metadata.markers):
        rgba = int.from_bytes(bytes.fromhex(f"{marker.colour[1:]}FF"), signed=True)
        SubElement(pixels, "Channel", ID=f"Channel:0:{index}", Name=marker.name, Color=str(rgba), SamplesPerPixel="1")
    SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(len(metadata.markers)))

    fields = msgspec.structs.asdict(provenance)
    outline = metadata.mask.outline
    annotations = SubElement(root, "StructuredAnnotations")
    maps = {
        _NAMESPACE: {key: v if isinstance(v, str) else msgspec.json.encode(v).decode() for key, v in fields.items()},
        "multivstain/back-to-counts": metadata.formulas,
        _MASK_NAMESPACE: {"cells": metadata.mask.to_text()} | ({"outline": outline.to_text()} if outline else {}),
    }
    for index, (namespace, entries) in enumerate(maps.items()):
        SubElement(image, "AnnotationRef", ID=f"Annotation:{index}")
        annotation = SubElement(annotations, "MapAnnotation", ID=f"Annotation:{index}", Namespace=namespace)
        value = SubElement(annotation, "Value")
        for key, text in entries.items():
            SubElement(value, "M", K=key).text = text
    xml = _NOT_IN_XML.sub("\ufffd", tostring(root, encoding="unicode"))
    # Bio-Formats garbles numeric character references, so this must be real UTF-8.
    return f'<?xml version="1.0" encoding="UTF-8"?>{xml}'.encode()


def from_ome_xml(xml: str, extent: Rect, dtype: np.dtype[Any]) -> Metadata:
    """Raises ValueError, with the reason, unless this release or an earlier one wrote the XML."""
    root = fromstring(xml)

    def entries(namespace: str) -> dict[str, str]:
        found = root.iterfind(f".//{{*}}MapAnnotation[@Namespace='{namespace}']/{{*}}Value/{{*}}M")
        return {entry.attrib["K"]: entry.text or "" for entry in found}

    texts = entries(_NAMESPACE)
    pixels = root.find("{*}Image/{*}Pixels")
    if "format" not in texts or pixels is None:
        raise ValueError("it has no Multi-V-Stain provenance")
    if int(texts["format"]) > FORMAT:
        raise ValueError("it comes from a newer release, so upgrade multi-v-stain")
    values = {
        field.name: texts[field.name] if field.type in (str, Colour) else msgspec.json.decode(texts[field.name])
        for field in msgspec.structs.fields(Provenance)
        if field.name in texts
    }
    stained = entries(_MASK_NAMESPACE)
    mpp = float(pixels.attrib["PhysicalSizeX"]), float(pixels.attrib["PhysicalSizeY"])
    mask = Mask.from_text(extent, stained["cells"], stained.get("outline"))
    return Metadata(msgspec.convert(values, Provenance), dtype, mpp, mask)
