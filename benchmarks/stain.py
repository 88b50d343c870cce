"""Time `mvs-run` as a whole process, beside a plain PyTorch loop and MONAI, and check the speed targets."""

import json
import math
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil
from inputs import CASES, generate_model, generate_slides
from peers import SIDES, TILE

import multivstain
from multivstain.geometry import round_up
from multivstain.workers import usable_cores

MVS_RUN = str(Path(sysconfig.get_path("scripts"), "mvs-run"))
API = "import sys, multivstain; multivstain.stain(sys.argv[1], sys.argv[2], sys.argv[3], backend=sys.argv[4])"
STAGES = ("start", "tissue", "read", "infer", "stitch", "write")

TARGET_HELP_S = 0.3
TARGET_CPU = {"size": 20_000, "times plain": 4, "GB": 3}
TARGET_GPU = {"size": 100_000, "seconds": 6.5, "GB": 8}
TARGET_TIMES_REFERENCE = 2


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_gb: float
    stdout: str


def timed(command: Sequence[object], status: int = 0, limit_s: float = math.inf) -> Run:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        peak = 0
        process = psutil.Popen([str(part) for part in command], stdout=out, stderr=err)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # On Windows a command is a launcher, and the work is done by its child.
                family = [process, *(process.children(recursive=True) if psutil.WINDOWS else ())]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            if time.perf_counter() - started > limit_s:
                process.kill()
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        out.seek(0), err.seek(0)
        if process.returncode != status:
            raise click.ClickException(
                f"Exit code {process.returncode} after {seconds:.0f} s.\n{out.read()}{err.read()}"
            )
        return Run(seconds, peak / 1e9, out.read())


