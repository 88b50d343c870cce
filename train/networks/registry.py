"""Every kind of network that a checkpoint can hold."""

from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor, nn

from multivstain.card import Geometry
from multivstain.markers import position_of
from multivstain.slides.pair_images import HE_MPP
from multivstain.train.networks.backbones import Backbone
from multivstain.train.networks.residual import Residual, geometry_of
from multivstain.train.networks.unet import Output, Translator
from multivstain.train.settings import Architecture, Head

Trainable = Translator | Residual


class Stack(nn.Module):
    """Singleplex networks side by side, as one."""

    def __init__(self, members: Sequence[Trainable]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.geometry = members[0].geometry

    def forward(self, image: Tensor) -> Tensor:
        return torch.cat([member(image) for member in self.members], 1)


Network = Trainable | Stack


class Shape(Struct, frozen=True, kw_only=True):
    """All that is needed to build a network again, but for the number of its markers."""

    network: Architecture = "paper"
    width: int
    head: Head
    singleplex: bool = False
    # These two are for the residual network.
    input_mpp: float = HE_MPP
    backbone: Backbone | None = None

    @property
    def geometry(self) -> Geometry:
        return Translator.geometry if self.network == "paper" else geometry_of(self.input_mpp, self.backbone)

    def member(self, markers: int) -> Trainable:
        """One network, which in a singleplex run is one of a stack."""
        if self.network == "paper":
            return Translator(markers, width=self.width, head=self.head)
        return Residual(markers, width=self.width, head=self.head, input_mpp=self.input_mpp, backbone=self.backbone)

    def build(self, markers: int) -> Network:
        return Stack([self.member(1) for _ in range(markers)]) if self.singleplex else self.member(markers)


def members_of(network: Network) -> list[Trainable]:
    return list(network.members) if isinstance(network, Stack) else [network]  # type: ignore[arg-type]


@torch.no_grad()
def inherit(network: Trainable, names: Sequence[str], parent: Network, parent_names: Sequence[str]) -> None:
    """Take over the weights of `parent`. A marker keeps its output layer by name; a new marker keeps its own."""
    # For each row of the output layer whose marker the parent knows, the parent's row.
    rows = {}
    for row, name in enumerate(names):
        parent_row = position_of(name, parent_names)
        if parent_row is not None:
            rows[row] = parent_row
    if isinstance(parent, Stack):
        # Only one member can be inherited from: that of the first marker in common, or else the first of all.
        first_shared = min(rows, default=None)
        if first_shared is None:
            parent = members_of(parent)[0]
        else:
            parent = members_of(parent)[rows[first_shared]]
            rows = {first_shared: 0}
    outputs = tuple(f"{name}." for name, module in network.named_modules() if isinstance(module, Output))
    theirs = parent.state_dict()
    for name, tensor in network.state_dict().items():
        if name.startswith(outputs):
            tensor[list(rows)] = theirs[name][list(rows.values())]
        else:
            tensor.copy_(theirs[name])
