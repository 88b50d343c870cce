"""A training run, from the table of pairs to best.pt, for every method."""

import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import asdict, replace

from multivstain.card import Card, Teacher, Training
from multivstain.errors import MvsError
from multivstain.files import PathLike
from multivstain.geometry import round_up
from multivstain.pairs import Pair, read_pairs
from multivstain.runtime.backends.torch.lanes import is_out_of_memory
from multivstain.runtime.cohort.listing import Entry, list_slides
from multivstain.runtime.model import load_model
from multivstain.slides.pair_images import DOWNSCALE
from multivstain.train.checkpoint import Checkpoint, load_checkpoint, load_parent, save_checkpoint
from multivstain.train.data.augment import Batches
from multivstain.train.data.sources import Data, Examples, read_real, with_lessons
from multivstain.train.distributed import Team, joined_team
from multivstain.train.losses.encoders import load_encoder
from multivstain.train.networks.backbones import Pretrained, load_backbone
from multivstain.train.networks.registry import Shape, Stack, Trainable, inherit, members_of
from multivstain.train.networks.residual import Residual
from multivstain.train.run_folder import RunFolder
from multivstain.train.settings import CROP_STEP, Settings
from multivstain.train.step import Learner
from multivstain.train.trainer import Trainer

# The side of a backbone's windows, in pixels of 0.5 µm, if it takes one size alone. Most were pretrained near this.
_BACKBONE_SIDE = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """`validation_pearson` is against real pairs, and `agreement` against a teacher. Either may be empty."""

    best: Path
    last: Path
    best_step: int
    validation_pearson: dict[str, float]
    agreement: dict[str, float]
    seconds: float


def train(
    pairs: PathLike | None,
    out: PathLike,
    settings: Settings | None = None,
    *,
    slides: Sequence[PathLike] = (),
    note: str = "",
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = False,
) -> Trained:
    """Train on the table `pairs`, and write `best.pt`, `last.pt` and `settings.toml` to the folder `out`.

    The settings' teacher stains `slides`, which are files, folders or tables of them, and then `pairs` may be None.
    The best checkpoint has the highest mean Pearson r on the validation split. The test split is never read.
    `note` travels in the card, and from there into every stain. An unfinished run in `out` goes on if its settings and
    data are the same; with `resume`, a finished one is no error either.
    """
    started = time.perf_counter()
    folder = RunFolder(Path(out))
    settings = (settings or Settings()).with_paths(lambda path: str(Path(path).resolve()))
    parent = load_parent(settings.init) if settings.init else None
    if parent:
        settings = replace(settings, network=parent.shape.network, width=parent.shape.width, head=parent.shape.head)
    inherits_backbone = bool(parent and parent.shape.backbone)
    settings.refuse_idle(has_pairs=pairs is not None, inherits_backbone=inherits_backbone)
    splits = read_pairs(Path(pairs)) if pairs else None
    unlabelled = _slides_to_teach_on(slides, splits, settings)
    try:
        with joined_team() as team, ExitStack() as stack:
            team.once(lambda: stack.enter_context(folder.held()))
            team.once(lambda: folder.check(settings, overwrite=overwrite, resume=resume))
            run = _Run(settings, folder, team, parent, progress=progress)
            data = team.once(lambda: run.read(splits, unlabelled))
            run.train(data, note, overwrite=overwrite)
    except OSError as error:
        raise MvsError(f"Cannot train in {out}: {error}.\nFree some space, or choose another folder.") from error
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise MvsError("The GPU ran out of memory.\nLower --batch or --crop.") from error
    kept = load_checkpoint(folder.best).card
    return Trained(
        best=folder.best,
        last=folder.last,
        best_step=kept.training.step,
        validation_pearson=kept.validation.get("pearson", {}),
        agreement=kept.teacher.agreement if kept.teacher else {},
        seconds=time.perf_counter() - started,
    )


def _slides_to_teach_on(
    slides: Sequence[PathLike], splits: dict[str, list[Pair]] | None, settings: Settings
) -> list[Entry]:
    if not settings.teacher:
        if slides or not splits:
            raise MvsError(
                "Slides without protein images can be learnt from only through a teacher.\n"
                "Add --teacher MODEL, or give one table with the columns he, protein and patient."
            )
        return []
    if not slides:
        raise MvsError("--teacher needs slides to stain.\nName H&E slides, folders or tables of them after the pairs.")
    entries = list(list_slides(slides, mpp=None, roi=None).values())
    held_out_pairs = [*splits.get("valid", []), *splits.get("test", [])] if splits else []
    held_out = {pair.he.resolve() for pair in held_out_pairs}
    if seen := [entry.slide for entry in entries if entry.slide.resolve() in held_out]:
        raise MvsError(
            f"{seen[0]} is held out in the table of pairs, so teaching on it would flatter the scores.\n"
            "Give slides of other patients."
        )
    return entries


