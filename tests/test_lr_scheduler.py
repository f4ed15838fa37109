"""Every schedule gives PyTorch's rates, and resumes from plain values."""

import json

import numpy as np
import pytest
import torch
from modes import replayed

import gradloom as gl
from gradloom.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [7, 0, 2, 2], 0.5),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda n: n / 5, lambda n: 0.9**n]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.0, 12),
    "constant": lambda s, o: s.ConstantLR(o, 0.25, 4),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6, 0.01),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.01),
    "even restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 4),
    "one cycle": lambda s, o: s.OneCycleLR(o, [1.0, 2.0], total_steps=20),
    "three phases": lambda s, o: s.OneCycleLR(
        o, 1.0, epochs=3, steps_per_epoch=7, anneal_strategy="linear", three_phase=True
    ),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, 1, 4), s.ConstantLR(o), s.CosineAnnealingLR(o, 9)], [4, 11]
    ),
    "polynomial": lambda s, o: s.PolynomialLR(o, 12, 2.0),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda n: 1 - 1 / (n + 3)),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.1, [1.0, 2.0], 3, 2, "triangular2"),
    "scaled cycles": lambda s, o: s.CyclicLR(o, 0.1, 1.0, 4, mode="exp_range", gamma=0.9),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o), s.ExponentialLR(o, 0.9)]),
    "swa": lambda s, o: (gl if s is lr_scheduler else torch).optim.swa_utils.SWALR(o, 0.3, 12),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[1e-3, 0]),
    "plateau of a score": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 0, 0.5, "abs"),
}
METRICS = [5, 4, 4, 4.2, 4, 3, 3, 3, 6, 6.2, float("nan"), 2, 2, 2, 2, 2, 7, 2, 2, 2]


def optimizer_of(library, name="SGD"):
    first, second = (library.tensor([1.0], requires_grad=True) for _ in range(2))
    return getattr(library.optim, name)([{"params": first}, {"params": second, "lr": 0.5}], lr=0.1)


def run(scheduler, steps):
    rows = []
    for number in steps:
        groups = scheduler.optimizer.param_groups
        assert scheduler.get_last_lr() == [group["lr"] for group in groups]
        rows.append([[g["lr"], g.get("momentum", 0), *g.get("betas", ())] for g in groups])
        scheduler.step(*[METRICS[number]] * ("Plateau" in type(scheduler).__name__))
    return rows


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_matches_pytorch_across_a_resume(name, optimizer):
    theirs, first, second, third = (
        SCHEDULES[name](library.optim.lr_scheduler, optimizer_of(library, optimizer))
        for library in (torch, gl, gl, gl)
    )
    rows = run(first, range(8))
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    rows += run(second, range(8, 20))
    expected = run(theirs, range(8))
    third.optimizer.load_state_dict(theirs.optimizer.state_dict())
    third.load_state_dict(theirs.state_dict())
    expected += run(theirs, range(8, 20))
    np.testing.assert_allclose(rows, expected, rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose(run(third, range(8, 20)), expected[8:], rtol=1e-12, atol=1e-15)


def test_schedules_compound_and_restarts_take_fractions():
    rates = []
    for library in (torch, gl):
        module, optimizer = library.optim.lr_scheduler, optimizer_of(library)
        schedulers = [module.ExponentialLR(optimizer, 0.9), module.StepLR(optimizer, 2)]
        for scheduler in schedulers * 5:
            scheduler.step()
        restarts = module.CosineAnnealingWarmRestarts(optimizer_of(library), 2, 2)
        restarts.step(7.25)
        rates.append([optimizer.param_groups[0]["lr"], *restarts.get_last_lr()])
    np.testing.assert_allclose(*rates, rtol=1e-12)


def test_warmup_cosine():
    scheduler = lr_scheduler.WarmupCosineLR(optimizer_of(gl), 2, 6, min_factor=0.2)
    factors = [row[1][0] / 0.5 for row in run(scheduler, range(8))]
    assert factors == pytest.approx([0.5, 1, 1, 0.882843, 0.6, 0.317157, 0.2, 0.2], abs=1e-6)


def test_last_epoch_resumes():
    optimizer = optimizer_of(gl)
    with pytest.raises(KeyError, match="initial_lr"):
        lr_scheduler.ExponentialLR(optimizer, 0.5, last_epoch=2)
    run(lr_scheduler.ExponentialLR(optimizer, 0.5), range(3))
    assert lr_scheduler.ExponentialLR(optimizer, 0.5, last_epoch=2).get_last_lr()[1] == 0.5**4


class Halving(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [group["lr"] / 2 for group in self.optimizer.param_groups]


@pytest.mark.parametrize("steps", [1, 3, 4, 9, 15])
@pytest.mark.parametrize("name", [*(n for n in SCHEDULES if "plateau" not in n), "own"])
def test_a_sequence_resumes_where_its_steps_lead(name, steps):
    def sequence(last_epoch):
        optimizer = optimizer_of(gl)
        part = SCHEDULES.get(name, lambda s, o: Halving(o))(lr_scheduler, optimizer)
        parts = [lr_scheduler.ConstantLR(optimizer), part]
        return lr_scheduler.SequentialLR(optimizer, parts, [3], last_epoch)

    expected = run(sequence(-1), range(20))[steps:]
    np.testing.assert_allclose(run(sequence(steps - 1), range(steps, 20)), expected, rtol=1e-12)


def test_a_sequence_resumes_far_on_without_taking_every_step():
    optimizer, seen = optimizer_of(gl), []

    def factor(epoch):
        seen.append(epoch)
        assert len(seen) < 10
        return 1 / (epoch + 1)

    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.LambdaLR(optimizer, [factor, abs])]
    sequence = lr_scheduler.SequentialLR(optimizer, parts, [2], last_epoch=10**9)
    assert sequence.get_last_lr()[0] == pytest.approx(0.1 / 10**9, rel=1e-12, abs=0)


@pytest.mark.parametrize("name", ["step", "sequential", "plateau"])
def test_step_is_refused_in_a_trace(name):
    scheduler = SCHEDULES[name](lr_scheduler, optimizer_of(gl))
    with pytest.raises(gl.CompileError, match=r"scheduler\.step\(\) outside"):
        replayed(lambda: scheduler.step(*[1.0] * (name == "plateau")))()
    assert scheduler.last_epoch == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda s, o: s.StepLR(o, 0),
        lambda s, o: s.StepLR(o.param_groups, 1),
        lambda s, o: s.LambdaLR(o, [abs]),
        lambda s, o: s.OneCycleLR(o, 1.0),
        lambda s, o: run(s.OneCycleLR(o, 1.0, 5), range(6)),
        lambda s, o: s.SequentialLR(o, [s.ConstantLR(o)], [3]),
        lambda s, o: s.SequentialLR(o, [s.ReduceLROnPlateau(o)], []),
        lambda s, o: s.ReduceLROnPlateau(o, factor=1),
        lambda s, o: s.WarmupCosineLR(o, -1, 5),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(ValueError, match="expected"):
        build(lr_scheduler, optimizer_of(gl))
