"""Kill `mvs-run` at random moments, and check that what is finally written equals an unbroken run."""

import json
import random
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import tifffile
from inputs import generate_model

from multivstain.slides.synthetic import generate_section, write_slide

MVS_RUN = Path(sysconfig.get_path("scripts"), "mvs-run")


def levels_of(path: Path) -> list[np.typing.NDArray[np.uint8]]:
    with tifffile.TiffFile(path) as tiff:
        return [level.asarray() for level in tiff.series[0].levels]


def survive(arguments: Sequence[object], folder: Path, kills: int) -> list[float]:
    """For each output that was finished, the share that its last run found done. Any difference is an error."""

    def command(name: str) -> list[str]:
        return list(map(str, [MVS_RUN, *arguments, "-o", folder / name, "--json"]))

    started = time.perf_counter()
    subprocess.run(command("unbroken.tif"), check=True, capture_output=True)
    seconds = time.perf_counter() - started
    expected = levels_of(folder / "unbroken.tif")
    chance = random.Random(0)
    output = folder / "broken.tif"
    resumed = list[float]()
    while kills or not resumed or output.with_suffix(".tif.partial").exists():
        with subprocess.Popen(command(output.name), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                summary = process.communicate(timeout=chance.uniform(0, seconds) if kills else None)[0]
                resumed.append(json.loads(summary)["slides"][0]["resumed"])
            except subprocess.TimeoutExpired:
                process.kill()
                kills -= 1
        if output.exists():
            for found, wanted in zip(levels_of(output), expected, strict=True):
                np.testing.assert_array_equal(found, wanted)
            output.unlink()
    return resumed


@click.command(help=__doc__)
@click.option("--kills", default=50)
@click.option("--size", default=12_000)
def main(kills: int, size: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_slide(folder / "slide.tiff", generate_section(2560, 2304).rgb, size=(size, size))
        arguments = [folder / "slide.tiff", "--model", generate_model(8, 4, folder), "--tile", 1024]
        resumed = survive(arguments, folder, kills)
    inside = [share for share in resumed if share]
    click.echo(f"{kills} kills. {len(resumed)} runs finished, {len(inside)} of them from inside the slide; all equal.")


if __name__ == "__main__":
    main()
