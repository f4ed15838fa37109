"""PyTorch's own files, read and written without it."""

import argparse
import io
import os
import pickle
import random
import struct
import tarfile
import tracemalloc
import warnings
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn
from gradloom.graph.dtypes import TENSOR_TYPES
from gradloom.io import FileFormatError

FIXTURES = Path(__file__).parent / "fixtures"
FORMS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "older"])


def sample(lib):
    """The fixtures are what PyTorch 2.13 wrote of this."""
    table = lib.arange(12.0).reshape(3, 4)
    weights = OrderedDict(a=table, b=table.T, c=table[1:, ::2], d=table[0].expand(2, 4))
    weights._metadata = {"": {"version": 1}}
    return {
        "weights": weights,
        "others": [table[:0], table[1, 1], table.bfloat16(), table > 3, table.long()],
        "trained": (lib.nn.Parameter(table + 1), lib.nn.Parameter(table + 2, False)),
        "leaf": lib.ones(2, requires_grad=True),
        "facts": [table.shape, lib.float16, lib.device("cuda:1"), lib.device("cpu")],
        "plain": [1, 2**80, -0.0, 0.1, float("inf"), "é\n", True, None, (), b"\xff", 1j],
        (1, "key"): [{3}, Counter("aab"), bytearray(b"ab")],
    }


def described(value):
    """The same for equal values of either library."""
    if isinstance(value, gl.Tensor | torch.Tensor):
        facts = type(value).__name__, described(value.dtype), value.requires_grad
        layout = (value.stride(), value.storage_offset()) if value.numel() else ()
        return facts, tuple(value.shape), layout, value.tolist()
    if isinstance(value, dict):
        items = [(key, described(item)) for key, item in value.items()]
        return type(value), items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(item) for item in value]
    return repr(value).replace("gradloom.", "torch.")


def saved(value, zipped=True, **options):
    torch.save(value, stream := io.BytesIO(), _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


def loaded(data, *args):
    return gl.load(io.BytesIO(data), *args)


def archive(records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as file:
        for name, data in records.items():
            file.writestr(f"archive/{name}", data)
    return stream.getvalue()


def records_of(data):
    file = zipfile.ZipFile(io.BytesIO(data))
    return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


@pytest.mark.parametrize("name", ["pytorch_zip.pt", "pytorch_older.pth"])
def test_stored_files_load_with_their_views(name):
    value = gl.load(FIXTURES / name)
    assert described(value) == described(sample(torch))
    value["weights"]["a"].zero_()
    assert not value["weights"]["c"].any() and value["trained"][0].all()


@FORMS
@pytest.mark.parametrize("protocol", [1, 3, 4, 5])
def test_other_protocols(zipped, protocol):
    data = saved(sample(torch), zipped, pickle_protocol=protocol)
    assert described(loaded(data)) == described(sample(torch))


@pytest.mark.parametrize("dtype", TENSOR_TYPES, ids=str)
def test_every_type_in_both_directions(dtype):
    x = (torch.arange(12).reshape(3, 4) % 5).to(getattr(torch, dtype.name))
    views = [x, x.T, x[1:, ::2], x[:0], x[1, 1]]
    assert described(loaded(saved(views, zipped=False))) == described(views)
    gl.save(loaded(saved(views)), stream := io.BytesIO(), format="torch")
    assert described(torch.load(io.BytesIO(stream.getvalue()))) == described(views)
    if x.is_complex():
        lazy = [(x * 1j).conj(), (x * 1j).conj().imag]
        assert [loaded(saved(each)).tolist() for each in lazy] == [x.tolist() for x in lazy]


@pytest.mark.everywhere(always=True)
def test_pytorch_opens_what_is_saved(tmp_path, default_device):
    with gl.defer():
        gl.save(sample(gl), path := tmp_path / "sample.pt", format="torch")
    for mmap in (False, True):
        value = torch.load(path, weights_only=True, mmap=mmap)
        assert described(value) == described(sample(torch))
        assert value["weights"]["a"].data_ptr() == value["weights"]["b"].data_ptr()
        assert value["weights"]["a"].data_ptr() % 64 == 0
    value = gl.load(path, default_device)
    assert described(value) == described(sample(gl)) and value["leaf"].device is default_device


def test_a_complex_tensor_is_saved_beside_its_parts():
    z = gl.tensor([1 + 2j, 3 + 4j])
    gl.save([z.imag, z, z[1:]], stream := io.BytesIO(), format="torch")
    parts, whole, tail = torch.load(io.BytesIO(stream.getvalue()))
    assert (parts.tolist(), whole.tolist()) == ([2, 4], z.tolist())
    assert tail.data_ptr() == whole[1:].data_ptr()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_in_both_directions():
    def facts(x):
        is_merged = x.is_sparse and x.is_coalesced()
        return described(x.layout), x._nnz(), is_merged, x.to_dense().tolist()

    coo = torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 3.0], (2, 4))
    theirs = [coo, coo.coalesce(), coo.to_sparse_csr()]
    gl.save(ours := loaded(saved(theirs)), stream := io.BytesIO(), format="torch")
    for found in ours, torch.load(io.BytesIO(stream.getvalue())):
        assert [*map(facts, found)] == [*map(facts, theirs)]
    with pytest.raises(FileFormatError, match=r"layout torch\.sparse_csc"):
        loaded(saved(coo.to_sparse_csc()))
    many = torch.zeros(1, 1, dtype=torch.int64).expand(1, 2**40), torch.ones(1).expand(2**40)
    for parts in many, (torch.tensor([[2]]), torch.ones(1)):
        bad = Command(torch._utils._rebuild_sparse_tensor, (torch.sparse_coo, (*parts, (2,))))
        with pytest.raises(FileFormatError, match="the stream"):
            loaded(saved(bad))


