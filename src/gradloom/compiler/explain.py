"""A plan, for people to read."""

from itertools import groupby

from gradloom.compiler.plan import Plan


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def explain(plan: Plan, node_count: int) -> str:
    kernels = {launch.function for launch in plan.launches}
    lines = [
        f"{node_count} ops in {len(plan.launches)} launches of {len(kernels)} kernels, "
        f"in one split on {plan.device}",
        f"memory: {_size(plan.arena_bytes)} arena for {_size(plan.unshared_bytes)} of temporaries, "
        f"{_size(sum(buffer.nbytes for buffer in plan.fresh))} of results",
        f"{'kernel':<28}{'launches':>9}{'traffic':>10}{'MFLOP':>9}  ops",
    ]
    for (name, label), group in groupby(
        plan.launches, lambda each: (each.function.name, each.label)
    ):
        launches = list(group)
        moved = _size(sum(launch.moved_bytes for launch in launches))
        flops = sum(launch.flops for launch in launches)
        work = f"{flops / 1e6:.1f}" if flops else ""
        lines.append(f"{name:<28}{len(launches):>9}{moved:>10}{work:>9}  {label}")
    return "\n".join(lines)
