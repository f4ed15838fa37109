"""What one event shows. Fields are written as dicts, which protobuf takes for messages."""

from __future__ import annotations

import io
import json
import wave
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradloom.graph.extras import require
from gradloom.graph.scalar import ceil_div
from gradloom.utils.tensorboard.events import definitions
from gradloom.utils.tensorboard.pictures import as_array, encoded, pixels, tiled

__all__ = [
    "audio", "custom_scalars", "histogram", "histogram_raw", "hparams", "image", "image_boxes",
    "mesh", "pr_curve", "pr_curve_raw", "scalar", "tensor_proto", "text", "video",
]  # fmt: skip

_IMAGES_IN_A_ROW = 8
# By NumPy's type: TensorBoard's, and the field that holds such elements.
_TENSOR_TYPES = {
    "float32": ("DT_FLOAT", "float_val"),
    "float64": ("DT_DOUBLE", "double_val"),
    "int64": ("DT_INT64", "int64_val"),
    "bool": ("DT_BOOL", "bool_val"),
    "object": ("DT_STRING", "string_val"),
    **{x: (f"DT_{x.upper()}", "int_val") for x in ("int32", "int16", "int8", "uint8")},
}
_MESH_PARTS = {"VERTEX": 1, "FACE": 2, "COLOR": 3}


def _summary(*values: dict[str, Any]) -> Any:
    return definitions("summary").Summary(value=values)


def _for_plugin(plugin: str, tag: str, array: Any = None, content: Any = None) -> dict[str, Any]:
    data = {"plugin_name": plugin, "content": content and content.SerializeToString()}
    value: dict[str, Any] = {"tag": tag, "metadata": {"plugin_data": data}}
    if array is not None:
        dtype, field = _TENSOR_TYPES.get(array.dtype.name, _TENSOR_TYPES["float32"])
        shape = {"dim": [{"size": size} for size in array.shape]}
        value["tensor"] = {"dtype": dtype, "tensor_shape": shape, field: array.ravel().tolist()}
    return value


def _number(name: str, value: Any) -> float:
    if (array := as_array(value)).size != 1:
        raise ValueError(
            f"SummaryWriter: expected one number for {name!r}, got shape {list(array.shape)}"
        )
    return float(array.item())


def scalar(
    name: str,
    tensor: Any,
    collections: Any = None,
    new_style: bool = False,
    double_precision: bool = False,
) -> Any:
    """One number."""
    if not new_style:
        return _summary({"tag": name, "simple_value": _number(name, tensor)})
    number = np.array(_number(name, tensor), np.float64 if double_precision else np.float32)
    return _summary(_for_plugin("scalars", name, number))


def tensor_proto(tag: str, tensor: Any) -> Any:
    """A whole tensor."""
    return _summary(_for_plugin("tensor", tag, as_array(tensor)))


def text(tag: str, text: str) -> Any:
    """Text, which TensorBoard shows as Markdown."""
    return _summary(_for_plugin("text", f"{tag}/text_summary", np.array([text.encode()], object)))


def histogram_raw(
    name: str,
    min: float,
    max: float,
    num: float,
    sum: float,
    sum_squares: float,
    bucket_limits: Any,
    bucket_counts: Any,
) -> Any:
    """A histogram that is counted already. A limit is the upper end of its bucket."""
    limits, counts = (as_array(x).astype(float).tolist() for x in (bucket_limits, bucket_counts))
    if len(limits) != len(counts):
        raise ValueError(f"histogram: expected {len(limits)} counts, got {len(counts)}")
    totals = {"min": min, "max": max, "num": num, "sum": sum, "sum_squares": sum_squares}
    fields = {key: float(value) for key, value in totals.items()}
    return _summary({"tag": name, "histo": {**fields, "bucket_limit": limits, "bucket": counts}})


def histogram(name: str, values: Any, bins: Any, max_bins: int | None = None) -> Any:
    """`bins` are as NumPy takes them. Neighbours are merged to leave about `max_bins`."""
    values = as_array(values).astype(np.float64).ravel()
    counts, edges = np.histogram(values, bins)
    if not counts.any():
        raise ValueError(f"histogram: expected some values within the bins for {name!r}, got none")
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), edges[[*starts, -1]]
    # Only upper ends are stored, so an empty bucket in front gives the first one's lower end.
    first, last = np.flatnonzero(counts)[[0, -1]]
    totals = values.min(), values.max(), values.size, values.sum(), values @ values
    return histogram_raw(name, *totals, edges[first : last + 2], [0, *counts[first : last + 1]])


def image_boxes(
    tag: str,
    tensor_image: Any,
    tensor_boxes: Any,
    rescale: float = 1,
    dataformats: str = "CHW",
    labels: Sequence[str] | None = None,
) -> Any:
    """An image with rectangles, each given as its left, top, right and bottom."""
    images = pixels(tensor_image, dataformats)
    picture = tiled(images, min(len(images), _IMAGES_IN_A_ROW))
    pen = require("PIL.ImageDraw", "images").Draw(picture)
    boxes = as_array(tensor_boxes).reshape(-1, 4).tolist()
    for box, label in zip(boxes, labels or [""] * len(boxes), strict=True):
        pen.rectangle(
            [*np.minimum(box[:2], box[2:]), *np.maximum(box[:2], box[2:])], None, "red", 2
        )
        pen.text(box[:2], label, "red")
    picture = picture.resize([int(size * rescale) for size in picture.size])
    return _summary({"tag": tag, "image": encoded(picture)})


def image(tag: str, tensor: Any, rescale: float = 1, dataformats: str = "NCHW") -> Any:
    """Bytes, or numbers from 0 to 1. A batch is laid out eight to a row."""
    return image_boxes(tag, tensor, [], rescale, dataformats)


