"""Fitting one detector network to its sources, and having it label fields for another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from msgspec.structs import replace as replace_field
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from multivstain.analysis.cells import maps
from multivstain.analysis.cells.stars import Stars
from multivstain.geometry import Rect
from multivstain.progress import Progress
from multivstain.slides.raster import Rgb
from multivstain.train.detector.batches import CROP, Batch, Source, random_batch
from multivstain.train.detector.fields import Field, Plane
from multivstain.train.detector.loading import at_random
from multivstain.train.networks.backbones import Pretrained
from multivstain.train.networks.residual import MPP, Residual
from multivstain.train.optimiser import Optimiser
from multivstain.train.precision import mixed_precision
from multivstain.train.settings import Settings

# Levels of 2, 4 and 8 µm are enough for any nucleus. An output pixel then sees 87 pixels of `MPP` to one side.
_LEVELS = 3
_CONTEXT = 96
# One more map, of where nuclei are, lets a nuclear stain teach too. It is not exported.
_NUCLEAR = len(maps.NAMES)
_FIRST_SCORE = -2.5
_FIRST_RADIUS_UM = 3.0
_NUCLEAR_WEIGHT = 0.3
_SHAPE_WEIGHT = 0.25
# A teacher's nucleus counts for nothing at the first probability, and in full at the second.
_ALONE = (0.15, 0.45)
_WITH_STAIN = (0.08, 0.25)
_LEAST_STAIN = 0.2
# Reading the loss makes the CPU wait for the GPU.
_STEPS_TO_SHOW = 10


def new_network(settings: Settings, pretrained: Pretrained | None = None) -> Residual:
    torch.manual_seed(settings.seed)
    backbone = pretrained.backbone if pretrained else None
    network = Residual(
        _NUCLEAR + 1, width=settings.width, head="linear", input_mpp=MPP, backbone=backbone, levels=_LEVELS
    )
    network.geometry = replace_field(network.geometry, context_before=_CONTEXT, context_after=_CONTEXT)
    if pretrained:
        network.backbone = pretrained.maps
    bias = network.output.conv.bias
    assert bias is not None
    with torch.no_grad():
        bias[maps.SCORE] = _FIRST_SCORE
        bias[maps.RADII] = _FIRST_RADIUS_UM
    return network


def fit(
    network: Residual, sources: Sequence[Source], settings: Settings, *, device: torch.device, progress: bool
) -> Residual:
    """The running average of the weights, over the last share of the run."""
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = Optimiser(network, settings)
    decay = 1 - 1 / max(1, settings.average * settings.steps)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
    batches = at_random(partial(random_batch, sources, settings.batch), settings.steps, settings.seed, device)
    with Progress("teacher" if network.backbone else "detector", settings.steps, "steps", shown=progress) as bar:
        for step, tensors in enumerate(batches, 1):
            batch = Batch(*(tensor.to(device, non_blocking=True).float() for tensor in tensors))
            with mixed_precision(settings.precision, device):
                output = network(batch.he)
            loss = _loss(output.float(), batch)
            network.zero_grad()
            loss.backward()
            optimiser.step(step)
            average.update_parameters(network)
            if step % _STEPS_TO_SHOW == 0:
                bar.advance(_STEPS_TO_SHOW, f"loss {loss.item():.3f}")
    assert isinstance(average.module, Residual)
    return average.module.eval()


def _loss(output: Tensor, batch: Batch) -> Tensor:
    score = functional.binary_cross_entropy_with_logits(output[:, maps.SCORE, None], batch.score, batch.known)
    nuclear = functional.binary_cross_entropy_with_logits(output[:, _NUCLEAR, None], batch.nuclear, batch.seen)
    # A shape is read at a peak alone, and its error counts against the nucleus's size.
    weights = batch.score**2 * batch.known
    errors = (output[:, maps.OFFSET.start : maps.RADII.stop] - batch.shape).abs()
    offset_error = errors[:, :2].mean(dim=1, keepdim=True)
    radius_error = errors[:, 2:].mean(dim=1, keepdim=True)
    size = batch.shape[:, 2:].mean(dim=1, keepdim=True).clamp(min=1)
    shape = ((offset_error / 2 + radius_error) / size * weights).sum() / (weights.sum() + CROP)
    return score + _NUCLEAR_WEIGHT * nuclear + _SHAPE_WEIGHT * shape


@torch.no_grad()
def found_by(network: Residual, rgb: Rgb, threshold: float) -> tuple[Stars, Plane]:
    """In an image of `MPP`. The score is the mean of those for the image, and for the image turned half round."""
    device = network.output.conv.weight.device
    height, width = rgb.shape[:2]
    stride = network.geometry.stride
    margin = stride // 2
    padded = cv2.copyMakeBorder(
        rgb, margin, margin + -height % stride, margin, margin + -width % stride, cv2.BORDER_REFLECT_101
    )
    image = torch.from_numpy(padded).to(device)[None].permute(0, 3, 1, 2) / 255
    with mixed_precision("auto", device):
        output = network(image)[0, :_NUCLEAR].float()
        turned = network(image.flip(2, 3))[0, maps.SCORE].float()
    output[maps.SCORE] = (output[maps.SCORE] + turned.flip(0, 1)) / 2
    inside = output[:, margin // 2 : (margin + height) // 2, margin // 2 : (margin + width) // 2].cpu().numpy()
    values = inside - maps.LEAST[:, None, None]
    rect = Rect.sized(*values.shape[:0:-1])
    return maps.nuclei_among([maps.candidates_in(values, rect, (1, 1), full=maps.SPAN, threshold=threshold)])


def labelled_by(teacher: Residual, field: Field) -> Field:
    """With the teacher's nuclei. A nuclear stain denies some of them, and confirms others that it doubts."""
    doubtful, sure = _ALONE if field.nuclear is None else _WITH_STAIN
    nuclei, probabilities = found_by(teacher, _in_usual_strength(field.rgb, field.gain), doubtful)
    sureness = ((probabilities - doubtful) / (sure - doubtful)).clip(0, 1)
    if field.nuclear is not None:
        x, y = nuclei.centres.clip(0, np.array(field.nuclear.shape[::-1]) - 1).astype(int).T
        is_stained = cv2.blur(field.nuclear, (3, 3))[y, x] > _LEAST_STAIN
        nuclei = nuclei[is_stained]
        sureness = sureness[is_stained]
    return replace(field, nuclei=nuclei, sureness=sureness, known=np.ones((1, 1), np.float32))


def _in_usual_strength(rgb: Rgb, gain: float) -> Rgb:
    """With every absorbance multiplied by `gain`."""
    return np.asarray(cv2.LUT(rgb, (255 * np.linspace(0, 1, 256) ** gain).round().astype(np.uint8)), np.uint8)
