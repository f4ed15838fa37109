"""`SummaryWriter`, with PyTorch's arguments."""

from __future__ import annotations

import json
import math
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from gradloom.graph.extras import require
from gradloom.nn.module import Module
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor
from gradloom.utils.tensorboard import summary
from gradloom.utils.tensorboard.events import FileWriter
from gradloom.utils.tensorboard.layers import layer_graph
from gradloom.utils.tensorboard.pictures import as_array, pixels, tiled

Step = int | Tensor | None
Time = float | None


def _growing_bins() -> list[float]:
    """Edges a tenth apart, from 1e-12 to 1e20 on either side of 0."""
    edges = np.cumprod([1e-12] + [1.1] * 773).tolist()
    return [*(-edge for edge in reversed(edges)), 0, *edges]


class SummaryWriter:
    """Writes events to `log_dir`, by default a new folder under `runs` that ends in `comment`.

    Each is on disk when its call returns. `purge_step` hides the earlier events from that step on.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        fresh = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        self.log_dir = log_dir or os.path.join("runs", fresh)
        self.filename_suffix, self.default_bins = filename_suffix, _growing_bins()
        self.file_writer = FileWriter(self.log_dir, filename_suffix=filename_suffix)
        self.all_writers = {self.file_writer.get_logdir(): self.file_writer}
        self._embeddings: dict[str, str] = {}
        if purge_step is not None:
            self.file_writer.add_event({"file_version": "brain.Event:2"}, purge_step)
            self.file_writer.add_event({"session_log": {"status": "START"}}, purge_step)

    def _get_file_writer(self) -> FileWriter:
        refuse_replay("a replay would not write to TensorBoard; log outside")
        return self.file_writer

    def _add(self, content: Any, step: Step, walltime: Time) -> None:
        self._get_file_writer().add_summary(content, step, walltime)

    def get_logdir(self) -> Any:
        """The folder of the event files."""
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Step = None,
        walltime: Time = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """One point of a curve."""
        content = summary.scalar(tag, scalar_value, None, new_style, double_precision)
        self._add(content, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """A point for each of several curves in one chart. Each curve is a run of its own."""
        for tag, value in tag_scalar_dict.items():
            folder = f"{self._get_file_writer().get_logdir()}/{main_tag.replace('/', '_')}_{tag}"
            if folder not in self.all_writers:
                self.all_writers[folder] = FileWriter(folder, filename_suffix=self.filename_suffix)
            content = summary.scalar(main_tag, value)
            self.all_writers[folder].add_summary(content, global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: Step = None,
    ) -> None:
        """A row of settings and results, as a run in the subfolder `run_name`."""
        contents = [*summary.hparams(hparam_dict, metric_dict, hparam_domain_discrete)]
        contents += [summary.scalar(name, value) for name, value in metric_dict.items()]
        run = FileWriter(Path(self._get_file_writer().get_logdir(), run_name or str(time.time())))
        for content in contents:
            run.add_summary(content, global_step)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Step = None, walltime: Time = None
    ) -> None:
        """A whole tensor."""
        self._add(summary.tensor_proto(tag, tensor), global_step, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: Step = None, walltime: Time = None
    ) -> None:
        """Text, which TensorBoard shows as Markdown."""
        self._add(summary.text(tag, text_string), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Step = None,
        bins: Any = "tensorflow",
        walltime: Time = None,
        max_bins: int | None = None,
    ) -> None:
        """How `values` are spread. The default bins grow with their distance from 0."""
        bins = self.default_bins if isinstance(bins, str) and bins == "tensorflow" else bins
        self._add(summary.histogram(tag, values, bins, max_bins), global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: float,
        sum: float,
        sum_squares: float,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """A histogram that is counted already."""
        parts = min, max, num, sum, sum_squares, bucket_limits, bucket_counts
        self._add(summary.histogram_raw(tag, *parts), global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "CHW",
    ) -> None:
        """An image of bytes, or of numbers from 0 to 1, whose axes are `dataformats`."""
        self._add(summary.image(tag, img_tensor, 1, dataformats), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "NCHW",
    ) -> None:
        """A batch of images, eight to a row."""
        self._add(summary.image(tag, img_tensor, 1, dataformats), global_step, walltime)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Any = None,
    ) -> None:
        """An image with rectangles, each given as its left, top, right and bottom."""
        labels = [labels] if isinstance(labels, str) else labels
        content = summary.image_boxes(tag, img_tensor, box_tensor, rescale, dataformats, labels)
        self._add(content, global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Step = None,
        close: bool = True,
        walltime: Time = None,
    ) -> None:
        """A matplotlib figure, or a list of them, as an image."""
        drawn, agg = [], require("matplotlib.backends.backend_agg", "plot")
        for each in figure if isinstance(figure, list) else [figure]:
            (canvas := agg.FigureCanvasAgg(each)).draw()
            drawn.append(np.asarray(canvas.buffer_rgba())[..., :3])
            if close:
                require("matplotlib.pyplot", "plot").close(each)
        self.add_images(tag, np.stack(drawn), global_step, walltime, "NHWC")

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Step = None,
        fps: float = 4,
        walltime: Time = None,
    ) -> None:
        """Clips of shape (N, T, C, H, W)."""
        self._add(summary.video(tag, vid_tensor, fps), global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Step = None,
        sample_rate: int = 44100,
        walltime: Time = None,
    ) -> None:
        """One channel of samples from -1 to 1."""
        self._add(summary.audio(tag, snd_tensor, sample_rate), global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: Time = None,
    ) -> None:
        """Precision against recall, from labels of 0 or 1 and probabilities."""
        content = summary.pr_curve(tag, labels, predictions, num_thresholds, weights)
        self._add(content, global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: Time = None,
    ) -> None:
        """A precision-recall curve that is counted already."""
        positives = true_positive_counts, false_positive_counts
        negatives = true_negative_counts, false_negative_counts
        content = summary.pr_curve_raw(
            tag, *positives, *negatives, precision, recall, num_thresholds
        )
        self._add(content, global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """Points in space, of shape (B, N, 3), with their colours and triangles."""
        self._add(summary.mesh(tag, vertices, colors, faces, config_dict), global_step, walltime)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Any]]) -> None:
        """Charts by category and title: `["Multiline", tags]` or `["Margin", three_tags]`."""
        self._add(summary.custom_scalars(layout), None, None)

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """One chart of the curves `tags`."""
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """One chart of a curve, its lower bound and its upper bound."""
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_graph(
        self,
        model: Module,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """The layers that a call in evaluation mode goes through, and what feeds each."""
        graph = layer_graph(model, input_to_model)
        if verbose:
            print(graph)
        self._get_file_writer().add_event({"graph_def": graph.SerializeToString()})

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Step = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Rows for the projector, each with a label or a row of labels, and a square image."""
        points, step = as_array(mat), f"{int(global_step or 0):05}"
        lengths = [len(each) for each in (metadata, label_img) if each is not None]
        if points.ndim != 2 or set(lengths) - {len(points)}:
            raise ValueError(
                "add_embedding: expected a matrix and a label for each row, "
                f"got shape {list(points.shape)} and {lengths} labels"
            )
        escaped = tag.replace("%", "%25").replace("/", "%2f").replace("\\", "%5c")
        root, folder = Path(self._get_file_writer().get_logdir()), f"{step}/{escaped}"
        (root / folder).mkdir(parents=True, exist_ok=True)

        def quoted(text: str) -> str:
            return json.dumps(text, ensure_ascii=False)

        def table(name: str, rows: Any) -> str:
            (root / folder / name).write_text("".join(map(_line, rows)), "utf-8")
            return quoted(f"{folder}/{name}")

        fields = [f"tensor_name: {quoted(f'{tag}:{step}')}"]
        fields += [f"tensor_path: {table('tensors.tsv', points.tolist())}"]
        if metadata is not None:
            labels = metadata.tolist() if isinstance(metadata, Tensor | np.ndarray) else metadata
            rows = [metadata_header, *labels] if metadata_header else map(str, labels)
            fields += [f"metadata_path: {table('metadata.tsv', rows)}"]
        if label_img is not None:
            images, side = pixels(label_img, "NCHW"), math.ceil(len(points) ** 0.5)
            tiled(images, side, side).save(root / folder / "sprite.png")
            size = f"single_image_dim: [{images.shape[2]}, {images.shape[1]}]"
            fields += [f"sprite {{ image_path: {quoted(f'{folder}/sprite.png')} {size} }}"]
        self._embeddings[folder] = f"embeddings {{ {' '.join(fields)} }}\n"
        (root / "projector_config.pbtxt").write_text("".join(self._embeddings.values()), "utf-8")

    def flush(self) -> None:
        """Nothing waits to be written."""

    def close(self) -> None:
        """No file stays open, so the writer can still be used."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _line(row: Any) -> str:
    """A tab or a line break in a label would shift all the labels after it."""
    cells = [row] if isinstance(row, str) else row
    return "\t".join(" ".join(str(x).replace("\t", " ").splitlines()) for x in cells) + "\n"
