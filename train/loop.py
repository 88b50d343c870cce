"""The training loop, shared by all methods."""

import hashlib
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from multivstain.card import Card, Geometry, Training
from multivstain.errors import MvsError
from multivstain.files import PathLike, check_replaceable
from multivstain.progress import Progress
from multivstain.train.augment import Batches
from multivstain.train.checkpoint import Checkpoint, save_checkpoint
from multivstain.train.examples import Example, fit_markers, store_examples
from multivstain.train.methods import METHODS, Method
from multivstain.train.pairs import Pair, read_pairs
from multivstain.train.settings import Settings
from multivstain.train.translator import DOWNSCALE, STRIDE, Translator
from multivstain.train.validation import pooled_pearson, translate

GEOMETRY = Geometry(
    input_mpp=0.25,
    output_mpp=0.25 * DOWNSCALE,
    # Every 40x scanner, and well inside what scale augmentation covers.
    native_mpp=(0.225, 0.275),
    stride=STRIDE,
    # An output pixel sees one centre pixel to either side, and a centre pixel sees one stride before itself.
    context_before=2 * STRIDE,
    context_after=STRIDE,
    exact=True,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    best: Path
    last: Path
    best_step: int
    validation_pearson: dict[str, float]
    seconds: float


def train(
    pairs: PathLike,
    out: PathLike,
    settings: Settings | None = None,
    *,
    note: str = "",
    overwrite: bool = False,
    progress: bool = False,
) -> Trained:
    """Train on the table `pairs`, and write `best.pt` and `last.pt` to the folder `out`.

    The best checkpoint has the highest mean Pearson r on the validation split. The test split is never read.
    `note` travels in the card, and from there into every stain.
    """
    started = time.perf_counter()
    settings, folder = settings or Settings(), Path(out)
    best, last = folder / "best.pt", folder / "last.pt"
    for path in (best, last):
        check_replaceable(path, overwrite=overwrite)
    splits = read_pairs(Path(pairs))
    card = _card(splits["train"], settings, note)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(settings.seed)
    translator = Translator(len(card.markers), width=settings.width, head=settings.head)
    translator.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    method = METHODS[settings.method](translator, settings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="examples-", dir=folder, ignore_cleanup_errors=True) as cache:
            training, validation = (
                store_examples(splits[name], card.markers, GEOMETRY, Path(cache, name)) for name in ("train", "valid")
            )
            log.info(
                "Training %s on %d pairs, validating on %d, on %s.",
                ", ".join(card.marker_names),
                len(training),
                len(validation),
                device,
            )
            batches = Batches(training, size=settings.batch, crop=settings.crop, seed=settings.seed, device=device)
            with Progress("train", settings.steps, "steps", shown=progress) as bar:
                kept = _run(method, batches, validation, card, settings, bar, best=best, last=last)
    except OSError as error:
        raise MvsError(f"Cannot train in {folder}: {error}.\nFree some space, or choose another folder.") from error
    except torch.OutOfMemoryError as error:
        raise MvsError("The GPU ran out of memory.\nLower --batch or --crop.") from error
    return Trained(best, last, kept.training.step, kept.validation["pearson"], time.perf_counter() - started)


def _card(pairs: Sequence[Pair], settings: Settings, note: str) -> Card:
    hashes = tuple(hashlib.sha256(pair.he.read_bytes()).hexdigest()[:16] for pair in pairs)
    training = Training(msgspec.to_builtins(settings), 0, len({pair.patient for pair in pairs}), hashes)
    return Card(markers=fit_markers(pairs), geometry=GEOMETRY, note=note, training=training, validation={})


def _run(
    method: Method,
    batches: Batches,
    validation: Sequence[Example],
    card: Card,
    settings: Settings,
    bar: Progress,
    *,
    best: Path,
    last: Path,
) -> Card:
    """Take all the steps, and return the best checkpoint's card."""
    best_card, best_score = card, -math.inf
    with ThreadPoolExecutor(1) as loader:
        upcoming = loader.submit(batches.at, 1)
        for step in range(1, settings.steps + 1):
            batch, upcoming = upcoming.result(), loader.submit(batches.at, step + 1)
            losses = {name: float(loss) for name, loss in method.step(batch).items()}
            _check_finite(sum(losses.values()), step)
            bar.advance(1, ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))
            if step % settings.validate_every and step < settings.steps:
                continue
            scores = pooled_pearson(
                (translate(method.translator, example.he).clip(0, 1), example.protein.transpose(2, 0, 1))
                for example in validation
            )
            _check_finite(score := statistics.fmean(scores), step)
            pearson = dict(zip(card.marker_names, scores, strict=True))
            card = replace(card, training=replace(card.training, step=step), validation={"pearson": pearson})
            save_checkpoint(Checkpoint(card, method.translator), last)
            if score > best_score:
                best_card, best_score = card, score
                save_checkpoint(Checkpoint(card, method.translator), best)
            log.info("Step %d: validation r %.3f (best %.3f).", step, score, best_score)
    return best_card


def _check_finite(value: float, step: int) -> None:
    if not math.isfinite(value):
        raise MvsError(f"Training diverged at step {step}; earlier checkpoints are kept.\nLower --learning-rate.")
