"""Scoring a virtual PIN-4 or DAB stain against the real one, for one pair of images or for folders of them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from multivstain.analysis.ihc.images import Brightfield, aligned, read_brightfield, same_field
from multivstain.analysis.ihc.objects import Flags, Overlap, Sizes, object_counts, pixel_counts, stained
from multivstain.analysis.ihc.picture import comparison_picture, match_tile, stain_tiles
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
# Beyond this condition number, unmixing by the stains' colours gives mostly noise.
_WORST_CONDITION = 100

# By stain, and then "objects" or "pixels".
Overlaps = dict[tuple[str, str], Overlap]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """The files of one field."""

    real: Path
    virtual: Path
    control: Path | None


@dataclass(frozen=True)
class _Comparison:
    """The real image `against` the "virtual" one or the "control". One that has a `problem` has no picture."""

    against: str
    colours: Floats
    overlaps: Overlaps
    picture: Rgb | None = None
    problem: str | None = None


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
    jobs = _jobs(Path(real), Path(virtual), None if control is None else Path(control))
    inputs = [path for job in jobs for path in (job.real, job.virtual, job.control) if path]
    totals: dict[str, Overlaps] = {"virtual": defaultdict(Overlap), "control": defaultdict(Overlap)}
    lines = []
    start = None
    fitted = []
    outputs = ["ihc.csv", "ihc-*.png"]
    staging = staged(Path(out), outputs, overwrite=overwrite, inputs=inputs) if out else nullcontext()
    with staging as scratch, Workers() as workers, Progress("compare", len(jobs), "pairs", shown=progress) as bar:
        spread = workers.spread("compare")
        for number, job in enumerate(jobs, 1):
            real_image = read_brightfield(job.real, mpp, spread)
            if start is None:
                start = _starting_colours(PRESETS[preset], colours, samples, real_image)
            for comparison in _comparisons(job, real_image, mpp, stains, start, spread):
                if comparison.against == "virtual":
                    fitted.append(comparison.colours)
                for key, overlap in comparison.overlaps.items():
                    totals[comparison.against][key] += overlap
                lines.append(_record(comparison, job, number, scratch))
            bar.advance(1)
        if scratch:
            write_table(scratch / "ihc.csv", lines)
    result = _summary(totals["virtual"])
    result["pairs"] = len(jobs)
    mean_colours = unit(np.mean(fitted, axis=0))
    result["colours"] = dict(zip(stains, mean_colours.tolist(), strict=True))
    if control:
        result["control"] = _summary(totals["control"])
    return result


def _jobs(real: Path, virtual: Path, control: Path | None) -> list[_Job]:
    """They are files, or folders whose images are paired by name. A field may lack its control."""
    roots = [root for root in (real, virtual, control) if root]
    if absent := [root for root in roots if not root.exists()]:
        raise MvsError(f"There is no file or folder {absent[0]}.\nCheck the path.")
    if not any(root.is_dir() for root in roots):
        return [_Job(real, virtual, control)]
    if not all(root.is_dir() for root in roots):
        raise MvsError("Some of the images are folders, and some are files.\nGive all as folders, or all as files.")
    reals = _images_in(real)
    virtuals = _images_in(virtual)
    controls = _images_in(control) if control else {}
    if unpaired := sorted(reals.keys() ^ virtuals.keys()):
        alone = (reals | virtuals)[unpaired[0]]
        raise MvsError(f"{alone} has no partner.\nGive a pair's two images the same name.")
    return [_Job(path, virtuals[name], controls.get(name)) for name, path in reals.items()]


def _images_in(folder: Path) -> dict[str, Path]:
    paths = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in _IMAGES]
    named = {bare_name(path).casefold(): path for path in paths}
    if not paths or len(named) < len(paths):
        raise MvsError(f"{folder} holds no image, or two of one name.\nGive a folder with one file for each field.")
    return named


def _starting_colours(
    preset: Mapping[str, Sequence[float]],
    colours: Mapping[str, Sequence[int]],
    samples: Mapping[str, Sequence[int]],
    image: Brightfield,
) -> Floats:
    """The unit absorbance of each stain, as stains × 3: the preset's, unless the user gave or sampled another."""
    start = {name: np.array(colour) for name, colour in preset.items()}
    seen = dict(colours)
    for name, point in samples.items():
        x, y = (int(value / image.scale) for value in point)
        if not (0 <= y < image.rgb.shape[0] and 0 <= x < image.rgb.shape[1]):
            raise MvsError(f"The sample of {name} lies outside the image.\nGive x,y in its pixels.")
        around = image.rgb[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2]
        seen[name] = np.median(around, axis=(0, 1))
    for name, rgb in seen.items():
        check_choice("colour", name, list(preset))
        pixel = np.clip(rgb, 0, 255).astype(np.uint8)
        start[name] = (absorbance(pixel) - image.glass).clip(min=0)
        if np.linalg.norm(start[name]) < LEAST_AMOUNT:
            raise MvsError(f"The colour of {name} is all but white.\nTake it where that stain is strong, and alone.")
    matrix = unit(np.array(list(start.values())))
    if np.linalg.cond(matrix) > _WORST_CONDITION:
        raise MvsError("The stains' colours are too alike to tell apart.\nTake each where it is strong, and alone.")
    return matrix


