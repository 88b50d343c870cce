"""What a stain's OME-XML says: channels, sizes, and where the values came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import fromstring

import msgspec
import numpy as np

from multivstain.card import Appearance, Colour, Marker
from multivstain.geometry import Rect
from multivstain.slides.ome_xml import ome_xml_of
from multivstain.slides.output.mask import Mask
from multivstain.slides.raster import Mpp

FORMAT = 4
STATEMENT = (
    "Virtual stain: every value is predicted from an H&E image by a model, and none is measured. "
    "For research use only, not for diagnosis."
)
# The pixel value that stands for a network value of 1.
FULL_SCALE = {"uint8": 255, "uint16": 65535, "float32": 1}

_PROVENANCE_NAMESPACE = "multivstain/provenance"
_FORMULAS_NAMESPACE = "multivstain/back-to-counts"
# The file format calls the squares of the mask cells.
_MASK_NAMESPACE = "multivstain/stained-cells"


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
    # From format 4 on.
    licence: str = ""
    citation: str = ""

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
    mask = metadata.mask
    mask_entries = {"cells": mask.to_text()}
    if mask.outline:
        mask_entries["outline"] = mask.outline.to_text()
    maps = {
        _PROVENANCE_NAMESPACE: {key: _as_text(value) for key, value in msgspec.structs.asdict(provenance).items()},
        _FORMULAS_NAMESPACE: metadata.formulas,
        _MASK_NAMESPACE: mask_entries,
    }
    xml = ome_xml_of(
        (len(metadata.markers), *mask.extent.shape),
        metadata.dtype,
        metadata.mpp,
        [marker.name for marker in metadata.markers],
        maps,
        identity=ascii(maps).encode(),
        colours=[marker.colour for marker in metadata.markers],
        creator=f"Multi-V-Stain {provenance.version}",
        title="Virtual stain (predicted)",
        description=f"{STATEMENT} {provenance.model_note}".strip(),
    )
    # tifffile has no option for this attribute.
    return xml.replace(b"<Pixels ", b'<Pixels BigEndian="false" ', 1)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def from_ome_xml(xml: str, extent: Rect, dtype: np.dtype[Any]) -> Metadata:
    """Raises ValueError, with the reason, unless this release or an earlier one wrote the XML."""
    root = fromstring(xml)

    def entries(namespace: str) -> dict[str, str]:
        found = root.iterfind(f".//{{*}}MapAnnotation[@Namespace='{namespace}']/{{*}}Value/{{*}}M")
        return {entry.attrib["K"]: entry.text or "" for entry in found}

    texts = entries(_PROVENANCE_NAMESPACE)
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
    mask_entries = entries(_MASK_NAMESPACE)
    mpp = float(pixels.attrib["PhysicalSizeX"]), float(pixels.attrib["PhysicalSizeY"])
    mask = Mask.from_text(extent, mask_entries["cells"], mask_entries.get("outline"))
    return Metadata(msgspec.convert(values, Provenance), dtype, mpp, mask)
