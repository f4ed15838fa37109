"""PyTorch and the stand-in each run `write`, and then `read` what the other wrote."""

import argparse
import collections
import enum
import hashlib
import http.server
import io
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.serialization import get_safe_globals, get_unsafe_globals_in_checkpoint, safe_globals

from probes import raised, report

SIDE = "ours" if "gradloom" in torch.__spec__.origin else "theirs"
OTHER = "theirs" if SIDE == "ours" else "ours"


class Colour(enum.Enum):
    RED = 1


class Tagged(torch.Tensor):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.table.weight
        self.gains = nn.ParameterList([torch.rand(5), torch.rand(5)])
        self.register_buffer("shift", torch.ones(5), persistent=False)

    def forward(self, x):
        return self.head(self.table(x.long().clamp(0, 4))) * self.gains[-1] + self.shift


def models():
    rows, signal, image = (2, 4), (2, 4, 6), (2, 4, 6, 6)
    activations = "ReLU ReLU6 GELU SiLU Tanh Sigmoid ELU LeakyReLU PReLU Softplus Hardswish Mish"
    return {
        "own": (Net(), rows),
        "activations": (nn.Sequential(*(getattr(nn, x)() for x in activations.split())), rows),
        "mlp": (
            nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LogSoftmax(1), nn.Identity()),
            rows,
        ),
        "norms": (nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.BatchNorm1d(4)), rows),
        "conv1d": (nn.Conv1d(4, 2, 3, padding="same", padding_mode="reflect"), signal),
        "conv": (nn.Sequential(nn.Conv2d(4, 2, 3), nn.BatchNorm2d(2), nn.Flatten()), image),
        "up": (nn.Sequential(nn.ConvTranspose2d(4, 2, 2, 2), nn.Upsample(scale_factor=2)), image),
        "image norms": (nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)), image),
        "pools": (
            nn.Sequential(
                nn.ZeroPad2d(1), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)
            ),
            image,
        ),
        "lstm": (nn.LSTM(6, 3, 2, bidirectional=True), signal),
        "gru": (nn.GRU(6, 3, batch_first=True), signal),
        "cell": (nn.LSTMCell(4, 3), rows),
        "encoder": (
            nn.TransformerEncoder(
                nn.TransformerEncoderLayer(6, 2, 8, activation="gelu"),
                1,
                enable_nested_tensor=False,
            ),
            signal,
        ),
    }


def output(model, x):
    found = model(x)
    return found[0] if isinstance(found, tuple) else found


def objects():
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.unit = "m"
    plain = collections.defaultdict(list, a=[1]), np.array([None]), Path("x"), Colour.RED
    return [argparse.Namespace(rate=0.5, kind=nn.ReLU, call=torch.sigmoid), tagged, *plain]


def write():
    for name, (model, shape) in models().items():
        x = torch.randn(shape)
        torch.save((model.eval(), x, output(model, x).detach()), f"{SIDE} {name}.pt")
    torch.save(Net(), f"{SIDE}.pth", _use_new_zipfile_serialization=False)
    torch.save(objects(), f"{SIDE}.bin")
    layers = [x for x in vars(nn).values() if isinstance(x, type) and issubclass(x, nn.Module)]
    torch.save([*layers, torch.optim.AdamW, torch.optim.lr_scheduler.StepLR], f"{SIDE}.classes")


def read_models():
    def verdict(name):
        try:
            model, x, expected = torch.load(f"{OTHER} {name}.pt", weights_only=False)
            x.requires_grad_()
            torch.testing.assert_close(found := output(model, x), expected, atol=1e-4, rtol=1e-4)
            found.sum().backward()
            return repr(model) == repr(models()[name][0]) or repr(model)
        except Exception as error:
            return repr(error)

    return {name: found for name in models() if (found := verdict(name)) is not True}


def read_older_form():
    net = torch.load(f"{OTHER}.pth", weights_only=False)
    with safe_globals([Net, nn.ParameterList, nn.Linear, nn.Embedding]):
        allowed = torch.load(f"{OTHER}.pth")
    return [(x.head.weight is x.table.weight, list(x.state_dict())) for x in (net, allowed)]


def read_objects():
    options, tagged, *plain = torch.load(f"{OTHER}.bin", weights_only=False)
    same = options == objects()[0], type(tagged) is Tagged, tagged.unit, tagged.tolist()
    return same, repr(plain)


def read_names():
    return get_unsafe_globals_in_checkpoint(f"{OTHER}.classes")


def saved(value):
    torch.save(value, stream := io.BytesIO())
    stream.seek(0)
    return stream


def probe_allow_list():
    value = [argparse.Namespace(rate=Colour.RED)]
    error = raised(torch.load, saved(value))
    with safe_globals([argparse.Namespace, Colour]):
        during = torch.load(saved(value)) == value
    return [
        isinstance(error, pickle.UnpicklingError) and "argparse.Namespace" in str(error),
        sorted(get_unsafe_globals_in_checkpoint(saved(value))),
        during,
        Colour in get_safe_globals(),
        torch.load(saved(value), pickle_module=pickle, weights_only=False) == value,
        type(raised(torch.load, saved(1), pickle_module=pickle, weights_only=True)).__name__,
        type(raised(torch.load, "absent.pt")).__name__,
        type(raised(torch.load, io.BytesIO())).__name__,
    ]


def probe_map_location():
    seen = []
    forms = ["meta", torch.device("meta"), {"cpu": "meta"}, {"cuda:0": "meta"}, None]
    forms += [lambda storage, location: seen.append(location), lambda storage, _: storage.cpu()]
    return [torch.load(saved(torch.ones(2)), form).device.type for form in forms], seen


def probe_hub():
    content = saved({"w": torch.ones(2)}).getvalue()
    requests, digest = [], hashlib.sha256(content).hexdigest()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path.replace(digest[:8], "HASH"))
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: 9 if "cut" in self.path else None])

        def log_message(self, *args):
            pass

    os.environ |= {"no_proxy": "*", "TORCH_HOME": "home"}
    default, load = torch.hub.get_dir(), torch.hub.load_state_dict_from_url
    torch.hub.set_dir(SIDE)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        found = [load(f"{url}/m-{digest[:8]}.pth?x=1", check_hash=True) for _ in range(2)]
        wrong = raised(load, f"{url}/m-00000000.pth", check_hash=True, progress=False)
        if SIDE == "ours":
            assert "ended at 9 of" in str(raised(load, f"{url}/cut.pth"))
            requests.pop()
        server.shutdown()
    kept = [name.replace(digest[:8], "HASH") for name in os.listdir(f"{SIDE}/checkpoints")]
    return default, [x["w"].tolist() for x in found], requests, "invalid hash" in str(wrong), kept


def own_failed_save_keeps_the_file():
    torch.save(1, "kept.pt")
    raised(torch.save, [torch.ones(1), lambda: 0], "kept.pt")
    return torch.load("kept.pt", mmap=True)


def own_cuda():
    stream = saved({"x": torch.ones(2, device="cuda") * 2, "where": torch.device("cuda")})
    value = torch.load(stream)
    return b"cuda:0" in stream.getvalue(), value["x"].device == value["where"], value["x"].tolist()


if __name__ == "__main__":
    report(globals())
