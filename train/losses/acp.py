"""The Adaptive Contrastive Perceptual loss. Numbers in brackets are the equations of the paper's Appendix B.1."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from multivstain.train.losses.encoders import Encoder

TEMPERATURE = 0.07
POSITIONS = 256
# As printed, (10) divides by the positions although its weights already sum to 1, and it sums over markers. This is the
# size that it then has for the paper's ten. At full size its gradient drowns that of L1, which alone teaches intensity.
SCALE = 10 / POSITIONS

_EMBEDDING = 256
# The encoder's activations for this many pixels take about 1.3 GB in bfloat16.
_PIXELS_AT_ONCE = 20 * 256**2
_SMALL_GPU_BYTES = 8 * 2**30


def adaptive_nce(anchors: Tensor, positives: Tensor, valid: Tensor, ramp: float) -> Tensor:
    """(7) to (9) for one layer, with one value for each image.

    The embeddings are images × positions × features, of unit length. An anchor's negatives are the other `valid`
    positions of its own image, and `ramp` is g(t / T).
    """
    cosines = anchors @ positives.mT
    allowed = valid[:, None] | torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
    logits = (cosines / TEMPERATURE).masked_fill(~allowed, -torch.inf)
    nce = -logits.log_softmax(2).diagonal(dim1=1, dim2=2)
    similarity = cosines.diagonal(dim1=1, dim2=2).detach().clamp(min=0)
    weights = valid * (1 - ramp + ramp * similarity)
    return (weights * nce).sum(1) / weights.sum(1).clamp(min=1e-8)


class Acp:
    """(10), as a mean over markers, so that its weight suits a panel of any size."""

    def __init__(self, encoder: Encoder, precision: torch.autocast) -> None:
        self.encoder = encoder
        self._precision = precision
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(channels, _EMBEDDING), nn.ReLU(), nn.Linear(_EMBEDDING, _EMBEDDING))
            for channels in encoder.channels
        )

    def gradient(
        self, predicted: Tensor, true: Tensor, mask: Tensor, *, ramp: float, images: int, random: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient with respect to `predicted`. The heads' gradients are added to their own.

        Each marker of each crop is one image. `images` of them, drawn at random, stand for all; 0 takes all. They are
        differentiated a few at a time, so memory does not grow with the panel.
        """
        markers = predicted.shape[1]
        pixels = predicted.shape[2] * predicted.shape[3]
        fake = predicted.detach().flatten(0, 1)[:, None]
        real = true.detach().flatten(0, 1)[:, None]
        chosen = torch.randperm(len(fake), generator=random, device=fake.device)[: images or None]
        loss = fake.new_zeros(())
        gradient = torch.zeros_like(fake)
        images_at_once = max(1, _pixels_at_once(fake.device) // pixels)
        for part in chosen.split(images_at_once):
            anchor = fake[part].requires_grad_()
            losses = self._of_each(anchor, real[part], mask[part // markers], ramp, random)
            share = losses.sum() / len(chosen)
            share.backward()
            assert anchor.grad is not None
            gradient[part] = anchor.grad
            loss += share.detach()
        return loss, gradient.view(predicted.shape)

    def _of_each(self, fake: Tensor, real: Tensor, mask: Tensor, ramp: float, random: torch.Generator) -> Tensor:
        """The loss of each image, as a mean over the encoder's layers."""
        layers = []
        with self._precision:
            features = list(zip(self.encoder(fake), self.encoder(real), self.heads, strict=True))
        for fake_maps, real_maps, head in features:
            inside = functional.adaptive_max_pool2d(mask, fake_maps.shape[2:]).flatten(1)
            # Positions inside the region come first, in a random order.
            draw = inside + torch.rand(inside.shape, generator=random, device=inside.device)
            positions = draw.topk(min(POSITIONS, draw.shape[1]), sorted=False).indices
            with self._precision:
                embeddings = [head(_at(maps, positions)) for maps in (fake_maps, real_maps)]
            anchors, positives = (functional.normalize(embedding.float(), dim=2) for embedding in embeddings)
            layers.append(adaptive_nce(anchors, positives, inside.gather(1, positions) > 0, ramp))
        return torch.stack(layers).mean(0)


def _pixels_at_once(device: torch.device) -> int:
    """Each pass is hundreds of small operations, so a large GPU makes few."""
    if device.type != "cuda":
        return _PIXELS_AT_ONCE
    memory_bytes = int(torch.cuda.get_device_properties(device).total_memory)
    return _PIXELS_AT_ONCE * max(1, memory_bytes // _SMALL_GPU_BYTES)


def _at(maps: Tensor, positions: Tensor) -> Tensor:
    """(4): images × positions × channels."""
    rows = maps.permute(0, 2, 3, 1).flatten(1, 2)
    return rows.gather(1, positions[..., None].expand(-1, -1, maps.shape[1]))