def _comparisons(
    job: _Job, real: Brightfield, mpp: float | None, stains: Sequence[str], start: Floats, spread: Spread
) -> Iterator[_Comparison]:
    """Against the virtual image, and then against any control, with the colours that were fitted for the first."""
    images = same_field(real, read_brightfield(job.virtual, mpp, spread, like=real), [job.real, job.virtual])
    colours = fit_colours(np.vstack([image.sampled_absorbances() for image in images]), start)
    yield _compare("virtual", *images, stains, colours, spread)
    if not job.control:
        return
    # Each image may take hundreds of megabytes.
    del images
    placed = aligned(real, read_brightfield(job.control, mpp, spread, like=real))
    if isinstance(placed, str):
        log.warning("The control %s cannot be aligned, and is left out: %s.", job.control, placed)
        yield _Comparison("control", colours, overlaps={}, problem=placed)
    else:
        yield _compare("control", *placed, stains, colours, spread)


def _compare(
    against: str, real: Brightfield, other: Brightfield, stains: Sequence[str], colours: Floats, spread: Spread
) -> _Comparison:
    real_masks, real_tiles = _separated(real, colours, spread)
    other_masks, other_tiles = _separated(other, colours, spread)
    overlaps = Overlaps()
    matches = []
    for name, real_mask, other_mask in zip(stains, real_masks, other_masks, strict=True):
        shown = real_mask, other_mask
        if name in AREAS:
            overlaps[name, "pixels"] = pixel_counts(real_mask, other_mask)
        if name in SIZES:
            overlaps[name, "objects"], shown = object_counts(real_mask, other_mask, SIZES[name], real.mpp, spread)
        matches.append(match_tile(*shown))
    return _Comparison(against, colours, overlaps, comparison_picture(stains, real_tiles, other_tiles, matches))


def _separated(image: Brightfield, colours: Floats, spread: Spread) -> tuple[list[Flags], list[Rgb]]:
    """The mask of each stain, which is empty if the image lacks it, and the image's tiles for the picture."""
    amounts = image.amounts(colours, spread)
    is_there = present(non_negative(image.sampled_absorbances(), colours))
    masks = [stained(amounts, stain) & is_there[stain] for stain in range(len(colours))]
    return masks, stain_tiles(image.rgb, amounts, colours)


def _record(comparison: _Comparison, job: _Job, number: int, folder: Path | None) -> dict[str, object]:
    """Saves its picture, if there is a folder, and returns its line of the table."""
    line: dict[str, object] = {"real": job.real.name, "against": comparison.against}
    if comparison.picture is None:
        return line | {"problem": comparison.problem}
    name = f"ihc-{number:04}-{comparison.against}.png"
    if folder:
        write_png(folder / name, comparison.picture)
    return line | _scores(comparison.overlaps) | {"picture": name}


def _scores(overlaps: Overlaps) -> dict[str, float | None]:
    scores = {}
    for (name, kind), overlap in overlaps.items():
        if kind == "pixels":
            scores[f"{name}_jaccard"] = overlap.jaccard
        else:
            scores[f"{name}_precision"] = overlap.precision
            scores[f"{name}_recall"] = overlap.recall
    return scores


def _summary(overlaps: Overlaps) -> dict[str, Any]:
    """The keys of PIN-4 are always there, and are None under a preset that lacks them."""
    counts = {f"{name}_{kind}": asdict(overlap) for (name, kind), overlap in overlaps.items()}
    return dict.fromkeys(_PIN4_KEYS) | _scores(overlaps) | {"counts": counts}
