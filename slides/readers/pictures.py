"""Regions saved as PNG, JPEG, WebP or BMP. They state a screen's pixel size, if any."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import BmpImagePlugin, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from multivstain.errors import SlideError
from multivstain.geometry import Rect
from multivstain.slides.raster import ArrayRaster, Mpp, Raster, Rgb
from multivstain.slides.readers.bit_depth import Samples
from multivstain.slides.readers.opened import Scan, check_decodable, decoding, not_colour, not_supported
from multivstain.slides.readers.signatures import FOREIGN

# `Image.open` has a lower limit of size than ours, which can only be raised for the whole process.
_BY_SIGNATURE: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
_BAND = 512


def open_picture(path: Path, start: bytes, stack: ExitStack) -> Scan:
    """`start` is the file's first bytes."""
    kind = next((kind for signature, kind in _BY_SIGNATURE.items() if start.startswith(signature)), None)
    if kind is None and (maker := FOREIGN.get(path.suffix.lower())):
        raise not_supported(path, maker)
    if kind is None:
        raise SlideError(
            f"{path} is not a slide in a known format.\n"
            "Give the scanner's own file with all that belongs to it, or convert it to an RGB OME-TIFF."
        )
    image = stack.enter_context(kind(path))
    bounds = Rect.sized(*image.size)
    check_decodable(path, bounds.area)
    if image.mode not in ("RGB", "RGBA", "P"):
        raise not_colour(path)

    def levels(mpp: Mpp) -> list[Raster]:
        with decoding(path):
            # Pillow fills in a JPEG that is damaged in the middle.
            rgb = simplejpeg.decode_jpeg(path.read_bytes(), strict=True) if image.format == "JPEG" else _rgb(image)
        return [ArrayRaster(rgb, mpp)]

    return Scan([path], bounds, None, levels, lambda: image.info.get("icc_profile"))


def _rgb(image: ImageFile.ImageFile) -> Rgb:
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    for top in range(0, image.height, _BAND):
        band = image.crop((0, top, image.width, min(top + _BAND, image.height)))
        rgb[top : top + _BAND] = Samples().as_rgb(np.asarray(band.convert(mode)))
    image.close()
    return rgb
