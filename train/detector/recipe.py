"""How a detector is made. A teacher on a pretrained backbone learns first, and then labels more for a small pupil."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from multivstain.analysis.cells.labelled import read_labelled
from multivstain.train.detector.batches import CROP, Source
from multivstain.train.detector.drawing import drawn_field
from multivstain.train.detector.fields import Field, labelled_fields, slide_fields, stained_fields
from multivstain.train.detector.fitting import fit, labelled_by, new_network
from multivstain.train.detector.loading import at_random
from multivstain.train.distributed import joined_team
from multivstain.train.networks.backbones import load_backbone
from multivstain.train.networks.residual import MPP, Residual
from multivstain.train.settings import Settings

# Nuclei shrink by different amounts in different labs, and outlined tiles are of few.
_OUTLINED_ZOOMS = (0.55, 1.25)
_STAINED_ZOOMS = (0.65, 1.3)
_ZOOMS = (0.8, 1.25)
_CROPS_FROM_A_DRAWING = 20
_MOST_DRAWINGS = 6000
_MOST_MM2_OF_A_SLIDE = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`masks` are of tiles with pixels of `mpp`. `pairs` have a nuclear channel, and `slides` are bare H&E."""

    masks: Sequence[Path]
    mpp: float
    pairs: Path
    slides: Sequence[Path] = ()
    backbone: str = "convnext_tiny.fb_in22k_ft_in1k"
    backbone_weights: str = ""
    teacher_steps: int = 1000
    steps: int = 11_000
    batch: int = 10
    width: int = 16
    seed: int = 0

    def settings(self, steps: int) -> Settings:
        return Settings(steps=steps, batch=self.batch, width=self.width, seed=self.seed)


@dataclass(frozen=True)
class Fields:
    outlined: list[Field]
    stained: list[Field]
    drawn: list[Field]


def trained_detector(recipe: Recipe, *, progress: bool) -> Residual:
    """It comes back on the CPU."""
    with joined_team() as team:
        fields = read_fields(recipe, team.device)
        teacher = trained_teacher(recipe, fields, team.device, progress=progress)
        teacher = self_taught(recipe, fields, teacher, team.device, progress=progress)
        return trained_pupil(recipe, fields, teacher, team.device, progress=progress).cpu()


def read_fields(recipe: Recipe, device: torch.device) -> Fields:
    outlined = [field for mask in recipe.masks for field in labelled_fields(read_labelled(mask, recipe.mpp))]
    stained = stained_fields(recipe.pairs)
    count = min(_MOST_DRAWINGS, 1 + recipe.teacher_steps * recipe.batch // _CROPS_FROM_A_DRAWING)
    log.info("Read %d outlined tiles and %d pairs. Drawing %d more.", len(recipe.masks), len(stained), count)
    return Fields(outlined, stained, list(at_random(partial(drawn_field, stained), count, recipe.seed, device)))


def trained_teacher(recipe: Recipe, fields: Fields, device: torch.device, *, progress: bool) -> Residual:
    settings = recipe.settings(recipe.teacher_steps)
    pretrained = load_backbone(recipe.backbone, recipe.backbone_weights, round(CROP / MPP))
    sources = [
        Source(fields.outlined, 0.4, _OUTLINED_ZOOMS),
        Source(fields.drawn, 0.45, _ZOOMS),
        Source(fields.stained, 0.15, _ZOOMS),
    ]
    return fit(new_network(settings, pretrained), sources, settings, device=device, progress=progress)


def self_taught(recipe: Recipe, fields: Fields, teacher: Residual, device: torch.device, *, progress: bool) -> Residual:
    """So far the pairs only showed where no nucleus is. Now they show those that teacher and stain agree on."""
    settings = recipe.settings(1 + recipe.teacher_steps // 4)
    sources = [
        Source(fields.outlined, 0.2, _OUTLINED_ZOOMS),
        Source(fields.drawn, 0.3, _ZOOMS),
        Source([labelled_by(teacher, field) for field in fields.stained], 0.5, _STAINED_ZOOMS),
    ]
    gently = replace(settings, learning_rate=settings.learning_rate / 2)
    return fit(teacher, sources, gently, device=device, progress=progress)


def trained_pupil(
    recipe: Recipe, fields: Fields, teacher: Residual, device: torch.device, *, progress: bool
) -> Residual:
    settings = recipe.settings(recipe.steps)
    random = np.random.default_rng(recipe.seed)
    sources = [
        Source(fields.outlined, 0.22, _OUTLINED_ZOOMS),
        Source(fields.drawn, 0.23, _ZOOMS),
        Source([labelled_by(teacher, field) for field in fields.stained], 0.3, _STAINED_ZOOMS),
    ]
    # Each slide counts for as much as any other, whatever its size.
    for slide in recipe.slides:
        if taught := [labelled_by(teacher, field) for field in slide_fields(slide, _MOST_MM2_OF_A_SLIDE, random)]:
            sources.append(Source(taught, 0.25 / len(recipe.slides), _ZOOMS))
    return fit(new_network(settings), sources, settings, device=device, progress=progress)