def test_ties_are_kept_and_clones_are_not_tied(tmp_path):
    x = gl.ones(3)
    values = [x, x.detach(), x.clone(), np.ones(2), np.float32(2), b"", gl.ones(2, device="meta")]
    gl.save(values, path := tmp_path / "x.pt", format="torch")
    first, tied, clone, array, number, nothing, meta = torch.load(path)
    first += 1
    assert (tied.tolist(), clone.tolist()) == ([2, 2, 2], [1, 1, 1])
    assert (array.dtype, number, nothing, meta.is_meta) == (torch.float64, 2.0, b"", True)
    assert gl.load(path)[-1].is_meta
    with pytest.raises(TypeError, match=r"Linear at \['b'\]; save its state_dict"):
        gl.save({"b": nn.Linear(1, 1)}, path, format="torch")
    with pytest.raises(ValueError, match="'safetensors' or 'torch', got 'pt'"):
        gl.save(x, path, format="pt")
    assert len(gl.load(path)) == len(values) and os.listdir(tmp_path) == ["x.pt"]


def test_training_goes_on_from_a_pytorch_checkpoint():
    def step(lib, model, optimizer):
        optimizer.zero_grad()
        model(lib.arange(6.0).reshape(2, 3)).square().sum().backward()
        optimizer.step()

    theirs, ours = torch.nn.Linear(3, 2), nn.Linear(3, 2)
    adam, our_adam = torch.optim.Adam(theirs.parameters(), 0.1), gl.optim.Adam(ours.parameters())
    step(torch, theirs, adam)
    state = loaded(saved({"model": theirs.state_dict(), "optimizer": adam.state_dict()}))
    ours.load_state_dict(state["model"])
    our_adam.load_state_dict(state["optimizer"])
    step(torch, theirs, adam)
    step(gl, ours, our_adam)
    np.testing.assert_allclose(ours.weight.numpy(), theirs.weight.detach(), rtol=1e-5)


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_values_and_attributes(protocol):
    table = np.arange(6).reshape(2, 3)
    arrays = [table, table.T, table.astype(">f4"), table[:0], np.array(["ab", "c"]), table > 2]
    arrays += [np.float64(0.5), np.uint32(7), np.str_("é"), np.bool_(True), np.array(1j)]
    x = torch.ones(2)
    x.note = {"unit": "m"}
    found, y, rest = loaded(saved([arrays, x, [range(3), slice(2)]], pickle_protocol=protocol))
    for ours, theirs in zip(found, arrays, strict=True):
        assert type(ours) is type(theirs) and ours.dtype.name == theirs.dtype.name
        np.testing.assert_array_equal(ours, theirs)
    assert y.note == x.note and rest == [range(3), slice(2)]


