import errno
import io
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from oracle import assert_close

import gradloom as gl
from gradloom import nn
from gradloom.io import FileFormatError, atomic_path

FIXTURE = Path(__file__).parent / "fixtures" / "format_1.safetensors"
TYPES = [gl.float64, gl.float32, gl.float16, gl.bfloat16, gl.int64, gl.int32, gl.uint8, gl.bool]


def sample():
    table = gl.tensor([[1.0, 2, 3], [4, 5, 6]])
    return {
        "model": {"z.weight": table.T, "a.bias": table[0].to(gl.bfloat16)},
        "state": {0: {"step": gl.tensor(7)}, "0": {"step": gl.tensor([True])}, (1, 2): None},
        "plain": [1, 2**80, -0.0, 0.1, math.inf, -math.inf, math.nan, "é\n", True, (), b"\x00"],
        "other": (np.arange(3, dtype=np.uint32), gl.float16, gl.device("cuda:1")),
        "trainable": gl.tensor([0.5], requires_grad=True),
    }


def described(value):
    if isinstance(value, gl.Tensor):
        return value.dtype, value.shape, value.requires_grad, value.detach().numpy().tobytes()
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value)(map(described, value))
    return repr(value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_nested_values_come_back_the_same(path):
    gl.save(sample(), path)
    assert described(gl.load(str(path), "cpu", weights_only=True)) == described(sample())
    gl.save(sample(), stream := io.BytesIO())
    assert stream.getvalue() == path.read_bytes()
    assert described(gl.load(io.BytesIO(stream.getvalue()))) == described(sample())


def test_format_1_still_loads():
    assert described(gl.load(FIXTURE)) == described(sample())


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type_and_layout(path, dtype):
    x = gl.tensor(np.arange(12).reshape(3, 4) % 5, dtype=dtype)
    views = [x, x.T, x[1:, ::2], x[0].expand(2, 4), x[:0], x[1, 1]]
    gl.save(views, path)
    assert described(gl.load(path)) == described(views)


def test_names_that_collide_stay_apart(path):
    value = {"a.b": gl.tensor(1), "a": {"b": gl.tensor(2)}, "__metadata__": gl.tensor(3)}
    for each in (value, gl.tensor([4]), {"\ud800": gl.tensor(5)}, {}, 3):
        gl.save(each, path)
        assert described(gl.load(path)) == described(each)


def test_state_dicts_pass_to_and_from_pytorch(path):
    ours, theirs = nn.Linear(3, 2), torch.nn.Linear(3, 2)
    gl.save(ours.state_dict(), path)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert_close(ours.weight.detach(), theirs.weight)
    theirs = torch.nn.Linear(3, 2).bfloat16()
    safetensors.torch.save_file(theirs.state_dict(), path, {"format": "pt"})
    ours.load_state_dict(gl.load(path))
    assert_close(ours.bias.detach(), theirs.bias)


def test_damage_is_refused_by_name(path):
    gl.save({"a": gl.tensor([1.0, 2.0]), "step": 3}, path)
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    key = whole.index(b"gradloom")
    # Without its metadata key, the file is a valid plain one.
    del flipped[key : key + len("gradloom")]
    for damaged in [b"text, not tensors", *flipped, *(whole[:n] for n in range(len(whole)))]:
        path.write_bytes(damaged)
        with pytest.raises(FileFormatError, match=r"model\.safetensors"):
            gl.load(path)


def test_a_later_version_and_an_unknown_type_are_refused(path):
    safetensors.numpy.save_file({}, path, {"gradloom": json.dumps({"version": 2})})
    with pytest.raises(FileFormatError, match="version 2"):
        gl.load(path)
    for dtype in (torch.float8_e4m3fn, torch.uint16):
        safetensors.torch.save_file({"a": torch.zeros(2, dtype=dtype)}, path)
        with pytest.raises(FileFormatError, match=r"'a' in .*model\.safetensors' has the unsup"):
            gl.load(path)


def test_plain_values_past_the_limit_of_the_header_are_refused(path, monkeypatch):
    monkeypatch.setattr("gradloom.io.files.MAX_HEADER_BYTES", 1000)
    for destination in (path, io.BytesIO()):
        with pytest.raises(ValueError, match="at most 1,000 bytes of plain values"):
            gl.save({"losses": [0.5] * 300}, destination)
    assert not path.exists()


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    gl.save({"a": gl.tensor([1])}, path)
    with pytest.raises(TypeError, match=r"Linear at \['b'\]; save its state_dict"):
        gl.save({"a": gl.tensor([2]), "b": nn.Linear(1, 1)}, path)

    def full_disk(arrays, temporary, metadata):
        temporary.write_bytes(b"half")
        raise safetensors.SafetensorError(f"I/O error (os error {errno.ENOSPC})")

    monkeypatch.setattr(safetensors.numpy, "save_file", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        gl.save({"a": gl.tensor([2]), "b": gl.tensor([3])}, path)
    assert gl.load(path)["a"].tolist() == [1]
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_what_a_killed_save_leaves_is_removed_by_the_next(path):
    # The system ends the process in the middle of the write, as `kill -9` would.
    code = """
import resource, signal, sys, gradloom as gl, numpy as np
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
gl.save({"a": np.ones(2**16)}, sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-B", "-c", code, path.with_name("a")]).returncode < 0
    assert os.listdir(path.parent)
    gl.save({}, path)
    assert os.listdir(path.parent) == [path.name]


def test_a_save_leaves_that_of_a_live_process_alone(path):
    code = "import sys, gradloom as gl; gl.save({}, sys.argv[1])"
    with atomic_path(path) as temporary:
        temporary.write_text("mine")
        subprocess.run([sys.executable, "-c", code, path], check=True)
    assert path.read_text() == "mine"


def test_saving_needs_no_locks(path, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("filelock.lock_descriptor", unsupported)
    gl.save({"a": 1}, path)
    assert gl.load(path) == {"a": 1}


def test_bad_paths_and_endless_nesting(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        gl.load(path)
    with pytest.raises(FileNotFoundError, match="missing/x'"):
        gl.save({}, path.parent / "missing" / "x")
    with pytest.raises(IsADirectoryError):
        gl.save({}, path.parent)
    with pytest.raises(TypeError, match="path or a file"):
        gl.save(path, {})
    (loop := []).append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        gl.save(loop, path)
    deepest = 0
    for _ in range(64):
        deepest = {"a": deepest}
    gl.save(deepest, path)
    assert gl.load(path) == deepest


def test_replacing_keeps_links_and_permissions(path):
    path.write_text("old")
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    with atomic_path(link) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert link.is_symlink() and path.read_text() == "new"
    assert path.stat().st_mode & 0o777 == 0o640


def test_bfloat16_loads_in_a_process_that_has_not_used_it(tmp_path):
    gl.save({"a": gl.tensor([1.5]).bfloat16()}, path := tmp_path / "half.safetensors")
    code = f"import gradloom as gl; print(gl.load({str(path)!r})['a'].dtype)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "gradloom.bfloat16\n"


def test_weights_that_do_not_fit_name_their_file_and_change_nothing(path):
    model = gl.nn.Linear(2, 3)
    before = model.weight.tolist()
    gl.save({"model": {"weight": gl.ones(3, 2), "bias": gl.ones(4)}}, path)
    with pytest.raises(RuntimeError, match=r"model\.safetensors'\n  bias: size mismatch"):
        model.load_state_dict(gl.load(path)["model"])
    assert model.weight.tolist() == before
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FileFormatError, match=r"safetensors' is truncated.*'model\.weight'"):
        gl.load(path)
