"""What a reader finds in a file, and the refusals that all readers share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from multivstain.errors import MvsError, SlideError
from multivstain.geometry import Rect
from multivstain.limits import MOST_AT_ONCE, MOST_SIDE
from multivstain.slides.raster import Mpp, Raster


@dataclass(frozen=True)
class Scan:
    """Making one reads only headers. `files` are all that hold its pixels, the main one first.

    `levels` takes the finest level's true pixel size. `profile` gives the embedded ICC profile.
    """

    files: Sequence[Path]
    bounds: Rect
    claimed_mpp: Mpp | None
    levels: Callable[[Mpp], list[Raster]]
    profile: Callable[[], bytes | None]
    scanner: str = ""
    quickhash: str | None = None
    # All of the file's pixels, where `bounds` are only some.
    whole: Rect | None = None
    objective: float | None = None

    def __post_init__(self) -> None:
        check_sides(self.files[0], self.bounds)


def check_sides(path: Path, extent: Rect) -> None:
    if not 0 < min(extent.shape) <= max(extent.shape) <= MOST_SIDE:
        raise SlideError(
            f"{path} claims {extent.width:,} × {extent.height:,} pixels; the limit is {MOST_SIDE:,} a side.\n"
            "Export the slide again, in parts if it really is that large."
        )


def check_decodable(path: Path, count: int, unit: str = "pixels") -> None:
    if count > MOST_AT_ONCE:
        raise SlideError(
            f"{path} claims {count:,} {unit} in one piece; the limit is {MOST_AT_ONCE:,}.\n"
            "Save a slide as a tiled TIFF, and anything else in parts."
        )


def level_mpp(mpp: Mpp, finest: Rect, level: Rect) -> Mpp:
    """A level's sides are rounded, so a whole factor that explains both is believed before their ratios."""
    ratios = finest.width / level.width, finest.height / level.height
    whole = round(max(ratios) if min(level.shape) == 1 else sum(ratios) / 2)
    if all(abs(fine / whole - coarse) < 1 for fine, coarse in zip(finest.shape, level.shape, strict=True)):
        ratios = whole, whole
    return mpp[0] * ratios[0], mpp[1] * ratios[1]


def scanner_name(*parts: object) -> str:
    """Maker and model, each word once. Serial numbers are never asked for."""
    words = [word for part in parts if part for word in str(part).split()]
    return " ".join({word.casefold(): word for word in words}.values())


def damaged(path: Path, cause: object) -> SlideError:
    return SlideError(
        f"{path} is damaged or cut short, or is stored in a way that cannot be read: {str(cause).rstrip('.')}.\n"
        "Copy or export it again from the scanner."
    )


def not_supported(path: Path, kind: str, cause: object = "") -> SlideError:
    because = f" ({str(cause).rstrip('.')})" if cause else ""
    return SlideError(
        f"{path} is a {kind} file of a kind that cannot be read here{because}.\n"
        "Convert it: export an OME-TIFF from QuPath or the scanner's viewer, or make an OME-Zarr with bioformats2raw."
    )


def not_colour(path: Path) -> SlideError:
    return SlideError(f"{path} is a grey or multiplex image, and not RGB.\nGive the H&E slide.")


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Each codec has its own error type, and a damaged header can make a parser fail in any way."""
    try:
        yield
    except MvsError, MemoryError:
        raise
    except Exception as error:
        raise damaged(path, error) from error
