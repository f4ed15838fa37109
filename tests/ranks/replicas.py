"""Data parallelism, alone and over tensor parallelism, against one process."""

import copy
import warnings

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim, parallel
from ranks import FULL, MODES, close, raises, same_model


def network():
    gl.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.25), nn.Tanh(), nn.Linear(7, 3))


def batch(rows=7):
    target = gl.randint(3, (rows,))
    target[:2] = -100
    return gl.randn(rows, 4), target


def case_unequal_batches_and_sharded_state(world):
    batches = [batch() for _ in range(20)]
    # The first rank's rows are all ignored, and with three ranks another has none.
    shares = [2, 5, 0, 3][: world.size]
    for wrap in MODES:
        whole, model = network(), network()
        nn.init.constant_(model[0].bias, world.rank) if world.rank else None
        replicas = parallel.DataParallel(model, world, shares, bucket_bytes=100)
        optimizers = [optim.AdamW(each.parameters(), lr=0.01) for each in (whole, model)]
        parallel.shard_optimizer(optimizers[1], world)

        def reference(batch, whole=whole, optimizer=optimizers[0]):
            optimizer.zero_grad()
            (loss := F.cross_entropy(whole(batch[0]), batch[1])).backward()
            nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        def step(batch, replicas=replicas, optimizer=optimizers[1]):
            optimizer.zero_grad()
            with replicas.part_of(batch) as (x, y):
                loss = replicas.backward(F.cross_entropy(replicas.model(x), y), (y != -100).sum())
            nn.utils.clip_grad_norm_(replicas.model.parameters(), 0.5)
            optimizer.step()
            return loss

        losses = []
        for function in (reference, wrap(step)):
            gl.manual_seed(2)
            losses.append(gl.stack([function(each) for each in batches]))
        close(*losses)
        same_model(model, whole)
        held = sum(state["exp_avg"].numel() for state in optimizers[1].state.values())
        assert sum(world.all_gather_object(held)) == sum(
            each.numel() for each in whole.parameters()
        )
        optimizers[1].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))


def case_accumulation_weighs_by_tokens(world):
    for wrap in MODES if FULL else MODES[:1]:
        model = nn.ParameterList([nn.Parameter(gl.ones(()))])
        replicas = parallel.DataParallel(model, world)
        parts = (
            [[4.0], []] if world.rank == 0 else [[1.0], [1.0, 1.0]] if world.rank == 1 else [[], []]
        )
        total = sum(map(len, parts))

        def backward(costs, last, replicas=replicas, total=total):
            loss = (replicas.model[0] * costs).sum() / len(costs)
            return replicas.backward(loss, len(costs), total=total, synchronize=last)

        for repeat in (1, 2):
            losses = [wrap(backward)(gl.tensor(part), n == 1) for n, part in enumerate(parts)]
            close(sum(losses), 1.75)
            close(model[0].grad, 1.75 * repeat)


def case_unused_parameters(world):
    model = nn.ParameterList(nn.Parameter(gl.ones(2)) for _ in range(3))
    replicas = parallel.DataParallel(model, world, bucket_bytes=1)

    def backward():
        return replicas.backward(model[0].sum() + (model[1].sum() if world.rank == 1 else 0))

    with raises(ValueError, "the same parameters"):
        gl.compile(backward, fullgraph=True)()
    for wrap in MODES:
        model.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            wrap(backward)()
        close(model[1].grad, [1 / world.size] * 2)
        assert model[2].grad is None


def case_buckets_start_during_backward(world):
    model, events = network(), []
    replicas, start = parallel.DataParallel(model, world, bucket_bytes=1), world._start_sum
    world._start_sum = lambda *arguments: events.append("start") or start(*arguments)
    (hidden := model[0](batch()[0])).register_hook(lambda _: events.append("first layer"))
    replicas.backward(model[1:](hidden).sum())
    del world._start_sum
    assert events == ["start", "start", "first layer", "start", "start"]


def case_shards_are_not_taken_for_copies(world):
    layer = parallel.ColumnParallelLinear(2, 2 * world.size, world)
    with raises(ValueError, "the same shards"):
        parallel.DataParallel(layer, world)
    with raises(ValueError, "the same shards"):
        parallel.shard_optimizer(optim.SGD(layer.parameters()), world)


def twins():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def case_same_shapes_frozen_differently(world):
    model = twins()
    replicas = parallel.DataParallel(model, world)
    steps = [wrap(lambda x: replicas.backward(model(x).sum())) for wrap in MODES]
    for step in steps:
        step(gl.ones(2))
    model.zero_grad()
    model[min(world.rank, 1)].requires_grad_(False)
    for step in steps:
        with raises(ValueError, "parameters [2-3]"):
            step(gl.ones(2))
    assert all(each.grad is None for each in model.parameters())
    with raises(ValueError, "'0.weight' frozen on rank 0 and not on rank 1"):
        parallel.DataParallel(model, world)
    model.requires_grad_()[0].requires_grad_(False)
    for step in steps:
        step(gl.ones(2))


def case_same_shapes_in_another_order(world):
    model = nn.ModuleDict(zip("ba" if world.rank else "ab", twins()))
    with raises(ValueError, "the same model"):
        parallel.DataParallel(model, world)


def case_same_shapes_aligned_differently(world):
    model = twins()
    model[min(world.rank, 1)](gl.ones(2)).sum().backward()
    with raises(ValueError, "align_gradients of parameters [0-1] on rank 0"):
        parallel.align_gradients(model.parameters(), world)


def case_same_shapes_stepped_differently(world):
    model = twins()
    optimizer = parallel.shard_optimizer(optim.SGD(model.parameters()), world)
    model[min(world.rank, 1)](gl.ones(2)).sum().backward()
    with raises(ValueError, "a step of parameters [0-1] on rank 0"):
        optimizer.step()


def case_same_shapes_synchronized_differently(world):
    replicas = parallel.DataParallel(model := twins(), world)
    with raises(ValueError, "synchronize=False"):
        replicas.backward(model(gl.ones(2)).sum(), synchronize=world.rank == 0)


def case_faults_raise_on_every_rank(world):
    model, (x, y) = network(), batch()
    replicas = parallel.DataParallel(model, world)
    y[3] = 3 if world.rank == 1 else 0
    for wrap in MODES:
        with raises(IndexError, "target 3"), world.sharing_errors(IndexError):
            wrap(lambda x, y: replicas.backward(F.cross_entropy(model(x), y)))(x, y)
        assert model[0].weight.grad is None
    with raises(ValueError, "the same model"):
        parallel.DataParallel(nn.Linear(2, 2 + world.rank), world)
