"""Joining the job that a launcher started, and ending it when a rank fails."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections import Counter
from functools import partial
from typing import Any

from gradloom.graph.device import Device
from gradloom.parallel.channel import abort, leave, mpi
from gradloom.parallel.group import Group
from gradloom.parallel.nccl import bus_id
from gradloom.tensor.ops.devices import get_num_threads, set_num_threads
from gradloom.tensor.ops.random import default_generator

# What MPICH, Intel's and Microsoft's MPI, Open MPI and Slurm tell the processes that they start.
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_INTERRUPTED = 130
_world: Group | None = None


def init(device: Any = None) -> Group:
    """The group of all the processes that `mpiexec` started; without it, a group of one.

    Ranks on one host divide its cores, ranks that have no seed yet take rank 0's, and an uncaught
    exception on any rank ends them all. If each rank names a CUDA `device` of its own, tensors
    there are exchanged by NCCL.
    """
    global _world
    if _world is None:
        _world = _join() if any(name in os.environ for name in _RANK_VARIABLES) else Group()
    if device is None or _world.size == 1:
        return _world
    device = Device(device)
    gpu = (socket.gethostname(), bus_id(device.index or 0)) if device.type == "cuda" else None
    gpus = _world.all_gather_object(gpu)
    return Group(mpi().COMM_WORLD.Dup(), device if gpu and gpus.count(gpu) == 1 else None)


def _join() -> Group:
    # A waiting rank otherwise spins on a core that the rank it waits for may need.
    os.environ.setdefault("MPIR_CVAR_POLLS_BEFORE_YIELD", "1")
    comm = mpi().COMM_WORLD
    for name in _SIZE_VARIABLES:
        if int(os.environ.get(name, comm.Get_size())) != comm.Get_size():
            raise RuntimeError(
                f"parallel.init: {os.environ[name]} processes were started, but MPI sees "
                f"{comm.Get_size()}; use the mpiexec of the MPI library that mpi4py loads"
            )
    if comm.Get_size() == 1:
        return Group()
    sys.excepthook = partial(_report_and_abort, sys.excepthook)
    atexit.register(leave)
    if mpi().Query_thread() != mpi().THREAD_MULTIPLE:
        raise RuntimeError("parallel.init: expected MPI to be started with MPI_THREAD_MULTIPLE")
    world = Group(comm.Dup())
    _share_cores(world)
    # Replicated layers need the same weights and dropout masks on every rank.
    first_seed = world.all_gather_object(default_generator.initial_seed())[0]
    if default_generator._counter is None:
        default_generator.manual_seed(first_seed)
    return world


def _share_cores(world: Group) -> None:
    """Each core counts for a rank as one over the number of ranks that may run on it."""
    has_affinity = hasattr(os, "sched_getaffinity")
    numbers = os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
    cores = [(socket.gethostname(), number) for number in numbers]
    users = Counter(core for each in world.all_gather_object(cores) for core in each)
    share = int(sum(1 / users[core] for core in cores) + 1e-6)
    set_num_threads(max(1, min(share, get_num_threads())))


def rank_on_host(world: Group) -> int:
    """How many of the ranks before this one are on its host."""
    hosts = world.all_gather_object(socket.gethostname())
    return hosts[: world.rank].count(hosts[world.rank])


def _report_and_abort(report: Any, kind: type[BaseException], *details: Any) -> None:
    report(kind, *details)
    abort(_INTERRUPTED if issubclass(kind, KeyboardInterrupt) else 1)
