"""The time and memory of one full training step: discriminator, R1, translator, and ACP with a live gradient."""

import resource
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import torch

from multivstain.train.data.augment import Batches
from multivstain.train.data.cache import Example
from multivstain.train.distributed import joined_team
from multivstain.train.losses.encoders import Encoder, Vgg
from multivstain.train.networks.unet import Translator
from multivstain.train.settings import Settings
from multivstain.train.step import R1_EVERY, Learner

# On an H100, for the default batch and crop and 10 markers. The authors' step takes 294 ms.
TARGET_MS, AIM_MS = 147, 100
# For 40 markers.
TARGET_GB = 8


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--markers", default=10)
@click.option("--batch", default=16)
@click.option("--crop", default=1024)
@click.option("--acp-images", default=0, help="0 takes all.")
@click.option("--precision", default="auto")
@click.option("--untimed", default=R1_EVERY + 1, help="The first steps.")
@click.option("--steps", default=2 * R1_EVERY)
def main(markers: int, untimed: int, steps: int, **changes: int) -> None:
    settings = Settings(method="multi-v-stain", warm_up=0, **changes)  # type: ignore[arg-type]
    random = np.random.default_rng(0)
    seconds = []
    names = [f"marker {index}" for index in range(markers)]
    with joined_team() as team, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        example = Example(Path(folder, "e"))
        side = settings.crop * 5 // 4
        np.save(Path(folder, "e.he.npy"), random.integers(0, 256, (side, side, 3), np.uint8))
        np.save(Path(folder, "e.protein.npy"), random.random((side // 4, side // 4, markers)).astype(np.float16))
        batches = Batches([example], settings, side=settings.crop // 4, device=team.device)
        # Random weights take as long as pretrained ones.
        encoder = Encoder(Vgg("vgg19"), (64, 128, 256, 512, 512))
        learner = Learner(Translator(markers, head=settings.head), names, settings, team, encoder)
        for step in range(1, untimed + steps + 1):
            cuts = [batches.cut(step, place) for place in range(settings.batch)]
            started = time.perf_counter()
            torch.stack(list(learner.step(batches.finish(cuts), step).values())).tolist()
            seconds.append(time.perf_counter() - started)
    on_gpu = team.device.type == "cuda"
    peak = torch.cuda.max_memory_reserved() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    click.echo(f"{device}: {1000 * statistics.fmean(seconds[untimed:]):,.0f} ms a step, {peak / 1e9:.1f} GB at most")
    click.echo(f"Targets: {TARGET_MS} ms on an H100, aiming for {AIM_MS}; {TARGET_GB} GB with --markers 40.")


if __name__ == "__main__":
    main()
