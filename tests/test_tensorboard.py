"""`SummaryWriter`'s files, read back by TensorBoard and set beside PyTorch's."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import gradloom as gl
from gradloom import nn
from gradloom.utils.tensorboard import SummaryWriter

pytest.importorskip("tensorboard")
from google.protobuf import text_format
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.projector import ProjectorConfig

NUMBERS = np.random.default_rng(0).random((10, 3, 4, 4), np.float32)


def figure():
    (drawing := Figure((1, 1), 20)).add_subplot().plot([1, 2])
    return drawing


CALLS = {
    "scalars": lambda w, t: (
        w.add_scalar("a b", 1.5),
        w.add_scalar("a", t([2.0]).requires_grad_(), np.int64(2)),
        w.add_scalar("b", t(0.1), 2, new_style=True),
        w.add_scalar("c", 0.1, 2, new_style=True, double_precision=True),
        w.add_scalars("m/n", {"x": 1, "y": t(3)}, 1),
    ),
    "text": lambda w, t: (w.add_text("t", "é\n", 1), w.add_tensor("x", t([[1, 2]]))),
    "histograms": lambda w, t: (
        w.add_histogram("h", t(NUMBERS - 0.5), 1),
        w.add_histogram("h", t(NUMBERS), 2, bins=7, max_bins=3),
        w.add_histogram("h", np.arange(3), 3, bins=[-2, -1, 0, 1, 2, 3, 4]),
        w.add_histogram("h", t(NUMBERS), 4, bins="auto"),
        w.add_histogram_raw("r", 0, 1, 2, 1, 1, [0.5, 1], [1, 1]),
    ),
    "images": lambda w, t: (
        w.add_images("i", t(NUMBERS)),
        w.add_images("i", t(NUMBERS[:3, :1])),
        w.add_image("i", t(NUMBERS[0] * 3 - 1)),
        w.add_image("i", t(NUMBERS[0, 0]), dataformats="HW"),
        w.add_image("i", t(NUMBERS[0, :, :2] * 255).byte()),
        w.add_image("i", NUMBERS[0], dataformats="HWC"),
        w.add_figure("f", figure(), 1),
    ),
    "audio": lambda w, t: w.add_audio("s", t(NUMBERS.reshape(1, -1) - 0.5), 1, 8000),
    "curves": lambda w, t: (
        w.add_pr_curve("p", t(NUMBERS.ravel() > 0.5), t(NUMBERS.ravel()[::-1].copy()), 1),
        w.add_pr_curve("p", t([1, 0, 1]), t([1.0, 0.6, 0.2]), 2, 3, weights=np.array([1, 2, 3])),
    ),
    "hparams": lambda w, t: w.add_hparams(
        {"lr": 0.1, "on": True, "s": "x", "no": None, "t": t([1.0])},
        {"score": 1},
        {"s": ["x", "y"]},
        run_name="run",
        global_step=2,
    ),
    "layout": lambda w, t: (
        w.add_custom_scalars_marginchart(["a", "b", "c"]),
        w.add_custom_scalars_multilinechart(["a", "b"], "category", "title"),
    ),
    "mesh": lambda w, t: w.add_mesh("m", t(NUMBERS[0, :, :, :3]), faces=t([[[0, 1, 2]]])),
    "embeddings": lambda w, t: (
        w.add_embedding(t([[1.0, 2]] * 3), [["a", 1]] * 3, t(NUMBERS[:3]), None, "a/b", ["k", "v"]),
        w.add_embedding(t([[1.5]]), ["x"], global_step=3),
    ),
}


def picture(data):
    return np.asarray(Image.open(io.BytesIO(data))).tolist()


def described(event):
    event.wall_time, details = 0, []
    event.ClearField("source_metadata")
    for value in event.summary.value:
        if value.HasField("image"):
            details.append(picture(value.image.encoded_image_string))
            value.image.ClearField("encoded_image_string")
        if value.metadata.plugin_data.plugin_name == "hparams":
            details.append(HParamsPluginData.FromString(value.metadata.plugin_data.content))
            value.metadata.plugin_data.ClearField("content")
        if not value.tensor.tensor_shape.dim:
            value.tensor.ClearField("tensor_shape")
    return str(event), details


def contents(folder):
    found = {}
    for path in filter(os.path.isfile, folder.rglob("*")):
        name, data = str(path.relative_to(folder)).partition("tfevents")[0], path.read_bytes()
        if "tfevents" in path.name:
            found[name] = [described(event) for event in LegacyEventFileLoader(str(path)).Load()]
        elif path.suffix == ".pbtxt":
            found[name] = text_format.Parse(data, ProjectorConfig())
        else:
            found[name] = picture(data) if path.suffix == ".png" else data
    return found


@pytest.mark.parametrize("subject", CALLS)
def test_the_events_are_pytorchs(subject, tmp_path):
    from torch.utils.tensorboard import SummaryWriter as Theirs

    for name, kind, lib in (("ours", SummaryWriter, gl), ("theirs", Theirs, torch)):
        with kind(tmp_path / name, purge_step=3) as writer:
            CALLS[subject](writer, lib.tensor)
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def test_graph_boxes_and_video(tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), nn.Linear(2, 1)

        def forward(self, x):
            return self.head(x + self.inner(x).tanh())

    writer, model = SummaryWriter(tmp_path), Residual()
    writer.add_graph(model, gl.ones(3, 2))
    writer.add_image_with_boxes("boxes", gl.zeros(1, 9, 9), gl.tensor([[1, 1, 7, 7]]))
    writer.add_video("video", gl.tensor(NUMBERS).view(2, 5, 3, 4, 4))
    found = EventAccumulator(str(tmp_path)).Reload()
    assert {node.name: list(node.input) for node in found.Graph().node} == {
        "input/0": [],
        "Residual/inner/0": ["input/0"],
        "Residual/inner/1": ["Residual/inner/0"],
        "Residual/head": ["Residual/inner/1", "input/0"],
        "output": ["Residual/head"],
    }
    assert model.inner[0].training and not model.inner[0].num_batches_tracked
    boxes, video = (found.Images(tag)[0].encoded_image_string for tag in ("boxes", "video"))
    assert [picture(boxes)[n][n] for n in (0, 1, 4)] == [[0, 0, 0], [255, 0, 0], [0, 0, 0]]
    assert Image.open(io.BytesIO(video)).n_frames == 5


def test_bad_input_is_named_and_writes_nothing(tmp_path):
    writer = SummaryWriter(tmp_path)
    before = contents(tmp_path)
    for call, message in [
        (lambda: writer.add_scalar("x", gl.ones(2)), r"one number for 'x', got shape \[2\]"),
        (lambda: writer.add_image("x", gl.ones(2, 2)), r"dimension of \[2, 2\], got 'CHW'"),
        (lambda: writer.add_image("x", gl.ones(8, 8, 3)), "at most 4 channels, got 8"),
        (lambda: writer.add_histogram("x", gl.ones(0)), "got none"),
        (lambda: writer.add_embedding(gl.ones(2, 2), ["a"]), "a label for each row"),
        (lambda: SummaryWriter("memory://runs"), "a local folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert contents(tmp_path) == before


def test_the_plot_extra_alone_will_do(tmp_path):
    code = (
        "import sys; sys.modules['tensorboard'] = sys.modules['torch'] = None\n"
        "from gradloom.utils.tensorboard import SummaryWriter\n"
        "writer = SummaryWriter('.')\n"
        "writer.add_scalar('loss', 0.5, 7); writer.add_hparams({'a': 1}, {}, run_name='run')\n"
        "writer.add_mesh('m', [[[0, 0, 0]]]); writer.add_pr_curve('p', [1], [0.5])\n"
        "writer.add_custom_scalars_multilinechart(['loss'])"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    (event,) = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert (event.step, event.value) == (7, 0.5)
