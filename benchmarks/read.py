"""Time decoding alone, directly and through OpenSlide, on one core and on all."""

import tempfile
import time
from pathlib import Path

import click
from inputs import generate_slides

from multivstain.geometry import Rect
from multivstain.slides.raster import Raster, read
from multivstain.slides.readers.jpeg_tiles import JpegTiles
from multivstain.slides.slide import Slide
from multivstain.workers import Spread, Workers, in_turn, usable_cores

SIDE = 8192
REPEATS = 5


def mpx_per_s(raster: Raster, spread: Spread) -> float:
    rect = Rect.sized(SIDE, SIDE) & raster.extent
    out = read(raster, rect, spread)
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        raster.read_into(rect, out, spread)
        seconds.append(time.perf_counter() - started)
    return rect.area / min(seconds) / 1e6


@click.command(help=f"{__doc__} Without SLIDES, on generated ones.")
@click.argument("slides", nargs=-1, type=Path)
def main(slides: tuple[Path, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder, Workers() as workers:
        generated = (generate_slides(case, SIDE, Path(folder))[0] for case in ("reference", "aperio", "jpeg2000"))
        for path in slides or generated:
            with Slide(path, mpp=0.25) as slide:
                level = slide.levels[0]
                ways = {"OpenSlide": level}
                if isinstance(level, JpegTiles):
                    ways = {"direct": level, "OpenSlide": level.fallback}
                for way, raster in ways.items():
                    one = mpx_per_s(raster, in_turn)
                    many = mpx_per_s(raster, workers.spread("read"))
                    click.echo(f"{path.name}, {way}: {one:.0f} Mpx/s on 1 core, {many:.0f} on {usable_cores()}")


if __name__ == "__main__":
    main()
