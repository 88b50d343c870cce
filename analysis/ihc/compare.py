"""Scoring a virtual PIN-4 or DAB stain against the real one, for one pair of images or for folders of them."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from multivstain.analysis.ihc.images import Brightfield, aligned, read_brightfield, same_field
from multivstain.analysis.ihc.objects import LEVELS, Counts, Sizes, object_counts, pixel_counts, stained
from multivstain.analysis.ihc.unmixing import LEAST_AMOUNT, Floats, fit_colours, non_negative, present, unit
from multivstain.errors import MvsError, check_choice
from multivstain.files import PathLike, bare_name
from multivstain.progress import Progress
from multivstain.slides.absorbance import DAB, FAST_RED, HAEMATOXYLIN, absorbance
from multivstain.slides.multiplex import write_png
from multivstain.slides.raster import Rgb
from multivstain.staging import staged
from multivstain.tables import write_table
from multivstain.workers import Spread, Workers

PRESETS = {
    "pin4": {"nuclei": HAEMATOXYLIN, "amacr": FAST_RED, "basal": DAB},
    "h-dab": {"nuclei": HAEMATOXYLIN, "dab": DAB},
}
# These are counted as objects. Basal cells may be stained in their cytoplasm too, and are then larger.
SIZES = {"nuclei": Sizes(3, 20), "basal": Sizes(3, 30), "dab": Sizes(3, 30)}
# These are compared by their area.
AREAS = ("amacr", "dab")

_IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".svs", ".ndpi", ".bmp", ".webp")
_PIN4_KEYS = ("amacr_jaccard", "nuclei_precision", "nuclei_recall", "basal_precision", "basal_recall")
_PICTURE_SIDE = 1000
_BOTH = (90, 90, 90)
_MISSED = (0, 114, 255)
_INVENTED = (255, 130, 0)

# By stain, and then "objects" or "pixels".
Tally = dict[tuple[str, str], Counts]

log = logging.getLogger(__name__)


def compare_ihc(
    real: PathLike,
    virtual: PathLike,
    out: PathLike | None = None,
    *,
    mpp: float | None = None,
    control: PathLike | None = None,
    preset: str = "pin4",
    colours: Mapping[str, Sequence[int]] = {},
    samples: Mapping[str, Sequence[int]] = {},
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """The scores, pooled over all pairs and None where undefined, with `counts`, `colours` and perhaps `control`.

    By stain, `colours` gives an (R, G, B) to start from, and `samples` an (x, y) in the first real image to take it at.
    With `out`, a table of each pair and its pictures go to that folder.
    """
    check_choice("preset", preset, list(PRESETS))
    stains = list(PRESETS[preset])
    jobs = _jobs([Path(path) for path in (real, virtual, control) if path is not None])
    inputs = [path for paths in jobs for path in paths]
    totals: dict[str, Tally] = {role: defaultdict(Counts) for role in ("virtual", "control")}
    lines = []
    start = None
    fitted = []
    with (
        staged(Path(out), ["ihc.csv", "ihc-*.png"], overwrite=overwrite, inputs=inputs)
        if out
        else nullcontext() as scratch,
        Workers() as workers,
        Progress("compare", len(jobs), "pairs", shown=progress) as bar,
    ):
        spread = workers.spread("compare")
        for number, paths in enumerate(jobs, 1):
            first = read_brightfield(paths[0], mpp, spread)
            start = _start(PRESETS[preset], colours, samples, first) if start is None else start
            for role, path in zip(totals, paths[1:], strict=False):
                other = read_brightfield(path, mpp, spread, like=first)
                images = same_field(first, other, paths) if role == "virtual" else aligned(first, other)
                line: dict[str, object] = {"real": paths[0].name, "against": role}
                if isinstance(images, str):
                    log.warning("The control %s cannot be aligned, and is left out: %s.", path, images)
                    lines.append(line | {"problem": images})
                    continue
                if role == "virtual":
                    fitted.append(fit_colours(np.vstack([image.sampled_absorbances() for image in images]), start))
                tally, picture = _compare(images, stains, fitted[-1], spread)
                for key, counts in tally.items():
                    totals[role][key] += counts
                lines.append(line | _scores(tally) | {"picture": f"ihc-{number:04}-{role}.png"})
                if scratch:
                    write_png(scratch / str(lines[-1]["picture"]), picture)
            bar.advance(1)
        if scratch:
            write_table(scratch / "ihc.csv", lines)
    return (
        _summary(totals["virtual"])
        | {"pairs": len(jobs), "colours": dict(zip(stains, unit(np.mean(fitted, axis=0)).tolist(), strict=True))}
        | ({"control": _summary(totals["control"])} if control else {})
    )


def _jobs(roots: Sequence[Path]) -> list[Sequence[Path]]:
    """Files, or folders whose images are paired by name. A control may be missing."""
    if absent := [root for root in roots if not root.exists()]:
        raise MvsError(f"There is no file or folder {absent[0]}.\nCheck the path.")
    if not any(root.is_dir() for root in roots):
        return [roots]
    if not all(root.is_dir() for root in roots):
        raise MvsError("Some of the images are folders, and some are files.\nGive all as folders, or all as files.")
    real, virtual, *control = map(_images_in, roots)
    if unpaired := sorted(real.keys() ^ virtual.keys()):
        raise MvsError(f"{(real | virtual)[unpaired[0]]} has no partner.\nGive a pair's two images the same name.")
    return [[path, virtual[name], *(each[name] for each in control if name in each)] for name, path in real.items()]


def _images_in(folder: Path) -> dict[str, Path]:
    paths = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in _IMAGES]
    named = {bare_name(path).casefold(): path for path in paths}
    if not paths or len(named) < len(paths):
        raise MvsError(f"{folder} holds no image, or two of one name.\nGive a folder with one file for each field.")
    return named


def _start(
    preset: Mapping[str, Sequence[float]],
    colours: Mapping[str, Sequence[int]],
    samples: Mapping[str, Sequence[int]],
    image: Brightfield,
) -> Floats:
    start = {name: np.array(colour) for name, colour in preset.items()}
    seen = dict(colours)
    for name, point in samples.items():
        x, y = (int(value / image.scale) for value in point)
        if not (0 <= y < image.rgb.shape[0] and 0 <= x < image.rgb.shape[1]):
            raise MvsError(f"The sample of {name} lies outside the image.\nGive x,y in its pixels.")
        seen[name] = np.median(image.rgb[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2], axis=(0, 1))
    for name, rgb in seen.items():
        check_choice("colour", name, list(preset))
        start[name] = (absorbance(np.clip(rgb, 0, 255).astype(np.uint8)) - image.glass).clip(min=0)
        if np.linalg.norm(start[name]) < LEAST_AMOUNT:
            raise MvsError(f"The colour of {name} is all but white.\nTake it where that stain is strong, and alone.")
    matrix = unit(np.array(list(start.values())))
    if np.linalg.cond(matrix) > 100:
        raise MvsError("The stains' colours are too alike to tell apart.\nTake each where it is strong, and alone.")
    return matrix


def _compare(
    images: Sequence[Brightfield], stains: Sequence[str], colours: Floats, spread: Spread
) -> tuple[Tally, Rgb]:
    """The picture has a row for each image, with its separated stains, and a last row for the matches."""
    step = math.ceil(max(images[0].rgb.shape) / _PICTURE_SIDE)
    small = np.s_[::step, ::step]
    rows = []
    masks = []
    tally = Tally()
    for image in images:
        amounts = image.amounts(colours, spread)
        there = present(non_negative(image.sampled_absorbances(), colours))
        masks.append([stained(amounts, index) & there[index] for index in range(len(stains))])
        alone = [
            255 * np.exp(-(plane[small][..., None] / LEVELS) * c) for plane, c in zip(amounts, colours, strict=True)
        ]
        rows.append([image.rgb[small], *alone])
    rows.append([np.full_like(rows[0][0], 255)])
    for name, real, virtual in zip(stains, *masks, strict=True):
        if name in AREAS:
            tally[name, "pixels"] = pixel_counts(real, virtual)
        if name in SIZES:
            tally[name, "objects"], (real, virtual) = object_counts(real, virtual, SIZES[name], images[0].mpp, spread)
        rows[-1].append(np.array([(255, 255, 255), _MISSED, _INVENTED, _BOTH])[real[small] + 2 * virtual[small]])
    tiles = [
        [np.pad(tile.astype(np.uint8), ((22, 4), (4, 4), (0, 0)), constant_values=255) for tile in row] for row in rows
    ]
    for row, titles in zip(tiles, (["real", *stains], ["compared", *stains], ["", *stains]), strict=True):
        for tile, title in zip(row, titles, strict=True):
            cv2.putText(tile, title, (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    for line, (title, colour) in enumerate({"in both": _BOTH, "missed": _MISSED, "invented": _INVENTED}.items()):
        cv2.putText(tiles[2][0], title, (4, 40 + 22 * line), cv2.FONT_HERSHEY_SIMPLEX, 0.6, colour, 2, cv2.LINE_AA)
    return tally, np.vstack(list(map(np.hstack, tiles)))


def _scores(tally: Tally) -> dict[str, float | None]:
    scores: dict[str, float | None] = {}
    for (name, kind), counts in tally.items():
        wanted = ["jaccard"] if kind == "pixels" else ["precision", "recall"]
        scores |= {f"{name}_{score}": getattr(counts, score) for score in wanted}
    return scores


def _summary(tally: Tally) -> dict[str, Any]:
    counts = {"_".join(key): asdict(each) for key, each in tally.items()}
    return dict.fromkeys(_PIN4_KEYS) | _scores(tally) | {"counts": counts}