def test_locations_byte_order_and_missing_checksums():
    records = records_of(saved(torch.tensor([1.0, 2.0])))
    records["data.pkl"] = records["data.pkl"].replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1")
    records |= {"byteorder": b"big", "data/0": struct.pack(">2f", 1, 2)}
    data, seen = archive(records, zipfile.ZIP_DEFLATED), []
    assert loaded(data).tolist() == [1, 2]
    assert loaded(data, "meta").is_meta and loaded(data, {"cuda:1": "meta"}).is_meta
    loaded(data, lambda storage, location: seen.append(location))
    assert seen == ["cuda:1"]
    with pytest.raises(ZeroDivisionError):
        loaded(data, lambda storage, location: 1 / 0)
    torch.serialization.set_crc32_options(False)
    try:
        assert loaded(saved(torch.ones(1))).item() == 1
    finally:
        torch.serialization.set_crc32_options(True)


def test_older_files_in_a_row_and_python_2():
    stream = io.BytesIO(saved(torch.ones(1), False) + saved(torch.zeros(1), False))
    assert [gl.load(stream).item() for _ in range(2)] == [1, 0]
    # Python 2 wrote strings as bytes, and an OrderedDict as a call with its items.
    text = b"\x80\x02ccollections\nOrderedDict\n]](U\x02\xc3\xa9K\x01ea\x85R."
    assert loaded(archive({"data.pkl": text})) == OrderedDict({"é": 1})


def test_many_small_values_fit_the_cap(monkeypatch):
    monkeypatch.setattr("gradloom.io.pytorch.unpickler.BASE_BYTES", 10_000)
    rows = list(torch.zeros(1000, 1, dtype=torch.uint8))
    for value in (rows, [[] for _ in rows], [1] * 9000, dict.fromkeys(range(9000))):
        assert len(loaded(saved(value))) == len(value)


class Command:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@FORMS
def test_code_is_refused_by_name(tmp_path, zipped):
    for value, name in [
        (Command(os.mkdir, (str(tmp_path / "ran"),)), "mkdir"),
        (Command(eval, ("1",)), "builtins.eval"),
        (argparse.Namespace(), "argparse.Namespace"),
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (torch.zeros(1, dtype=torch.float8_e5m2), "torch.float8_e5m2"),
        (np.array([None]), "NumPy's type O8"),
        (Command(np.ndarray, ((2**40,),)), "calls ndarray"),
        (Command(torch.Tensor, (2**40,)), "calls Tensor"),
        (Command(OrderedDict, (), {"items": 1}), "attribute items"),
        (Command(torch.device, ("cpu",), {"type": "cuda"}), "state of a Device"),
    ]:
        with pytest.raises(FileFormatError, match=f"cannot load 'the stream': .*{name}"):
            loaded(saved({"x": value}, zipped))
    assert not os.listdir(tmp_path)


def test_other_kinds_of_file_are_named():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), script := io.BytesIO())
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as file:
        file.addfile(tarfile.TarInfo("storages"))
    for data, message in [
        (script.getvalue(), "TorchScript"),
        (tar.getvalue(), "tar archive"),
        (pickle.dumps([1]), "torch.save did not write"),
        (archive({"x.npy": b""}), "lacks the record data.pkl"),
        (saved(torch.ones(9))[:-30], "truncated"),
        (saved(torch.ones(9), False)[:-3], "truncated"),
        (saved(torch.ones(9)).replace(b"\x80?", b"\x81?", 1), "CRC"),
        (archive({"data.pkl": b"\x80\x02cos\x1b[2J\nx\n."}), r"needs os\\x1b\[2J.x"),
    ]:
        with pytest.raises(FileFormatError, match=message):
            loaded(data)


def view(*layout):
    storage = torch.ones(4)._typed_storage()
    return saved(Command(torch._utils._rebuild_tensor_v2, (storage, *layout, False, {})))


def pickled(body):
    return archive({"data.pkl": b"\x80\x02" + body + b"."}, zipfile.ZIP_DEFLATED)


def zip_bomb():
    records = records_of(saved(torch.zeros(70_000, dtype=torch.uint8)))
    text = records["data.pkl"].replace(struct.pack("<i", 70_000), struct.pack("<i", 40 * 2**20))
    return archive({"data.pkl": text, "data/0": bytes(40 * 2**20)}, zipfile.ZIP_DEFLATED)


