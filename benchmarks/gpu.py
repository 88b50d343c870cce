"""Check and time everything that runs on a GPU, and write one report. It needs no data, and goes on past a failure.

Without a GPU it does the same on the CPU. The report names no file of yours, so it can be sent on.
"""

import json
import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import click
import numpy as np
import tifffile
from inputs import generate_pairs, generate_slides
from profiling import profile_of
from stain import timed

from multivstain.runtime.backends.cuda.driver import find_gpus

HERE = Path(__file__).parent
SCRIPTS = Path(sysconfig.get_path("scripts"))
TARGETS = "Targets on an H100 with 16 cores: 13 s and 8 GB, then 6.5 s and 4 GB; 1.3 times that for other slides' area."

# So that one step which hangs leaves time for the others.
_MOST_STEP_S = 100
_SMALL_SIZE, _AGREEMENT_SIZE = 2048, 12_000
_PROFILED = "import sys, multivstain; multivstain.stain(sys.argv[1], 'demo', sys.argv[2], overwrite=True)"


@dataclass
class Trial:
    """Its steps run other processes, so that a crash in a GPU's library ends only that step."""

    folder: Path
    size: int
    ends_at: float
    # Until the doctor has said which of them work.
    backends: list[str] = field(default_factory=lambda: ["auto"])

    def steps(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield "The machine, and its back ends", self.doctor
        yield "The reference slide", partial(self.speed, "reference", 1)
        yield "Its profile, over all threads", self.profile
        for case in ("20x", "aperio"):
            yield f"Agreement with the CPU: {case}", partial(self.agreement, case)
        yield "The tests that need a GPU", self.tests
        yield "A 20x slide", partial(self.speed, "20x", 1)
        # The slide around them has eight times their area.
        yield "Scattered biopsies", partial(self.speed, "biopsies", 0.4)
        yield "A training step of the paper's method", self.train_step
        yield "Training: residual", self.training
        yield "Training: a teacher", partial(self.training, str(self.folder / "0.tif"), "--teacher=demo")
        yield "Training: a backbone", lambda: self.training(f"--backbone={self._random_backbone()}")

    def doctor(self) -> str:
        found = json.loads(self._output([SCRIPTS / "mvs-doctor", "--json"]))
        working = [check["backend"] for check in found["checks"] if not check["problem"]]
        self.backends = [name for name in working if name != "cpu"] or ["cpu"]
        return json.dumps(found, indent=1)

    def tests(self) -> str:
        files = [HERE.parent / f"tests/runtime/test_{name}.py" for name in ("backends", "gpu_decoding")]
        return self._output([sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "real_gpu", *files])

    def agreement(self, case: str) -> str:
        (slide,) = generate_slides(case, min(self.size, _AGREEMENT_SIZE), self.folder)

        def stain(backend: str, decode: str) -> np.typing.NDArray[np.int16]:
            self._output(self._run(slide, backend, f"--decode={decode}"))
            return tifffile.imread(self.folder / "stain.ome.tif").astype(np.int16)

        expected = stain("cpu", "cpu")

        def line(backend: str, decode: str) -> str:
            difference = np.abs(stain(backend, decode) - expected)
            most = difference.max()
            mean = difference.mean()
            return f"{backend}, --decode {decode}: off by {most} of 255 at most, and {mean:.3f} on average"

        return "\n".join(_tried(partial(line, name, decode)) for name in self.backends for decode in ("cpu", "auto"))

    def speed(self, case: str, share: float) -> str:
        slide = (
            self._reference
            if case == "reference"
            else generate_slides(case, max(_SMALL_SIZE, round(share * self.size)), self.folder)[0]
        )

        def line(backend: str) -> str:
            run = timed(self._run(slide, backend), limit_s=self._left_s)
            (done,) = json.loads(run.stdout)["slides"]
            stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in done["busy_s"].items())
            return (
                f"{done['backend']}, {done['decoder']} decoding: {done['stained_mm2']:.0f} mm² in {run.seconds:.1f} s "
                f"and {run.peak_gb:.1f} GB. Seconds by stage: {stages}."
            )

        return "\n".join(_tried(partial(line, name)) for name in (self.backends if case == "reference" else ["auto"]))

    def profile(self) -> str:
        command = [sys.executable, "-c", _PROFILED, self._reference, self.folder / "stain.ome.tif"]
        return profile_of(command, limit_s=self._left_s).in_words(25)

    def train_step(self) -> str:
        small = ["--batch=2", "--crop=256", "--markers=1", "--untimed=1", "--steps=1"] if self._is_small else []
        return self._output([sys.executable, HERE / "train_step.py", *small])

    def training(self, *options: str) -> str:
        budget = ["--steps=2", "--batch=2", "--crop=256"] if self._is_small else ["--steps=200"]
        command = [SCRIPTS / "mvs-train", self._pairs, *options, *budget, "-o", self.folder / "run", "--overwrite"]
        found = json.loads(self._output([*command, "--json"]))
        return f"{' '.join(budget)}: {found['seconds']:.1f} s, validation r {found['validation_pearson']}"

    @property
    def _is_small(self) -> bool:
        return self.size <= _SMALL_SIZE or not find_gpus()

    @property
    def _left_s(self) -> float:
        return min(_MOST_STEP_S, self.ends_at - time.monotonic())

    @cached_property
    def _reference(self) -> Path:
        return generate_slides("reference", self.size, self.folder)[0]

    @cached_property
    def _pairs(self) -> Path:
        return generate_pairs(self.folder)

    def _random_backbone(self) -> Path:
        """Random weights take as long as pretrained ones."""
        import timm
        import torch

        architecture = "test_resnet" if self._is_small else "convnext_tiny"
        torch.save(timm.create_model(architecture).state_dict(), self.folder / "backbone.pt")
        config = {"architecture": architecture, "mean": [0.5] * 3, "std": [0.25] * 3}
        (self.folder / "config.json").write_text(json.dumps(config))
        return self.folder / "backbone.pt"

    def _run(self, slide: Path, backend: str, *options: str) -> list[object]:
        (out := self.folder / "stain.ome.tif").unlink(missing_ok=True)
        return [SCRIPTS / "mvs-run", slide, "--model=demo", f"--backend={backend}", *options, "-o", out, "--json"]

    def _output(self, command: Sequence[object]) -> str:
        return timed(command, limit_s=self._left_s).stdout.strip()


