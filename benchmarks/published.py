"""A published stainer with random weights, beside LazySlide and beside our own small network: time, memory and seams.

A slide is stained twice, the second time moved by half a window's step. The tissue cancels in their difference,
and a seam shows as a line across which that difference jumps.
"""

import json
import tempfile
from pathlib import Path

import click
import numpy as np
import tifffile
from inputs import generate_model, generate_slides
from numpy.typing import NDArray
from random_stainers import save_random
from stain import MVS_RUN, Run, timed, verdict

from multivstain.export.exporting import export
from multivstain.slides.synthetic import generate_section

TARGET_TIMES_PEER = 2

_SEAMS_SIDE = 832
_SHIFT = 96
# In µm. Nearer to its edge, a stain depends on how the image is padded.
_RIM = 32
_BACKGROUND = [1, 2]


class Programs:
    def __init__(self, name: str, peer_python: str | None, folder: Path) -> None:
        self._name = name
        self._peer_python = peer_python
        self._folder = folder
        save_random(name, folder / "weights.pth")
        self.exported = export(folder / "weights.pth", folder / "model.onnx", published=name)

    def ours(self, slide: Path, model: Path | None = None) -> Run:
        options = ["--tissue=all", "--overwrite", "--json", "-o", self._folder / "stain.ome.tif"]
        (self._folder / "stain.ome.tif").unlink(missing_ok=True)
        return timed([MVS_RUN, slide, "--model", model or self.exported.model, *options])

    def peer(self, slide: Path, *out: Path) -> Run:
        script = Path(__file__).with_name("lazyslide_peer.py")
        return timed([self._peer_python, script, self._name, self._folder / "weights.pth", slide, *out])

    def stain_by(self, program: str, slide: Path) -> NDArray[np.float64]:
        """In levels of 255."""
        if program == "mvs-run":
            self.ours(slide)
            return np.asarray(tifffile.imread(self._folder / "stain.ome.tif"), np.float64)
        self.peer(slide, self._folder / "peer.npy")
        return np.asarray(np.delete(np.load(self._folder / "peer.npy"), _BACKGROUND, 0) * 255).round()


def seams(programs: Programs, program: str, folder: Path) -> str:
    rgb = generate_section(_SEAMS_SIDE + _SHIFT, _SEAMS_SIDE + _SHIFT).rgb
    stains = []
    for start in (0, _SHIFT):
        slide = folder / f"moved-{start}.tiff"
        pixels = rgb[start:, start:][:_SEAMS_SIDE, :_SEAMS_SIDE]
        tifffile.imwrite(slide, pixels, tile=(256, 256), resolution=(4e4, 4e4), resolutionunit="centimeter")
        stains.append(programs.stain_by(program, slide))
    moved = _SHIFT // 4
    change = (stains[0][:, moved:, moved:] - stains[1][:, :-moved, :-moved])[:, _RIM:-_RIM, _RIM:-_RIM]
    jumps = [np.abs(np.diff(each, axis=1)).mean(axis=(0, 2)) for each in (change, change.swapaxes(1, 2))]
    return f"the worst line jumps by {np.max(jumps):.2f} of 255, and the mean change is {np.abs(change).mean():.2f}"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("name", type=click.Choice(["gigatime", "gigatime-flash"]))
@click.option("--size", "sizes", type=int, multiple=True, default=[1024, 3072], help="A slide's side, at 0.25 µm.")
@click.option("--peer-python", help="A Python that has lazyslide.")
@click.option("--seams/--no-seams", "with_seams", default=True)
def main(name: str, sizes: tuple[int, ...], peer_python: str | None, with_seams: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        programs = Programs(name, peer_python, folder)
        small = generate_model(16, len(programs.exported.markers), folder, network="residual")
        for size in sizes:
            (slide,) = generate_slides("reference", size, folder)
            runs = {"mvs-run": programs.ours(slide), "our own network": programs.ours(slide, small)}
            if peer_python:
                runs["LazySlide"] = programs.peer(slide)
            (summary,) = json.loads(runs["mvs-run"].stdout)["slides"]
            in_network = summary["busy_s"]["infer"] / summary["lanes"]
            click.echo(f"{size} px on {summary['backend']}, of which {in_network:.1f} s in the network:")
            for program, run in runs.items():
                click.echo(f"  {program:<16}{run.seconds:8.1f} s{run.peak_gb:8.2f} GB")
            if peer_python:
                ratio = runs["LazySlide"].seconds / runs["mvs-run"].seconds
                verdict("times LazySlide", ratio, TARGET_TIMES_PEER, at_least=True)
        for program in ["mvs-run", *["LazySlide"] * bool(peer_python)] if with_seams else []:
            click.echo(f"Seams of {program}: {seams(programs, program, folder)}")


if __name__ == "__main__":
    main()
