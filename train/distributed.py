"""The processes that `torchrun` started for one run. A process that was started alone is a team of one."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from multivstain.errors import MvsError

# The others wait while the leader reads a cohort's images or downloads weights.
_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Team:
    """One process's view of the team. The process of rank 0 leads."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def once[T](self, work: Callable[[], T]) -> T:
        """The leader does the work, and all get its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except MvsError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, device=self.device)
        if isinstance(outcome[0], MvsError):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def mean(self, values: Tensor) -> Tensor:
        """Replace `values` by their mean over the team."""
        if self.size > 1:
            distributed.all_reduce(values)
            values /= self.size
        return values

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Give every process the team's mean gradients, in one exchange.

        torch's DistributedDataParallel would not be simpler: it expects one `forward` for each backward pass, whereas a
        step also calls `pyramid` and `stem`, differentiates ACP's heads in parts, and takes R1 by `autograd.grad`.
        """
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        joined = torch.cat([gradient.flatten() for gradient in gradients])
        means = self.mean(joined).split([gradient.numel() for gradient in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view(gradient.shape))


@contextmanager
def joined_team() -> Iterator[Team]:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    with ExitStack() as stack:
        # The flag is the whole process's, and staining after training must not inherit it.
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True
        if not distributed.is_available() or not distributed.is_torchelastic_launched():
            yield Team(device)
            return
        distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=_PATIENCE)
        stack.callback(distributed.destroy_process_group)
        yield Team(device, distributed.get_rank(), distributed.get_world_size())
