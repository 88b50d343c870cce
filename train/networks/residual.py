"""A residual U-Net, which spends its work on the scales at which cells can be told apart."""

import math
from itertools import pairwise

from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from multivstain.card import Geometry
from multivstain.geometry import ceil_div, round_up
from multivstain.train.networks.backbones import Backbone, FeatureMaps
from multivstain.train.networks.unet import GEOMETRY, Output, doubled
from multivstain.train.settings import Head

# Finer detail is mostly noise, and a 20x scan has none.
MPP = 0.5
# Every 20x scanner, and well inside what scale augmentation covers.
_NATIVE_MPP = (0.45, 0.55)
_STRIDE = 32
# An output pixel sees 183 pixels of `MPP` before itself, and 153 after.
_CONTEXT_BEFORE = 192
_CONTEXT_AFTER = 160
# Of the levels of 2 to 16 µm, in units of the network's width.
_WIDTHS = (2, 4, 6, 6)
# Every marker passes through the finest level, so that has this many channels for each dozen markers.
_STEM_WIDTH = 16
_MARKERS_FOR_STEM_WIDTH = 12
# Tissue is brighter than mid-grey, and padding should look like tissue.
GREY = 0.7


class Normed(nn.Module):
    """A convolution with zero padding, and batch norm."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.conv(x))
        return y


class Descent(nn.Module):
    """A halving, then a residual block that starts as nothing."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.halving = Normed(inputs, outputs, 3, stride=2)
        self.first = Normed(outputs, outputs, 3)
        self.second = Normed(outputs, outputs, 3)
        nn.init.zeros_(self.second.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.halving(x).relu_()
        y: Tensor = self.second(self.first(x).relu_())
        return y.add_(x).relu_()


class Ascent(nn.Module):
    """The coarser level is narrowed before it is doubled, and added to the skip instead of joined to it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrowing = Normed(inputs, outputs, 1)
        self.mixing = Normed(outputs, outputs, 3)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        y: Tensor = self.mixing(doubled(self.narrowing(x)).add_(skip))
        return y.relu_()


class Residual(nn.Module):
    """Takes and gives what `Translator` does, but its H&E may have pixels of `MPP`, at which it works.

    The feature maps of a `backbone` are added to its own levels of the same scale.
    """

    def __init__(
        self,
        markers: int,
        *,
        width: int,
        head: Head,
        input_mpp: float,
        backbone: Backbone | None = None,
        levels: int = len(_WIDTHS),
    ) -> None:
        super().__init__()
        self.geometry = geometry_of(input_mpp, backbone)
        stem_width = _STEM_WIDTH * max(1, ceil_div(markers, _MARKERS_FOR_STEM_WIDTH))
        widths = [stem_width, *(factor * width for factor in _WIDTHS[:levels])]
        self.stem = Normed(3, widths[0], 4, stride=2)
        self.encoder = nn.ModuleList(Descent(*pair) for pair in pairwise(widths))
        self.decoder = nn.ModuleList(Ascent(*pair) for pair in pairwise(reversed(widths)))
        self.output = Output(nn.Conv2d(widths[0], markers, 1), head)
        self.backbone = FeatureMaps(backbone) if backbone else None
        self._fed_levels: list[int] = []
        self.feeds = nn.ModuleList()
        if self.backbone:
            for channels, reduction in zip(self.backbone.channels, self.backbone.reductions, strict=True):
                # The stem, which is level 0, already halves the image.
                level = int(math.log2(reduction)) - 1
                self._fed_levels.append(level)
                self.feeds.append(Normed(channels, widths[level], 1))

    def forward(self, image: Tensor) -> Tensor:
        if self.geometry.input_mpp < MPP:
            image = functional.interpolate(image, scale_factor=0.5, mode="bilinear")
        maps = self.backbone(image) if self.backbone else []
        x = image - GREY
        skips = []
        for level, block in enumerate([self.stem, *self.encoder]):
            x = block(x)
            if block is self.stem:
                x = x.relu_()
            for fed_level, feed, features in zip(self._fed_levels, self.feeds, maps, strict=True):
                if fed_level == level:
                    x = x + feed(features)
            skips.append(x)
        x = skips.pop()
        for ascent in self.decoder:
            x = ascent(x, skips.pop())
        y: Tensor = self.output(x)
        return y

    def pyramid(self, image: Tensor) -> list[Tensor]:
        """The three scales that the discriminator takes. The coarser two are averaged from the finest."""
        y = self(image)
        return [functional.avg_pool2d(y, 16), functional.avg_pool2d(y, 4), y]


def geometry_of(input_mpp: float, backbone: Backbone | None) -> Geometry:
    zoom = round(MPP / input_mpp)
    geometry = Geometry(
        input_mpp=input_mpp,
        output_mpp=GEOMETRY.output_mpp,
        native_mpp=_NATIVE_MPP if zoom == 1 else GEOMETRY.native_mpp,
        stride=_STRIDE if zoom == 1 else GEOMETRY.stride,
        context_before=zoom * _CONTEXT_BEFORE,
        context_after=zoom * (_CONTEXT_AFTER if zoom == 1 else _CONTEXT_BEFORE),
        exact=True,
    )
    if backbone is None:
        return geometry
    if backbone.side:
        side = zoom * backbone.side
        return replace(geometry, context_before=0, context_after=0, exact=False, fixed_side=side)
    # Its coarsest map joins below most of what the network itself sees.
    context = round_up(zoom * (_CONTEXT_BEFORE + (backbone.reach or 0)), geometry.stride)
    return replace(geometry, context_before=context, context_after=context)
