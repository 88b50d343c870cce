"""Runs that are stopped, killed, or spread over processes."""

import os
import signal
import subprocess

import pytest
import torch
from support import command_path, run_command, tiny_encoder

from multivstain.errors import MvsError
from multivstain.train import loop, trainer
from multivstain.train.checkpoint import load_checkpoint
from multivstain.train.run_folder import RunFolder
from multivstain.train.settings import Settings
from multivstain.train.step import Learner

QUICK = {"width": 4, "batch": 2, "crop": 256, "steps": 6, "validate_every": 2}
OPTIONS = ["--method", "pix2pix", "--width", "4", "--batch", "4", "--crop", "256", "--validate-every", "3"]


class KilledError(BaseException):
    pass


@pytest.fixture(autouse=True)
def small_encoder(monkeypatch):
    encoder = tiny_encoder()
    monkeypatch.setattr(loop, "load_encoder", lambda *_: encoder)


def assert_same_run(first, second):
    for name in ("best.pt", "last.pt"):
        one = load_checkpoint(first / name)
        other = load_checkpoint(second / name)
        assert one.card == other.card
        torch.testing.assert_close(one.translator.state_dict(), other.translator.state_dict(), rtol=0, atol=0)


def interrupted(patch, owner, name, call, action):
    """Have `action` happen before that call of the function."""
    original = getattr(owner, name)
    calls = iter(range(1, 1000))

    def replacement(*arguments):
        if next(calls) == call:
            action()
        return original(*arguments)

    patch.setattr(owner, name, replacement)


def kill():
    raise KilledError


@pytest.mark.parametrize(
    ("settings", "owner", "name", "call"),
    [
        ({"method": "multi-v-stain", "acp_images": 3}, Learner, "step", 6),
        ({"method": "multi-v-stain", "warm_up": 0.6}, Learner, "step", 3),
        ({"method": "residual", "width": 8}, Learner, "step", 4),
        ({"method": "regression", "singleplex": True}, Learner, "step", 10),
        # Between best.pt and last.pt, the first time and the second.
        ({"method": "regression"}, trainer, "save_checkpoint", 2),
        ({"method": "regression"}, trainer, "save_checkpoint", 4),
    ],
)
def test_a_killed_run_goes_on_to_exactly_the_same_weights(table, tmp_path, settings, owner, name, call):
    settings = Settings(**QUICK | settings)
    loop.train(table, tmp_path / "whole", settings, note="Kept.")
    with pytest.MonkeyPatch.context() as patch:
        interrupted(patch, owner, name, call, kill)
        with pytest.raises(KilledError):
            loop.train(table, tmp_path / "broken", settings, note="Kept.")
    loop.train(table, tmp_path / "broken", settings, note="Kept.")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_sigterm_writes_last_and_only_the_same_run_goes_on_from_it(table, tmp_path, monkeypatch):
    run = tmp_path / "run"
    settings = Settings(**QUICK)
    interrupted(monkeypatch, Learner, "step", 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(MvsError, match="Stopped at step 3"):
        loop.train(table, run, settings, note="Kept.")
    assert load_checkpoint(run / "last.pt").card.training.step == 3
    with pytest.raises(MvsError, match="--seed 0, and not 1"):
        loop.train(table, run, Settings(seed=1, **QUICK))
    other = table.with_name("other.csv")
    other.write_text(table.read_text().replace("1.ome", "0.ome"))
    with pytest.raises(MvsError, match="other pairs"):
        loop.train(other, run, settings)
    with RunFolder(run).held(), pytest.raises(MvsError, match="Another run"):
        loop.train(table, run, settings)
    loop.train(table, run, settings)
    loop.train(table, tmp_path / "whole", settings, note="Kept.")
    assert_same_run(tmp_path / "whole", run)
    with pytest.raises(MvsError, match="already exists"):
        loop.train(table, run, settings)
    resumed = loop.train(table, run, settings, resume=True)
    assert resumed.best_step == load_checkpoint(run / "best.pt").card.training.step


def test_the_command_resumes_after_kill_9_with_the_settings_that_it_kept(table, tmp_path):
    arguments = [table, *OPTIONS, "--steps", "24", "-o"]
    with subprocess.Popen(
        [command_path("mvs-train"), *arguments, tmp_path / "broken"], stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if line.startswith(b"Step 6"))
        process.kill()
    assert "Going on from step" in run_command("mvs-train", table, "-o", tmp_path / "broken", "--resume").stderr
    assert not (tmp_path / "broken" / ".examples").exists()
    assert run_command("mvs-train", *arguments, tmp_path / "whole").returncode == 0
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_two_processes_share_each_batch_and_keep_the_same_weights(table, tmp_path):
    (tmp_path / "both.py").write_text(
        """
import sys, torch
from multivstain.cli.train import main
from multivstain.train.step import Learner

step = Learner.step
def recorded(self, batch, number):
    losses = step(self, batch, number)
    weights = [p.detach() for part in (self.network, self._discriminator) for p in part.parameters()]
    torch.save((batch.he, weights), f"{sys.path[0]}/rank-{self._team.rank}.pt")
    return losses
Learner.step = recorded
main()
"""
    )
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run_command(
        "torchrun", *launch, tmp_path / "both.py", table, *OPTIONS, "--steps", "4", "-o", tmp_path / "run"
    )
    assert result.returncode == 0, result.stderr
    first_crops, first_weights = torch.load(tmp_path / "rank-0.pt")
    second_crops, second_weights = torch.load(tmp_path / "rank-1.pt")
    assert len(first_crops) == len(second_crops) == 2
    assert not torch.equal(first_crops, second_crops)
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)
    assert result.stdout.count("Wrote") == 1
    assert load_checkpoint(tmp_path / "run" / "last.pt").card.training.step == 4
