"""What the host alone costs a GPU run: staining with a network and a JPEG decoder that take no time.

It gives the processor time during the back end's start and after it, and the time for which Python's lock is held.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np
from inputs import generate_model, generate_slides
from numpy.typing import NDArray
from profiling import profile_of

import multivstain
from multivstain.geometry import Rect
from multivstain.runtime.backends import choice, runner
from multivstain.runtime.backends.cuda import driver
from multivstain.runtime.backends.interface import LANES_PER_GPU, Request, Window
from multivstain.runtime.model import Model
from multivstain.runtime.plan import Layout
from multivstain.runtime.window_reader import Reader
from multivstain.slides.raster import read
from multivstain.slides.slide import Slide
from multivstain.workers import usable_cores

# A GPU's libraries take about 4 s to start, on a machine with 16 cores.
START_CORE_S = 4 * 16
TARGET_CORE_S, TARGET_LOCK_S = 30, 1.5


@dataclass(frozen=True)
class FreeLane:
    def prepare(self, shape: tuple[int, int]) -> None:
        """There is nothing to prepare."""

    def run(self, window: Window, out: NDArray[Any]) -> float:
        return 0


class FreeBackend:
    """Its memory comes filled with a real `stain`, so that there is as much to compress as ever."""

    name = "free"
    gpus = (0,)
    resamples = True

    def __init__(self, stain: NDArray[np.uint8], start_s: float) -> None:
        self._stain = stain.ravel()
        self.lanes = [FreeLane() for _ in range(LANES_PER_GPU)]
        time.sleep(start_s)
        self.started_at_core_s = time.process_time()

    def host_bytes(self, count: int) -> NDArray[np.uint8]:
        return self._stain.copy() if count == len(self._stain) else np.zeros(count, np.uint8)


def write_one_window(slide: Path, model: Model, path: Path) -> None:
    side = Layout.choose(model.card.geometry).step
    with Slide(slide) as opened:
        whole = Rect.sized(*(round(side * model.output_mpp(opened.mpp[0]) / opened.mpp[0]),) * 2)
        values = model.predict(read(opened.levels[0], whole & opened.bounds), opened.mpp[0], backend="cpu")
    np.save(path, (255 * values).round().astype(np.uint8))


def stain_for_free(slide: str, model: str, folder: Path, start_s: float) -> dict[str, float]:
    backends: list[FreeBackend] = []

    def start(request: Request, named: bool) -> FreeBackend:
        backends.append(FreeBackend(np.load(folder / "window.npy"), start_s))
        return backends[0]

    def believe(reader: Reader, *_: object) -> None:
        reader._proven = True

    with ExitStack() as stack:
        stack.enter_context(patch.object(driver, "find_gpus", lambda: (driver.Gpu(0, "free", 80 * 2**30),)))
        stack.enter_context(patch.dict(choice.BACKENDS, {"torch": start}))
        stack.enter_context(patch.object(runner, "check_lanes", lambda *_: None))
        stack.enter_context(patch.object(Reader, "_prove", believe))
        summary = multivstain.stain(slide, model, folder / "stain.ome.tif", backend="torch", overwrite=True)
    before = backends[0].started_at_core_s
    return {"during": before, "after": time.process_time() - before, **summary.busy_s}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--size", default=100_000, help="The slide's side, in pixels of 0.25 µm.")
@click.option("--model", default="demo", help="A model file, demo, or paper: that network with 10 markers.")
@click.option("--scratch", type=Path, help="A folder on the disk to time.  [default: the temporary folder]")
@click.option("--child", nargs=2, hidden=True)
def main(size: int, model: str, scratch: Path | None, child: tuple[str, str] | None) -> None:
    start_s = START_CORE_S / usable_cores() * (size / 100_000) ** 2
    if child:
        click.echo(json.dumps(stain_for_free(child[0], model, Path(child[1]), start_s)))
        return
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        (slide,) = generate_slides("reference", size, folder)
        model = str(generate_model(32, 10, folder)) if model == "paper" else model
        write_one_window(slide, multivstain.load_model(model), folder / "window.npy")
        command = [sys.executable, __file__, f"--size={size}", f"--model={model}", "--child", str(slide), name]
        seconds = json.loads(subprocess.check_output(command))
        held = profile_of(command, lock_only=True)
    stages = ", ".join(f"{stage} {seconds.get(stage, 0):.1f}" for stage in ("read", "stitch", "write"))
    click.echo(f"During start-up: {seconds['during']:.1f} core-seconds.")
    click.echo(f"After start-up: {seconds['after']:.1f} core-seconds ({stages}). Target: {TARGET_CORE_S}.")
    click.echo(f"Python's lock, without imports: {held.seconds:.2f} s. Target: {TARGET_LOCK_S}.\n{held.in_words()}")


if __name__ == "__main__":
    main()
