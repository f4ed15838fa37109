"""TensorBoard's event files."""

from __future__ import annotations

import itertools
import os
import socket
import struct
import time
from functools import cache
from importlib.util import find_spec
from typing import Any

from gradloom.graph.extras import require

# Where `tensorboard` and `tensorboardX` each keep a definition. PyTorch's programs have the first.
_MODULES = {
    "records": ("summary.writer.record_writer", "record_writer"),
    "event": ("compat.proto.event_pb2", "proto.event_pb2"),
    "summary": ("compat.proto.summary_pb2", "proto.summary_pb2"),
    "graph": ("compat.proto.graph_pb2", "proto.graph_pb2"),
    "layout": ("plugins.custom_scalar.layout_pb2", "proto.layout_pb2"),
    "hparams": ("plugins.hparams.plugin_data_pb2", "proto.plugin_hparams_pb2"),
    "mesh": ("plugins.mesh.plugin_data_pb2", "proto.plugin_mesh_pb2"),
    "pr_curve": ("plugins.pr_curve.plugin_data_pb2", "proto.plugin_pr_curve_pb2"),
}
_file_numbers = itertools.count()


@cache
def definitions(subject: str) -> Any:
    own, other = _MODULES[subject]
    name = f"tensorboard.{own}" if find_spec("tensorboard") else f"tensorboardX.{other}"
    return require(name, "plot")


class FileWriter:
    """One event file. Each event is written before the call returns, so a kill loses none."""

    def __init__(
        self, log_dir: Any, max_queue: int = 10, flush_secs: float = 120, filename_suffix: str = ""
    ) -> None:
        self._folder, self._checksum = os.fspath(log_dir), definitions("records").masked_crc32c
        if "://" in self._folder:
            raise ValueError(f"SummaryWriter: expected a local folder, got {self._folder!r}")
        os.makedirs(self._folder, exist_ok=True)
        parts = int(time.time()), socket.gethostname(), os.getpid(), next(_file_numbers)
        name = f"events.out.tfevents.{'.'.join(map(str, parts))}{filename_suffix}"
        self._path = os.path.abspath(os.path.join(self._folder, name))
        self.add_event({"file_version": "brain.Event:2"})

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        """`event` is an `Event`, or a dict of its fields."""
        if isinstance(event, dict):
            event = definitions("event").Event(**event)
        event.wall_time = time.time() if walltime is None else walltime
        if step is not None:
            event.step = int(step)
        data = event.SerializeToString()
        parts = struct.pack("<Q", len(data)), data
        # Opened each time, so that a writer can be pickled, forked and left unclosed.
        with open(self._path, "ab") as file:
            file.write(b"".join(x + struct.pack("<I", self._checksum(x)) for x in parts))

    def add_summary(
        self, summary: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self.add_event({"summary": summary}, global_step, walltime)

    def flush(self) -> None:
        """Nothing waits to be written."""

    close = reopen = flush
