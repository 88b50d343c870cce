"""A residual U-Net, which spends its work on the scales at which cells can be told apart."""

from itertools import pairwise

from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from multivstain.train.settings import Head
from multivstain.train.translator import GEOMETRY, Output

# Of the levels at 1/8 to 1/64 scale, in units of the network's width.
_WIDTHS = (2, 4, 6, 6)
_STEM_WIDTH = 16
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
        self.first, self.second = Normed(outputs, outputs, 3), Normed(outputs, outputs, 3)
        nn.init.zeros_(self.second.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.halving(x).relu_()
        y: Tensor = self.second(self.first(x).relu_())
        return y.add_(x).relu_()


class Ascent(nn.Module):
    """The coarser level is narrowed before it is doubled, and added to the skip instead of joined to it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrowing, self.mixing = Normed(inputs, outputs, 1), Normed(outputs, outputs, 3)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        y: Tensor = self.mixing(functional.interpolate(self.narrowing(x), scale_factor=2).add_(skip))
        return y.relu_()


class Residual(nn.Module):
    """Takes and gives what `Translator` does."""

    # An output pixel sees 366 pixels before itself and 306 after.
    geometry = replace(GEOMETRY, context_before=384, context_after=384)

    def __init__(self, markers: int, *, width: int, head: Head) -> None:
        super().__init__()
        # Every marker passes through the finest level, so a large panel widens it.
        widths = [max(_STEM_WIDTH, 16 * -(-markers // 12)), *(factor * width for factor in _WIDTHS)]
        self.stem = Normed(3, widths[0], 4, stride=2)
        self.encoder = nn.ModuleList(Descent(*pair) for pair in pairwise(widths))
        self.decoder = nn.ModuleList(Ascent(*pair) for pair in pairwise(reversed(widths)))
        self.output = Output(nn.Conv2d(widths[0], markers, 1), head)

    def forward(self, image: Tensor) -> Tensor:
        # It starts from 0.5 µm: finer detail is mostly noise, and a 20x scan has none.
        skips = [self.stem(functional.interpolate(image, scale_factor=0.5, mode="bilinear") - GREY).relu_()]
        for descent in self.encoder:
            skips.append(descent(skips[-1]))
        x = skips.pop()
        for ascent in self.decoder:
            x = ascent(x, skips.pop())
        y: Tensor = self.output(x)
        return y

    def pyramid(self, image: Tensor) -> list[Tensor]:
        y = self(image)
        return [functional.avg_pool2d(y, 16), functional.avg_pool2d(y, 4), y]
