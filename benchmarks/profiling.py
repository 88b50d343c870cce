"""Where all threads of a command spend their time, by py-spy's samples."""

import subprocess
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_SAMPLES_A_SECOND = 200


@dataclass(frozen=True)
class Profile:
    """Samples by the innermost function."""

    samples: Counter[str]

    @property
    def seconds(self) -> float:
        return self.samples.total() / _SAMPLES_A_SECOND

    def in_words(self, count: int = 10) -> str:
        return "\n".join(f"{n / _SAMPLES_A_SECOND:8.2f} s  {name}" for name, n in self.samples.most_common(count))


def profile_of(command: Sequence[object], *, lock_only: bool = False, limit_s: float | None = None) -> Profile:
    """With `lock_only`, of the thread that holds Python's lock, and without imports."""
    spy = Path(sysconfig.get_path("scripts"), "py-spy")
    options = ["--nonblocking", "--function", "--format=raw", f"--rate={_SAMPLES_A_SECOND}", *["--gil"] * lock_only]
    with tempfile.TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks.txt")
        arguments = [str(part) for part in (spy, "record", *options, "-o", stacks, "--", *command)]
        ended = subprocess.run(arguments, capture_output=True, timeout=limit_s, check=False)
        if not stacks.exists():
            raise RuntimeError(f"py-spy gave no profile: {ended.stderr.decode(errors='replace')}")
        lines = stacks.read_text(errors="replace").splitlines()
    samples = Counter[str]()
    for stack, _, count in (line.rpartition(" ") for line in lines):
        is_import = "importlib" in stack
        if not (lock_only and is_import):
            samples["imports" if is_import else stack.rpartition(";")[2]] += int(count)
    return Profile(samples)