def video(tag: str, tensor: Any, fps: float = 4) -> Any:
    """Clips of shape (N, T, C, H, W), side by side in one GIF."""
    clips = as_array(tensor)
    columns = ceil_div(len(clips), int(len(clips) ** 0.5))
    first, *rest = (tiled(pixels(frame, "NCHW"), columns) for frame in clips.swapaxes(0, 1))
    animation = encoded(
        first, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0
    )
    return _summary({"tag": tag, "image": animation})


def audio(tag: str, tensor: Any, sample_rate: int = 44100) -> Any:
    """One channel of samples from -1 to 1."""
    if (samples := as_array(tensor).squeeze()).ndim != 1:
        raise ValueError(f"audio: expected one channel, got shape {list(samples.shape)}")
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767.0).astype(np.int16).tobytes())
    sound = {"sample_rate": sample_rate, "num_channels": 1, "length_frames": len(samples)}
    wav = {"encoded_audio_string": stream.getvalue(), "content_type": "audio/wav"}
    return _summary({"tag": tag, "audio": {**sound, **wav}})


def pr_curve_raw(
    tag: str,
    tp: Any,
    fp: Any,
    tn: Any,
    fn: Any,
    precision: Any,
    recall: Any,
    num_thresholds: int = 127,
    weights: Any = None,
) -> Any:
    """The counts of true and false positives and negatives at each threshold, and their ratios."""
    table = np.stack([as_array(x) for x in (tp, fp, tn, fn, precision, recall)]).astype(np.float32)
    content = definitions("pr_curve").PrCurvePluginData(num_thresholds=min(num_thresholds, 127))
    return _summary(_for_plugin("pr_curves", tag, table, content))


def pr_curve(
    tag: str, labels: Any, predictions: Any, num_thresholds: int = 127, weights: Any = None
) -> Any:
    """Precision and recall at up to 127 thresholds from 0 to 1."""
    count, truth = min(num_thresholds, 127), as_array(labels).astype(np.float64)
    steps = np.floor(as_array(predictions) * (count - 1))
    weights = 1.0 if weights is None else as_array(weights)
    tp, fp = (
        np.histogram(steps, count, (0, count - 1), weights=share * weights)[0][::-1].cumsum()[::-1]
        for share in (truth, 1 - truth)
    )
    ratios = tp / np.maximum(tp + fp, 1e-7), tp / max(tp[0], 1e-7)
    return pr_curve_raw(tag, tp, fp, fp[0] - fp, tp[0] - tp, *ratios, count)


def _setting(name: str, value: Any) -> dict[str, Any]:
    return (
        {"string_value": value}
        if isinstance(value, str)
        else {"number_value": _number(name, value)}
    )


def hparams(
    hparam_dict: Mapping[str, Any],
    metric_dict: Mapping[str, Any],
    hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
) -> tuple[Any, ...]:
    """Three summaries: which settings and metrics there are, this run's settings, and its end."""
    given = {name: _setting(name, x) for name, x in hparam_dict.items() if x is not None}
    infos: dict[str, dict[str, Any]] = {
        name: {"name": name, "type": f"DATA_TYPE_{'STRING' if 'string_value' in x else 'FLOAT64'}"}
        for name, x in given.items()
    }
    metrics = [{"name": {"tag": name}} for name in metric_dict]
    parts = {
        "experiment": {"hparam_infos": infos.values(), "metric_infos": metrics},
        "session_start_info": {},
        "session_end_info": {"status": "STATUS_SUCCESS"},
    }
    contents = {
        name: definitions("hparams").HParamsPluginData(**{name: fields})
        for name, fields in parts.items()
    }
    for name, setting in given.items():
        value = contents["session_start_info"].session_start_info.hparams[name]
        setattr(value, *setting.popitem())
    for info in contents["experiment"].experiment.hparam_infos:
        for choice in (hparam_domain_discrete or {}).get(info.name, ()):
            info.domain_discrete.values.add(**_setting(info.name, choice))
    return tuple(
        _summary(_for_plugin("hparams", f"_hparams_/{name}", content=content))
        for name, content in contents.items()
    )


def custom_scalars(layout: Mapping[str, Mapping[str, Any]]) -> Any:
    """By category and title: `["Multiline", tags]`, or `["Margin", [value, lower, upper]]`."""

    def chart(title: str, kind: str, tags: Sequence[str]) -> dict[str, Any]:
        if kind != "Margin":
            return {"title": title, "multiline": {"tag": tags}}
        series = dict(zip(("value", "lower", "upper"), tags, strict=True))
        return {"title": title, "margin": {"series": [series]}}

    categories = [
        {"title": name, "chart": [chart(title, *parts) for title, parts in charts.items()]}
        for name, charts in layout.items()
    ]
    data = np.array(definitions("layout").Layout(category=categories).SerializeToString(), object)
    return _summary(_for_plugin("custom_scalars", "custom_scalars__config__", data))


def mesh(tag: str, vertices: Any, colors: Any, faces: Any, config_dict: Any) -> Any:
    """Points in space, of shape (B, N, 3), with their colours and triangles if there are any."""
    parts = {name: x for name, x in zip(_MESH_PARTS, (vertices, faces, colors)) if x is not None}
    values = []
    for name, part in parts.items():
        array = as_array(part).astype(np.float32)
        content = definitions("mesh").MeshPluginData(
            name=tag,
            content_type=name,
            json_config=json.dumps(config_dict or {}, sort_keys=True),
            shape=array.shape,
        )
        # tensorboardX's definition is older than this field.
        if hasattr(content, "components"):
            content.components = sum(1 << _MESH_PARTS[each] for each in parts)
        values.append(_for_plugin("mesh", f"{tag}_{name}", array, content))
    return _summary(*values)
