"""A run's folder: what it holds, and whether a run in it may start or go on."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from multivstain.errors import MvsError
from multivstain.files import check_replaceable, written_whole
from multivstain.locks import claimed
from multivstain.toml import read_toml
from multivstain.train.checkpoint import load_checkpoint
from multivstain.train.settings import Settings, option_of, read_settings

_ANEW = "or start anew, in another folder or with --overwrite."
# A settings.toml that a run wrote gives every setting. One that lacks any of these is taken for the user's own.
_ALWAYS_WRITTEN = {"seed", "restain", "width"}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def best(self) -> Path:
        return self.path / "best.pt"

    @property
    def last(self) -> Path:
        return self.path / "last.pt"

    @property
    def settings(self) -> Path:
        return self.path / "settings.toml"

    @property
    def curves(self) -> Path:
        return self.path / "tensorboard"

    @property
    def examples(self) -> Path:
        return self.path / ".examples"

    def of_marker(self, index: int) -> RunFolder:
        return RunFolder(self.path / f"marker-{index + 1}")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, and clear away scratch files: also those that a killed run left."""
        with claimed(self.last):
            try:
                self._clear_scratch()
                yield
            finally:
                self._clear_scratch()

    def check(self, settings: Settings, *, overwrite: bool, resume: bool) -> None:
        """An unfinished run goes on if its settings are the same. A finished one is replaced only on request."""
        inputs = [Path(settings.init)] if settings.init else []
        if not overwrite and self._holds_users_settings() and not self._says(settings):
            check_replaceable(self.settings, overwrite=False)
        if overwrite and resume:
            raise MvsError("--overwrite starts anew, and --resume goes on.\nGive only one of them.")
        written = self._checkpoints()
        if not overwrite and written and self.settings.exists() and (resume or not self._finished()):
            self._require_same(settings)
            return
        for path in written:
            check_replaceable(path, overwrite=overwrite, inputs=inputs)

    def begin(self, settings: Settings, *, overwrite: bool) -> None:
        """Nothing of a replaced run may stay, or it could be taken for part of the new one."""
        if overwrite:
            for folder in self._with_members():
                folder.last.unlink(missing_ok=True)
                folder.best.unlink(missing_ok=True)
                for events in folder.curves.glob("events.out.tfevents.*"):
                    events.unlink()
        if not self._says(settings):
            with written_whole(self.settings, overwrite=True) as partial:
                partial.write_bytes(msgspec.toml.encode(settings))

    def state(self, data_digest: str) -> dict[str, Any] | None:
        """What last.pt says of its run, which must have had the same data."""
        if not self.last.exists():
            return None
        run = load_checkpoint(self.last).run
        if run is None or run["data"] != data_digest:
            raise MvsError(f"{self.last} was trained on other pairs, or they have changed.\nRestore them, {_ANEW}")
        return run

    def note(self) -> str:
        """The note of the run that is going on, if there is one."""
        for folder in self._with_members():
            if folder.last.exists():
                return load_checkpoint(folder.last).card.note
        return ""

    def _holds_users_settings(self) -> bool:
        """Whether settings.toml is the user's own, and no run has begun from it."""
        if not self.settings.exists() or self.last.exists():
            return False
        return not _ALWAYS_WRITTEN.issubset(read_toml(self.settings))

    def _says(self, settings: Settings) -> bool:
        """Whether settings.toml already gives `settings`. Then it stays as it is, with its comments."""
        try:
            said = read_settings(self.settings).with_paths(lambda path: str(Path(path).resolve()))
        except MvsError:
            return False
        # A parent decides these settings, whatever a file says.
        inherited = {name: getattr(settings, name) for name in ("network", "width", "head") if settings.init}
        return msgspec.structs.replace(said, **inherited) == settings

    def _require_same(self, settings: Settings) -> None:
        kept = read_toml(self.settings)
        for name, value in msgspec.structs.asdict(settings).items():
            if kept.get(name, value) != value:
                raise MvsError(
                    f"{self.path} holds a run with {option_of(name)} {kept[name]}, and not {value}.\n"
                    f"Go on with --resume and no other setting, {_ANEW}"
                )

    def _checkpoints(self) -> list[Path]:
        paths = []
        for folder in self._with_members():
            paths += [path for path in (folder.best, folder.last) if path.exists()]
        return paths

    def _finished(self) -> bool:
        if not self.last.exists():
            return False
        run = load_checkpoint(self.last).run or {}
        return not run.get("learner")

    def _with_members(self) -> list[RunFolder]:
        """This folder, and those of each marker of a singleplex run."""
        return [self, *(RunFolder(path) for path in self.path.glob("marker-[0-9]*"))]

    def _clear_scratch(self) -> None:
        shutil.rmtree(self.examples, ignore_errors=True)
        for folder in self._with_members():
            for partial in folder.path.glob("*.pt.*.partial"):
                partial.unlink()
