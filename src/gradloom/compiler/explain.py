"""A plan, for people to read."""

from collections.abc import Iterator
from itertools import groupby

from gradloom.compiler.plan import Plan
from gradloom.compiler.splits import splits_of
from gradloom.kernels.launch import Launch


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def explain(plan: Plan, node_count: int) -> str:
    kernels = {launch.function for launch in plan.launches}
    splits = splits_of(plan.launches)
    devices = [str(device) for device, _ in splits if device]
    count = "one split" if len(devices) == 1 else f"{len(devices)} splits"
    stages = f", in {len(plan.stages)} stages" * (len(plan.stages) > 1)
    lines = [
        f"{node_count} ops in {len(plan.launches)} launches of {len(kernels)} kernels, "
        f"in {count} on {' and '.join(dict.fromkeys(devices)) or 'no device'}",
        *(f"host fallback: {reason}" for _, reason in plan.fallbacks),
        f"memory: {_size(plan.arena_bytes)} arena for {_size(plan.unshared_bytes)} of temporaries, "
        f"{_size(sum(buffer.nbytes for buffer in plan.fresh))} of results{stages}",
        f"{'kernel':<28}{'launches':>9}{'traffic':>10}{'MFLOP':>9}  ops",
    ]
    for device, launches in splits:
        lines += [f"on {device}:" if device else "in between:"] * (len(splits) > 1)
        lines += _rows(launches)
    return "\n".join(lines)


def _rows(split: list[Launch]) -> Iterator[str]:
    for (name, label), group in groupby(split, lambda each: (each.function.name, each.label)):
        launches = list(group)
        moved = _size(sum(launch.moved_bytes for launch in launches))
        flops = sum(launch.flops for launch in launches)
        work = f"{flops / 1e6:.1f}" if flops else ""
        yield f"{name:<28}{len(launches):>9}{moved:>10}{work:>9}  {label}"
