"""The settings of a training run."""

import math
from typing import Literal

from msgspec import Struct

from multivstain.errors import MvsError
from multivstain.train.translator import STRIDE, Head


class Settings(Struct, frozen=True, kw_only=True):
    method: Literal["regression"] = "regression"
    width: int = 32
    head: Head = "linear"
    steps: int = 6000
    batch: int = 16
    crop: int = 512
    learning_rate: float = 2e-3
    validate_every: int = 250
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("width", "steps", "batch", "crop", "learning_rate", "validate_every"):
            if not 0 < getattr(self, name) < math.inf:
                raise MvsError(f"--{name.replace('_', '-')} is {getattr(self, name)}.\nGive a positive number.")
        if self.width % 4:
            raise MvsError(f"--width is {self.width}.\nGive a multiple of 4, such as 16 or 32.")
        if self.crop % STRIDE:
            raise MvsError(f"--crop is {self.crop}.\nGive a multiple of {STRIDE}, the network's stride.")
        if self.batch == 1 and self.crop == STRIDE:
            raise MvsError(f"Batch norm cannot learn from one {STRIDE} px crop.\nRaise --batch or --crop.")
        if self.seed < 0:
            raise MvsError(f"--seed is {self.seed}.\nGive zero or more.")
