"""Numbers, pictures and text for TensorBoard. It needs `tensorboard`, or the `plot` extra."""

from gradloom.utils.tensorboard.events import FileWriter, definitions
from gradloom.utils.tensorboard.writer import SummaryWriter

__all__ = ["FileWriter", "SummaryWriter"]

# Programs learn whether they can log by trying this import.
definitions("event")