def lying_count(zipped):
    data, count = saved(torch.zeros(70_000), zipped), struct.pack("<i", 70_000)
    if not zipped:
        return data.replace(count, struct.pack("<i", 2**31 - 1))
    records = records_of(data)
    return archive(records | {"data.pkl": records["data.pkl"].replace(count, b"\xff\xff\xff\x7f")})


HOSTILE = {
    "zip bomb": (zip_bomb, "unpacks to more than"),
    "long pickle": (lambda: pickled(b"N0" * 10**6), "unpacks to more than"),
    "count": (lambda: lying_count(True), "expected 8,589,934,588 bytes"),
    "older count": (lambda: lying_count(False), "truncated"),
    "string length": (lambda: b"\x80\x02\x8e" + struct.pack("<Q", 2**40), "only 0 remain"),
    "past the end": (lambda: view(1, (4,), (1,)), "outside its storage"),
    "long stride": (lambda: view(0, (2,), (2**62,)), "outside its storage"),
    "negative stride": (lambda: view(3, (2,), (-1,)), "from 0 to 2"),
    "overflow": (lambda: view(0, (2**40, 2**40), (0, 0)), "no tensor has shape"),
    "rank": (lambda: view(0, (1,) * 65, (1,) * 65), "at most 64 dimensions"),
    "bytearray": (lambda: saved(Command(bytearray, (2**40,))), "expected a bytes"),
    "set of a range": (lambda: saved(Command(set, (range(2**40),))), "expected a list"),
    "deep tuples": (lambda: pickled(b")" + b"\x85" * 5000), "nests more than 64"),
    "deep lists": (lambda: pickled(b"](" * 10**5 + b"e" * 10**5), "nests more than 64"),
    "deep key": (lambda: pickled(b"})" + b"\x85" * 5000 + b"Ns"), "key of more than"),
    "doubling": (lambda: pickled(b")" + b"q\0h\0\x86" * 60), "repeats its containers"),
    "doubling key": (lambda: pickled(b"})" + b"q\0h\0\x86" * 60 + b"Ns"), "key of more than"),
    "collisions": (lambda: saved({n * (2**61 - 1) for n in range(99)}), "share a hash"),
    "copies": (
        lambda: pickled(
            b"c_codecs\nencode\nq\0X\0\0\1\0" + b"a" * 2**16 + b"X\6\0\0\0latin1\x86q\1"
            + b"h\0h\1R" * 10**4
        ),
        "unpacks to more than",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_file_is_refused_within_the_cap(case, tmp_path):
    make, message = HOSTILE[case]
    (path := tmp_path / "x.bin").write_bytes(make())
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match=f"x.bin.*{message}"):
            gl.load(path)
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()


def test_a_huge_memo_index_takes_no_memory():
    assert loaded(pickled(b"K\7r\xff\xff\xff\xff")) == 7


def mutated(data, choose):
    data = bytearray(data)
    for _ in range(choose.choice([1, 1, 2, 5])):
        at, other = choose.randrange(len(data)), choose.randrange(len(data))
        data[at : at + choose.choice([0, 1, 1, 1, 4])] = choose.choice(
            [
                choose.randbytes(1),
                b"",
                b"\xff" * 4,
                b"\0",
                data[other : other + choose.randrange(30)],
            ]
        )
    return bytes(data)


def read_all(value):
    if isinstance(value, gl.Tensor):
        assert value.is_meta or not value.numel() or value.storage_offset() >= 0
        assert value._offset + value._spec.span <= value._cell.buffer.size
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            read_all(item)


@pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("target", ["zip", "pickle", "older"])
@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_load_or_are_refused(target, rounds):
    choose, refused = random.Random(target), 0
    if target == "pickle":
        records = records_of(saved([sample(torch), np.arange(3.0), np.int8(1)]))
    else:
        data = (
            FIXTURES / ("pytorch_zip.pt" if target == "zip" else "pytorch_older.pth")
        ).read_bytes()
    for _ in range(rounds):
        if target == "pickle":
            damaged = archive(records | {"data.pkl": mutated(records["data.pkl"], choose)})
        else:
            damaged = mutated(data, choose)
        try:
            read_all(loaded(damaged))
        except FileFormatError as error:
            assert "the stream" in str(error) and str(error).isprintable()
            refused += 1
    assert rounds / 2 < refused < rounds
