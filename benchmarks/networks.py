"""Times unmodified PyTorch programs under `gradloom run` and under PyTorch.

python -m benchmarks.networks [--pretrained | --written-out] [--task train infer]
    [--dtype float32 bfloat16] [--device cuda]
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks import report
from benchmarks.runner import Runner, take_turns
from gradloom.standin import environment

PROGRAM = "benchmarks.programs"
KINDS = {
    "resnet": "ResNet-18",
    "mobilenet": "MobileNet-v2",
    "unet": "U-Net",
    "vit": "ViT-Tiny",
    "bert": "BERT, width 384",
    "llama": "Llama, width 576",
}
PRETRAINED = {"bert-base": "BERT-base", "smollm2": "SmolLM2-135M", "resnet18": "ResNet-18"}
# With attention spelled in primitives.
WRITTEN_OUT = {"llama-256": "Llama, 4 x 256 tokens", "llama-1024": "Llama, 1 x 1,024 tokens"}
SETS = {"networks": KINDS, "pretrained": PRETRAINED, "written out": WRITTEN_OUT}
NAMES = KINDS | PRETRAINED | WRITTEN_OUT
CONVOLUTIONAL = "resnet", "mobilenet", "unet", "resnet18"
OURS = "gradloom", "gradloom-compile"
PEERS = "torch", "torch-compile"
TITLES = "`gradloom run`", "with `torch.compile`", "PyTorch", "with `torch.compile`"


def with_formats(name, names, on_gpu):
    """On a GPU, images are channels-last, as users are advised. U-Net's blocks undo that."""
    if name not in CONVOLUTIONAL:
        return names
    if on_gpu and name != "unet":
        return [f"{each} channels_last" for each in names]
    # On a GPU, PyTorch's compiler picks the format itself.
    return [*names, *(f"{each} channels_last" for each in names if each in PEERS[: 2 - on_gpu])]


def started(name, names, task, dtype, device="cpu", profiles=None):
    """The runners of a network, each of which has taken its first steps from the same weights."""

    def start(runner):
        kind = runner.split()[0]
        variables = environment(device) if kind in OURS else {}
        place = "cpu" if device == "cpu" else "cuda"
        profile = [profiles / f"profile-{name}.txt"] if profiles and kind == OURS[0] else []
        arguments = weights, task, dtype, place, *profile
        return Runner(runner, name, *arguments, environment=variables, module=PROGRAM)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        weights = Path(folder) / "weights.npz"
        subprocess.run([sys.executable, "-m", PROGRAM, "save", name, weights], check=True)
        return dict(zip(names, pool.map(start, names)))


def measure(networks, names, task, dtype, options):
    """Each network's results. A peer's is that of its faster memory format."""

    def start(name):
        runners = with_formats(name, names, on_gpu=options.device != "cpu")
        return started(name, runners, task, dtype, options.device, options.profiles)

    # Compiling takes most of the time, so it is done side by side where there are the cores.
    at_once = max(os.cpu_count() * 3 // 8, 1)
    for first in range(0, len(networks), at_once):
        with ThreadPoolExecutor(at_once) as pool:
            some = dict(zip(networks[first:], pool.map(start, networks[first : first + at_once])))
        for name, runners in some.items():
            tolerance = 2e-3 if dtype == "float32" else 3e-2
            results = take_turns(runners, options.rounds, options.seconds, tolerance)
            slowest_first = sorted(results, key=lambda each: -report.median(results[each]))
            yield name, {each.split()[0]: results[each] for each in slowest_first}


def speedups(row):
    """`gradloom run` against PyTorch as it is, and our faster way against its faster way."""
    times = {each: report.median(result) for each, result in row.items()}
    ours, theirs = (min(times[each] for each in side if each in times) for side in (OURS, PEERS))
    return times["torch"] / times["gradloom"], theirs / ours


def table(title, results):
    lines = []
    for name, row in results.items():
        times = [report.time_cell(row[each]) if each in row else "" for each in OURS + PEERS]
        memory = " / ".join(f"{row[each]['peak']:.0f}" for each in ("gradloom", "torch"))
        ratios = (f"**{ratio:.2f}x**" for ratio in speedups(row))
        lines.append([NAMES[name], *times, *ratios, memory])
    means = map(geometric_mean, zip(*map(speedups, results.values())))
    lines.append(["Geometric mean", *[""] * 4, *(f"**{mean:.2f}x**" for mean in means), ""])
    header = [f"{title}, ms", *TITLES, "Unchanged", "Best against best", "Peak MB"]
    return report.markdown(header, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choose = partial(parser.add_argument, dest="set", action="store_const", default="networks")
    choose("--pretrained", const="pretrained", help="fine-tune the Hub's models")
    choose("--written-out", const="written out", help="attention in primitives")
    parser.add_argument("--only", nargs="+", choices=NAMES)
    parser.add_argument("--task", nargs="+", choices=("train", "infer"), default=["train"])
    parser.add_argument("--dtype", nargs="+", choices=("float32", "bfloat16"), default=["float32"])
    parser.add_argument("--no-compile", action="store_true", help="PyTorch's takes minutes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each runner in a round")
    parser.add_argument("--device", default="cpu", help="on a GPU, batches are larger")
    parser.add_argument("--profiles", type=Path, help="on a GPU, a folder for our kernels' times")
    options = parser.parse_args()
    runners = [each for each in OURS + PEERS if not (options.no_compile and "compile" in each)]
    for task, dtype in itertools.product(options.task, options.dtype):
        networks = options.only or [*SETS[options.set]]
        results = dict(measure(networks, runners, task, dtype, options))
        title = f"{'Training' if task == 'train' else 'Inference'} in {dtype}"
        print(text := table(title, results), end="\n\n", flush=True)
        if not options.only and options.device == "cpu":
            report.publish(f"{options.set} {task} {dtype}", text)


if __name__ == "__main__":
    main()
