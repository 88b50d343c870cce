"""Making random things in a fixed order: in other processes while a GPU trains, and otherwise in this one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from multivstain.workers import usable_cores


@dataclass
class _Seeded(Dataset[Any]):
    make: Callable[[np.random.Generator], Any]
    count: int
    seed: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.make(np.random.default_rng([self.seed, index]))


def at_random[T](make: Callable[[np.random.Generator], T], count: int, seed: int, device: torch.device) -> Iterator[T]:
    on_gpu = device.type == "cuda"
    processes = usable_cores() - 1 if on_gpu else 0
    # A process that is forked while OpenCV has threads would wait for them for ever.
    cv2.setNumThreads(0)
    try:
        yield from DataLoader(_Seeded(make, count, seed), None, num_workers=processes, pin_memory=on_gpu)
    finally:
        cv2.setNumThreads(-1)