def _tried(work: Callable[[], str]) -> str:
    try:
        return work()
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {str(error)[-3000:]}"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("-o", "--out", type=Path, default="gpu-report.md")
@click.option("--size", type=int, help="The reference slide's side.  [default: 100,000 with a GPU, else 2,048]")
@click.option("--minutes", default=7.5, help="Steps that have not begun by then are left out.")
@click.option("--scratch", type=Path, help="A folder on the disk to time.  [default: the temporary folder]")
def main(out: Path, size: int | None, minutes: float, scratch: Path | None) -> None:
    parts = [f"# Multi-V-Stain on {', '.join(gpu.name for gpu in find_gpus()) or 'a CPU'}", TARGETS]
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        trial = Trial(Path(folder), size or (100_000 if find_gpus() else _SMALL_SIZE), time.monotonic() + 60 * minutes)
        for title, step in trial.steps():
            click.echo(title, err=True)
            text = _tried(step) if time.monotonic() < trial.ends_at else "LEFT OUT: the time was up."
            for private in (folder, str(HERE.parent.resolve()), sys.prefix, str(Path.home())):
                text = text.replace(private + os.sep, "")
            parts.append(f"## {title}\n\n```\n{text}\n```")
            out.write_text("\n\n".join(parts) + "\n", "utf-8")
    click.echo(f"Wrote {out}.")
    sys.exit(any(word in part for part in parts for word in ("FAILED", "LEFT OUT")))


if __name__ == "__main__":
    main()
