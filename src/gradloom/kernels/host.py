"""Steps that Python takes between a plan's splits: calls, and copies between devices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradloom.graph.spec import Shape
from gradloom.kernels.launch import Launcher, Routine, lowering
from gradloom.kernels.operand import Operand


@dataclass(frozen=True)
class HostCall(Routine):
    """`function` is given each operand as an array that shares its memory."""

    name = "host call"
    function: Callable[..., object]
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Transfer(Routine):
    """Copies a dense operand into a whole buffer on another device."""

    name = "transfer"


@lowering(effect=True)
def lower_host_call(launcher: Launcher, *args: Any) -> None:
    *operands, function = args
    launcher.call(HostCall(function, tuple(each.shape for each in operands)), *operands)


@lowering()
def lower_transfer(launcher: Launcher, source: Operand, out: Operand) -> None:
    if out.numel:
        launcher.call(Transfer(), source, out)