class _Run:
    """Whatever can be missing is loaded here, before any image is read or any file replaced."""

    def __init__(
        self, settings: Settings, folder: RunFolder, team: Team, parent: Checkpoint | None, *, progress: bool
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._team = team
        self._parent = parent
        self._progress = progress
        if settings.batch % team.size:
            raise MvsError(f"--batch is {settings.batch}, for {team.size} processes.\nGive a multiple of {team.size}.")
        self._teacher = load_model(settings.teacher) if settings.teacher else None
        self._encoder = load_encoder(settings.encoder, settings.encoder_weights) if settings.acp_weight else None
        self._pretrained: Pretrained | None = None
        backbone = parent.shape.backbone if parent else None
        if settings.backbone:
            self._pretrained = load_backbone(settings.backbone, settings.backbone_weights, _BACKBONE_SIDE)
            backbone = self._pretrained.backbone
        self._shape = Shape(
            network=settings.network,
            width=settings.width,
            head=settings.head,
            input_mpp=settings.input_mpp,
            backbone=backbone,
        )

    def read(self, splits: dict[str, list[Pair]] | None, slides: Sequence[Entry]) -> Data:
        settings = self._settings
        cache = self._folder.examples
        data = read_real(splits["train"], splits["valid"], settings, cache) if splits else None
        if self._teacher:
            data = with_lessons(data, self._teacher, slides, settings, cache, progress=self._progress)
        assert data is not None
        processes = f" × {self._team.size}" if self._team.size > 1 else ""
        names = ", ".join(marker.name for marker in data.markers)
        log.info("Training %s on %s%s.", names, self._team.device.type, processes)
        return data

    def train(self, data: Data, note: str, *, overwrite: bool) -> None:
        settings = self._settings
        folder = self._folder
        team = self._team
        side = self._crop_side(data.examples)
        team.once(lambda: folder.begin(settings, overwrite=overwrite))
        card = self._card(data, note or team.once(folder.note))
        parts = [(card, data.examples, folder)]
        if settings.singleplex:
            parts = [
                (replace(card, markers=(marker,)), data.examples.of_marker(index), folder.of_marker(index))
                for index, marker in enumerate(data.markers)
            ]
        with _stopped_by_signals() as stop:
            for its_card, examples, its_folder in parts:
                learner = Learner(self._network(its_card), its_card.marker_names, settings, team, self._encoder)
                batches = Batches(examples.training, settings, side=side, device=team.device)
                trainer = Trainer(
                    learner, its_card, self._shape, settings, batches, examples, data.digest, its_folder, team
                )
                trainer.run(stop, progress=self._progress)
        if settings.singleplex:
            team.once(lambda: self._stack(card))

    def _crop_side(self, examples: Examples) -> int:
        """In pixels of the protein image."""
        settings = self._settings
        geometry = self._shape.geometry
        if geometry.fixed_side:
            return geometry.fixed_side // geometry.downscale
        # Where every image is smaller, the rest of a crop would be padding.
        largest = DOWNSCALE * max(max(example.protein.shape[:2]) for example in examples.training)
        crop = min(settings.crop, round_up(largest, CROP_STEP))
        if settings.batch == self._team.size and crop == CROP_STEP:
            raise MvsError(f"Batch norm cannot learn from one {CROP_STEP} px crop.\nRaise --batch or --crop.")
        return crop // DOWNSCALE

    def _card(self, data: Data, note: str) -> Card:
        """What a parent or a teacher was trained on counts as this model's too, so that it is never scored on that."""
        teacher = self._teacher
        pair_hashes = set[str]()
        slide_hashes = set[str]()
        scanners = set(data.scanners)
        elders = [elder.card for elder in (self._parent, teacher) if elder]
        for elder in elders:
            pair_hashes.update(elder.training.pair_hashes)
            slide_hashes.update(elder.training.slide_hashes)
            scanners.update(elder.training.scanners)

        training = Training(
            # A card is handed on, so it gives the names of files without their folders.
            settings=asdict(self._settings.with_paths(lambda path: Path(path).name)),
            step=0,
            patients=data.patients,
            pair_hashes=_followed_by(data.pair_hashes, pair_hashes),
            scanners=tuple(sorted(scanners)),
            slide_hashes=_followed_by(data.slide_hashes, slide_hashes),
        )
        return Card(
            markers=data.markers,
            geometry=self._shape.geometry,
            note=note,
            training=training,
            validation={},
            colour=data.colour,
            appearance=data.appearance,
            teacher=Teacher(teacher.path.name, teacher.hash, teacher.card.note, {}) if teacher else None,
            licence="; ".join(dict.fromkeys(elder.licence for elder in elders if elder.licence)),
            citation="; ".join(dict.fromkeys(elder.citation for elder in elders if elder.citation)),
        )

    def _network(self, card: Card) -> Trainable:
        torch.manual_seed(self._settings.seed)
        network = self._shape.member(len(card.markers))
        if self._parent:
            inherit(network, card.marker_names, self._parent.translator, self._parent.card.marker_names)
        if isinstance(network, Residual) and network.backbone:
            if self._pretrained:
                network.backbone.load_state_dict(self._pretrained.maps.state_dict())
            network.backbone.requires_grad_(not self._settings.freeze)
        return network

    def _stack(self, card: Card) -> None:
        """Join the markers' own checkpoints into one best.pt and one last.pt."""
        folders = [self._folder.of_marker(index) for index in range(len(card.markers))]
        save_checkpoint(self._stacked(card, [folder.best for folder in folders]), self._folder.best)
        save_checkpoint(self._stacked(card, [folder.last for folder in folders]), self._folder.last)

    def _stacked(self, card: Card, paths: Sequence[Path]) -> Checkpoint:
        """Each marker has its own best step, and the card gives the latest."""
        members: list[Trainable] = []
        pearson: dict[str, float] = {}
        agreement: dict[str, float] = {}
        latest_step = 0
        for path in paths:
            part = load_checkpoint(path)
            members += members_of(part.translator)
            pearson |= part.card.validation.get("pearson", {})
            if part.card.teacher:
                agreement |= part.card.teacher.agreement
            latest_step = max(latest_step, part.card.training.step)
        whole = card.at_step(latest_step, pearson, agreement)
        return Checkpoint(whole, replace(self._shape, singleplex=True), Stack(members))


def _followed_by(own: tuple[str, ...], inherited: set[str]) -> tuple[str, ...]:
    """A run's own hashes keep their order, and the others come after them."""
    return *own, *sorted(inherited - set(own))


@contextmanager
def _stopped_by_signals() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C let the step finish. Python gives signals to the main thread alone."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
