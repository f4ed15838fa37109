"""The kernels that the CPU runs also print as WGSL and give the right answers on an adapter."""

import os
import struct

import numpy as np
import pytest
import wgpu

from gradloom.backends.webgpu.printer import print_shader
from gradloom.graph.device import Device
from gradloom.graph.dtypes import float32, int32
from gradloom.graph.nodes import Buffer, Ref
from gradloom.graph.scalar import exp, tanh
from gradloom.graph.spec import dense
from gradloom.kernels.launch import Launcher, Pointer
from gradloom.kernels.lookup import lower_scatter
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import lower_map
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.target import Target

GPU = Device("webgpu")
USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC


class Workgroups(Target):
    lanes = panel = 64
    index = int32
    scratch_bytes = 16384
    grain = 256
    parallelism = 1024
    dot = copy = matmul = None


@pytest.fixture(scope="module")
def device():
    adapters = wgpu.gpu.enumerate_adapters_sync()
    usable = [adapter for adapter in adapters if adapter.info["backend_type"] != "OpenGL"]
    if not usable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Vulkan, Metal or DX12 adapter")
    return usable[0].request_device_sync()


@pytest.fixture
def plan():
    return Launcher(GPU, Workgroups())


def source(array):
    dtype = float32 if array.dtype.kind == "f" else int32
    buffer = Buffer(GPU, dtype, array.size, array.astype(dtype.numpy))
    return Operand.source(Ref(buffer, dense(GPU, dtype, array.shape)))


def run(device, plan, result):
    buffers = {}

    def upload(buffer):
        if buffer not in buffers:
            dirty = np.full(buffer.size, -1, np.int32)
            data = dirty if buffer.memory is None else buffer.memory
            buffers[buffer] = device.create_buffer_with_data(data=data, usage=USAGE)
        return buffers[buffer]

    for launch in plan.launches:
        words = [each.offset if isinstance(each, Pointer) else each for each in launch.arguments]
        data = b"".join(struct.pack("f" if isinstance(w, float) else "i", w) for w in words)
        bound = [(device.create_buffer_with_data(data=data, usage=USAGE), False)]
        for parameter, argument in zip(launch.function.parameters, launch.arguments):
            if isinstance(argument, Pointer):
                bound.append((upload(argument.buffer), parameter.written))
        layout = device.create_bind_group_layout(
            entries=[
                {
                    "binding": n,
                    "visibility": wgpu.ShaderStage.COMPUTE,
                    "buffer": {"type": "storage" if written else "read-only-storage"},
                }
                for n, (_, written) in enumerate(bound)
            ]
        )
        entries = [{"binding": n, "resource": {"buffer": b}} for n, (b, _) in enumerate(bound)]
        module = device.create_shader_module(code=print_shader(launch.function))
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
        compute.dispatch_workgroups(launch.programs)
        compute.end()
        device.queue.submit([encoder.finish()])
    content = device.queue.read_buffer(buffers[result.all_leaves[0].buffer])
    return np.frombuffer(content, np.float32).reshape(result.shape)


def test_elementwise(device, plan):
    rng = np.random.default_rng(0)
    x, bias = rng.normal(0, 40, (37, 101)), rng.normal(size=37)
    out = plan.temporary(x.shape, float32)
    operands = source(x), source(bias).repeated(1, 101)
    lower_map(plan, out.storing(lambda _, x, bias: tanh(x + bias) * 2, *operands))
    np.testing.assert_allclose(run(device, plan, out), np.tanh(x + bias[:, None]) * 2, atol=1e-4)


def test_rows_with_a_fused_store(device, plan):
    def softmax(k, x, out):
        (row,), width = k.position, x.shape[1]
        top = k.max(x[row, i] for i in k.lanes(width))
        total = k.sum(exp(x[row, i] - top) for i in k.lanes(width))
        for i in k.lanes(width):
            out[row, i] = exp(x[row, i] - top) / total

    x = np.random.default_rng(0).normal(size=(9, 150))
    out = plan.temporary(x.shape, float32)
    plan.launch(softmax, (9,), source(x), out.storing(lambda y: y * 3))
    expected = 3 * np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(run(device, plan, out), expected, atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_reduction(device, plan, axis):
    x = np.random.default_rng(0).normal(size=(130, 77))
    out = plan.temporary((x.shape[1 - axis],), float32)
    lower_reduce(plan, source(x), out, "add", (axis,))
    np.testing.assert_allclose(run(device, plan, out), x.sum(axis), atol=1e-4)


def test_scatter(device, plan):
    rng = np.random.default_rng(0)
    rows, ids = rng.normal(size=(300, 70)), rng.integers(0, 40, 300) * 2
    out = plan.temporary((90, 70), float32)
    lower_scatter(plan, source(rows), source(ids), None, out.as_sink(), True)
    expected = np.zeros(out.shape)
    np.add.at(expected, ids, rows)
    found = run(device, plan, out)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not found[1::2].any()
