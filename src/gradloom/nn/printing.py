"""A module as text, laid out as PyTorch does, and as a tree that unfolds in a notebook."""

from __future__ import annotations

from html import escape
from itertools import groupby
from textwrap import indent
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradloom.nn.module import Module


def _children(module: Module) -> list[tuple[str, Module | None, str]]:
    """Each child's label, itself and its text. Equal neighbours in a list share a row."""
    rows = [(name, child, repr(child)) for name, child in module._modules.items()]
    # The order of a `Sequential`, which has a `forward`, is worth spelling out.
    is_list = type(module).forward is type(module)._no_forward
    if not (is_list and list(module._modules) == list(map(str, range(len(rows))))):
        return [(f"({repr(name)[1:-1]}): ", child, text) for name, child, text in rows]
    runs = [list(run) for _, run in groupby(rows, lambda row: row[2])]
    return [
        (f"({first}-{more[-1][0]}): {len(more) + 1} x " if more else f"({first}): ", child, text)
        for (first, child, text), *more in runs
    ]


def as_text(module: Module) -> str:
    lines = module.extra_repr().splitlines()
    if len(lines) <= 1 and not module._modules:
        return f"{module._get_name()}({''.join(lines)})"
    lines += [label + text for label, _, text in _children(module)]
    body = indent("\n".join(lines), "  ")
    return f"{module._get_name()}(\n{body}\n)"


def as_html(module: Module, label: str = "") -> str:
    """The outermost level starts unfolded."""
    settings = " ".join(module.extra_repr().splitlines())
    line = f"{escape(label)}<b>{escape(module._get_name())}</b>"
    line += escape(f"({settings})") if settings else ""
    if count := sum(each.numel() for each in module.parameters()):
        trainable = sum(each.numel() for each in module.parameters() if each.requires_grad)
        note = f"{count:,} parameters" + " each" * label.endswith(" x ")
        note += f", {trainable:,} trainable" if trainable < count else ""
        line += f' <span style="opacity: 0.6">{note}</span>'
    style = 'style="font-family: monospace' + "; margin-left: 2em" * bool(label) + '"'
    rows = [as_html(child, label) for label, child, _ in _children(module) if child is not None]
    if not rows:
        return f"<div {style}>{line}</div>"
    opened = "" if label else ' open=""'
    return f"<details {style}{opened}><summary>{line}</summary>{''.join(rows)}</details>"
