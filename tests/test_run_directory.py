"""Replacing a run, one writer at a time, and weights that belong to their `run.json`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import FIXTURES, SMALL, records, results, run_command  # noqa: F401

import gradloom as gl
from gradloom import nn, optim
from gradloom.train import Trainer
from gradloom.train.directory import RunDirectory

BATCHES = [gl.ones(1, 1)] * 4


def fit(directory, batches=BATCHES, **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    trainer = Trainer(model, lambda m, x: m(x).sum(), optim.SGD(model.parameters(), lr=1.0))
    return trainer.fit(batches, directory=directory, progress=False, **options)


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_a_replacement_that_fails_before_its_first_checkpoint_changes_nothing(tmp_path):
    def too_large():
        yield BATCHES[0]
        raise MemoryError

    fit(tmp_path, steps=3, config={"run": "old"}, tensorboard=True)
    before = contents(tmp_path)
    with pytest.raises(MemoryError):
        fit(tmp_path, too_large(), steps=2, overwrite=True, tensorboard=True)
    assert contents(tmp_path) == before


def test_a_kill_at_any_moment_of_a_replacement_leaves_one_whole_run(tmp_path, monkeypatch):
    run, moments = tmp_path / "run", []
    fit(run, steps=3, config={"steps": 3}, tensorboard=True)
    old_files = {path.name for path in (run / "tensorboard").iterdir()}

    def copying_first(change):
        def changed(*arguments, **options):
            # What a kill just before this change would leave.
            moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        fit(run, steps=2, config={"steps": 2}, overwrite=True, tensorboard=True)
    found = []
    for left in (*moments, run):
        found.append(steps := RunDirectory(left).read_config()["steps"])
        assert RunDirectory(left).read_weights()["weight"].item() == -steps
        assert len(RunDirectory(left).read_checkpoint()["records"]) == steps
        assert [each["loss"] for each in fit(left, steps=4, resume=True)] == [0, -1, -2, -3]
        assert not list(left.glob(".*"))
        events = {path.name for path in (left / "tensorboard").iterdir()}
        assert events and (events == old_files if steps == 3 else not events & old_files)
    assert found == sorted(found, reverse=True) and {*found} == {3, 2}


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_a_second_trainer_is_refused(tmp_path, option):
    def meanwhile():
        yield BATCHES[0]
        before = contents(tmp_path)
        with pytest.raises(FileExistsError, match="still training"):
            fit(tmp_path, steps=3, **{option: True})
        assert contents(tmp_path) == before
        yield BATCHES[0]

    assert len(fit(tmp_path, meanwhile(), steps=2, checkpoint_every=1)) == 2
    assert len(fit(tmp_path, steps=3, **{option: True})) == 3


def test_a_live_run_refuses_the_command_and_a_killed_one_does_not(gradloom):
    # Where it can, the run has a child that outlives it, as a loader's worker may.
    code = """
import os, sys, gradloom as gl
from gradloom.train import Trainer
def waiting():
    if not hasattr(os, "fork") or not os.fork():
        print("training", flush=True)
    sys.stdin.read()
    yield os._exit(0)
model = gl.nn.Linear(1, 1)
Trainer(model, None, gl.optim.SGD(model.parameters())).fit(waiting(), steps=1, directory="run")
"""
    again = "train", "a.txt", "--out", "run", "--overwrite", "--steps", 2, *SMALL
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as live:
        assert live.stdout.readline() == "training\n"
        assert "run is in use by a run that is still training" in gradloom(*again, fails=True)
        live.kill()
        live.wait()
        gradloom(*again)
    assert len(records("run")) == 2


def edit(change):
    header = json.loads(Path("run/run.json").read_text())
    change(header["config"])
    Path("run/run.json").write_text(json.dumps(header))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["settings"].update(heads=2), "heads was 4, and is now 2"),
        (lambda config: config["vocabulary"].reverse(), "the vocabulary differs"),
    ],
)
def test_weights_refuse_an_edited_config(gradloom, change, message):
    gradloom("train", "a.txt", "--out", "run", "--model", "gpt", "--steps", 1, *SMALL)
    edit(lambda config: config["settings"].update(steps=2))
    gradloom("train", "a.txt", "--out", "run", "--resume")
    before = results("run")
    edit(change)
    for command in (
        ["generate", "run", "--prompt", "le"],
        ["export", "run", "--format", "hf"],
        ["train", "a.txt", "--out", "run", "--resume", "--steps", 3],
    ):
        assert message in gradloom(*command, fails=True)
    assert results("run") == before


def test_stored_labels_are_still_understood(gradloom):
    shutil.copytree(FIXTURES / "run-format-1-labelled", "run")
    command = "generate", "run", "--prompt", "le", "--temperature", 0
    assert gradloom(*command).startswith("le café est prêt\n")
    edit(lambda config: config["vocabulary"].reverse())
    assert "the vocabulary differs" in gradloom(*command, fails=True)