def peer_job(summaries: Sequence[dict[str, Any]], model_path: str) -> dict[str, Any]:
    model = multivstain.load_model(model_path)
    slides = []
    downscale = model.card.geometry.downscale
    for summary in summaries:
        with multivstain.open(summary["output"]) as stain:
            mask = stain.mask
            source = stain.provenance
        job = {"path": summary["slide"], "origin": source["source_origin_px"]}
        job["scale"] = summary["mpp"][0] / downscale / source["source_mpp"][0]
        for peer, side in SIDES.items():
            parts = (cell & mask.extent for cell in mask.extent.squares(side // downscale))
            stained = (part.scaled(downscale) for part in parts if mask.touched_by(part).any())
            job[peer] = [(r.left, r.top, round_up(r.width, TILE), round_up(r.height, TILE)) for r in stained]
        slides.append(job)
    device = "cpu" if summaries[0]["backend"] == "cpu" else "cuda"
    settings = model.card.training.settings
    if not {"width", "head"} <= settings.keys() or settings.get("backbone"):
        raise click.ClickException("The peers can only run a plain network from mvs-train. Pass --no-peers.")
    shape = {name: value for name, value in settings.items() if name in ("network", "width", "head", "singleplex")}
    shape |= {"input_mpp": model.card.geometry.input_mpp}
    return {
        "slides": slides,
        "threads": usable_cores(),
        "device": device,
        "markers": len(model.markers),
        "shape": shape,
    }


def measure(
    slides: Sequence[Path], model: str, backend: str, options: Sequence[str], *, peers: bool, repeats: int, folder: Path
) -> dict[str, list[Run]]:
    """The programs take turns, so that a busy spell of the machine costs each alike."""
    ours = [MVS_RUN, *slides, "--model", model, "--backend", backend, *options, "-o", folder, "--json"]
    runs: dict[str, list[Run]] = {}
    for _ in range(repeats):
        runs.setdefault("mvs-run", []).append(timed(ours))
        others: dict[str, list[object]] = {}
        if peers:
            job = peer_job(json.loads(runs["mvs-run"][-1].stdout)["slides"], model)
            (folder / "job.json").write_text(json.dumps(job))
            if len(slides) == 1 and not options:
                others["multivstain.stain"] = [sys.executable, "-c", API, slides[0], model, folder / "api.tif", backend]
            others |= {
                name: [sys.executable, Path(__file__).with_name("peers.py"), name, folder / "job.json"]
                for name in SIDES
            }
        for name, command in others.items():
            runs.setdefault(name, []).append(timed(command))
        for path in folder.iterdir():
            path.unlink()
    return runs


def median_s(runs: Sequence[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def report(title: str, runs: dict[str, list[Run]]) -> None:
    ours = sorted(runs["mvs-run"], key=lambda run: run.seconds)[len(runs["mvs-run"]) // 2]
    summaries = json.loads(ours.stdout)["slides"]
    first = summaries[0]
    area = sum(summary["stained_mm2"] for summary in summaries)
    click.echo(f"\n{title}: {area:.1f} mm² on {first['backend']}, {usable_cores()} cores, {first['decoder']} decoding")
    click.echo(f"  {'program':<18}{'median s':>10}{'range':>16}{'peak GB':>9}{'× mvs-run':>11}")
    for name, each in runs.items():
        span = f"{min(run.seconds for run in each):.1f} to {max(run.seconds for run in each):.1f}"
        peak = max(run.peak_gb for run in each)
        ratio = median_s(each) / median_s(runs["mvs-run"])
        click.echo(f"  {name:<18}{median_s(each):>10.1f}{span:>16}{peak:>9.2f}{ratio:>11.2f}")
    # How many of each stage can run at once.
    width = dict.fromkeys(STAGES, usable_cores()) | {"start": 1, "infer": first["lanes"]}
    busy = {stage: sum(summary["busy_s"].get(stage, 0) for summary in summaries) / width[stage] for stage in STAGES}
    busy = {"imports": ours.seconds - sum(summary["seconds"] for summary in summaries)} | busy
    shares = ", ".join(f"{stage} {seconds:.2f} s ({seconds / ours.seconds:.0%})" for stage, seconds in busy.items())
    click.echo(f"  stages, which overlap: {shares}")


def verdict(what: str, value: float, target: float, *, at_least: bool = False) -> None:
    met = value >= target if at_least else value <= target
    click.echo(
        f"  {'met' if met else 'MISSED':<7}{what}: {value:.2f}, target {'at least' if at_least else 'at most'} {target}"
    )


def check_targets(results: dict[str, dict[str, list[Run]]], size: int) -> None:
    click.echo("\nTargets")
    verdict("mvs-run --help, seconds", median_s([timed([MVS_RUN, "--help"]) for _ in range(5)]), TARGET_HELP_S)
    if not (reference := results.get("reference")):
        return
    ours = reference["mvs-run"]
    target = TARGET_CPU if json.loads(ours[0].stdout)["slides"][0]["backend"] == "cpu" else TARGET_GPU
    if size == target["size"]:
        verdict("peak GB", max(run.peak_gb for run in ours), target["GB"])
        if "seconds" in target:
            verdict("seconds (on an H100)", median_s(ours), target["seconds"])
        elif "plain" in reference:
            verdict(
                "times the plain loop",
                median_s(reference["plain"]) / median_s(ours),
                target["times plain"],
                at_least=True,
            )
    for name in [name for name in results if name not in ("reference", "jpeg2000", "openslide", "webp")]:
        verdict(
            f"{name}, times the reference", median_s(results[name]["mvs-run"]) / median_s(ours), TARGET_TIMES_REFERENCE
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--slide", type=Path, help="Your own slide, instead of generated ones.")
@click.option("--mpp", help="Its pixel size, if the file lacks one.")
@click.option("--model", default="demo", help="A model file, demo, or paper: that network with random weights.")
@click.option("--width", default=32, help="The width of the paper's network, which gets 10 markers.")
@click.option("--backend", default="auto")
@click.option("--size", default=20_000, help="The generated tissue, as a square's side in pixels of 0.25 µm.")
@click.option("--case", "cases", type=click.Choice([*CASES, "all"]), multiple=True, default=["reference"])
@click.option("--peers/--no-peers", default=True, help="Also time the Python API, the plain loop and MONAI.")
@click.option("--repeats", type=click.IntRange(1), default=3)
@click.option("--scratch", type=Path, help="A folder on the disk to time.  [default: the temporary folder]")
def main(
    slide: Path | None,
    mpp: str | None,
    model: str,
    width: int,
    backend: str,
    size: int,
    cases: Sequence[str],
    peers: bool,
    repeats: int,
    scratch: Path | None,
) -> None:
    results = {}
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        (folder / "out").mkdir()
        model = str(generate_model(width, 10, folder)) if model == "paper" else model
        for case in ["own"] if slide else CASES if "all" in cases else cases:
            slides = [slide] if slide else generate_slides(case, size, folder)
            options = (("--mpp", mpp) if mpp else ()) if slide else CASES[case].options
            results[case] = measure(
                slides, model, backend, options, peers=peers, repeats=repeats, folder=folder / "out"
            )
            report(slide.name if slide else f"{case} ({CASES[case].description})", results[case])
            for path in folder.glob("*.tiff"):
                path.unlink()
    check_targets(results, size)


if __name__ == "__main__":
    main()
