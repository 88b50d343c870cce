"""The translator: a U-Net from H&E to all markers at a quarter of the resolution."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from multivstain.card import Geometry
from multivstain.slides.pair_images import HE_MPP, PROTEIN_MPP
from multivstain.train.settings import Head

STRIDE = 256
LEAK = 0.2
# Index of each encoder block that also sees the image, resized to its input.
IMAGE_FED = (2, 4, 6)
GEOMETRY = Geometry(
    input_mpp=HE_MPP,
    output_mpp=PROTEIN_MPP,
    # Every 40x scanner, and well inside what scale augmentation covers.
    native_mpp=(0.225, 0.275),
    stride=STRIDE,
    # An output pixel sees one centre pixel to either side, and a centre pixel sees one stride before itself.
    context_before=2 * STRIDE,
    context_after=STRIDE,
    exact=True,
)


class _Mirroring(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return super().forward(x)
        return functional.conv2d(mirrored_channels_last(x), self.weight, self.bias, self.stride)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return _Mirroring(inputs, outputs, 3, stride, padding=1, padding_mode="reflect")


def mirrored_channels_last(x: Tensor) -> Tensor:
    """By one pixel. CUDA's padding of an image leaves channels-last memory, so the channels pose as a third side."""
    with torch.autocast(x.device.type, enabled=False):
        volume = x.permute(0, 2, 3, 1)[:, None]
        padded = functional.pad(volume, (0, 0, 1, 1, 1, 1), "reflect")
        return padded[:, 0].permute(0, 3, 1, 2)


def doubled(x: Tensor) -> Tensor:
    """CUDA's autocast would do this in float32, with a copy on each side."""
    with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
        return functional.interpolate(x, scale_factor=2)


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = _convolution(inputs, outputs, stride=2)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.norm(self.conv(x)), LEAK, inplace=True)


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = _convolution(inputs, outputs)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.norm(self.conv(doubled(x))), LEAK, inplace=True)


class Output(nn.Module):
    """The convolution that gives the markers, and its activation."""

    def __init__(self, conv: nn.Conv2d, head: Head) -> None:
        super().__init__()
        self.conv = conv
        self.rectified = head == "relu"
        # Starting just above zero everywhere keeps a ReLU head alive on a sparse marker.
        with torch.no_grad():
            self.conv.weight.mul_(0.1)
        assert self.conv.bias is not None
        nn.init.constant_(self.conv.bias, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(x)
        return y.relu() if self.rectified else y


class Translator(nn.Module):
    """Takes RGB in 0 to 1, batch × 3 × height × width, with sides that are multiples of `STRIDE`."""

    geometry = GEOMETRY

    def __init__(self, markers: int, *, width: int = 32, head: Head = "linear") -> None:
        super().__init__()
        w = width
        outputs = [w // 4, w // 2, w, 2 * w, 4 * w, 8 * w, 8 * w]
        inputs = [3, *outputs[:-1]]
        for index in IMAGE_FED:
            inputs[index] += 3
        self.encoder = nn.ModuleList(map(Down, inputs, outputs, strict=True))
        self.centre_down = Down(8 * w, 8 * w)
        self.centre_up = Up(8 * w, 8 * w)
        self.decoder = nn.ModuleList([Up(16 * w, 8 * w), Up(16 * w, 4 * w), Up(8 * w, 2 * w), Up(4 * w, w)])
        self.output = Output(_convolution(2 * w, markers), head)
        self.coarse_outputs = nn.ModuleList(Output(_convolution(n * w, markers), head) for n in (16, 8))

    def forward(self, image: Tensor) -> Tensor:
        """The markers at 1/4 scale."""
        y: Tensor = self.output(doubled(self._decoder_inputs(image)[-1]))
        return y

    def pyramid(self, image: Tensor) -> list[Tensor]:
        """The markers at 1/64, 1/16 and 1/4 scale, for losses that judge several scales."""
        heads = [*self.coarse_outputs, self.output]
        return [head(doubled(x)) for head, x in zip(heads, self._decoder_inputs(image)[::2], strict=True)]

    def _decoder_inputs(self, image: Tensor) -> list[Tensor]:
        x = image
        skips = []
        for index, block in enumerate(self.encoder):
            if index in IMAGE_FED:
                resized = functional.interpolate(image, x.shape[2:], mode="bilinear")
                x = torch.cat([x, resized.to(x.dtype)], 1)
            x = block(x)
            skips.append(x)
        joined = [torch.cat([skips.pop(), self.centre_up(self.centre_down(x))], 1)]
        for block in self.decoder:
            joined.append(torch.cat([skips.pop(), block(joined[-1])], 1))
        return joined
