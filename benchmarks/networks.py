"""Times unmodified PyTorch programs under `gradloom run` and under PyTorch.

python -m benchmarks.networks [--pretrained] [--task train infer] [--dtype float32 bfloat16]
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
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
CONVOLUTIONAL = "resnet", "mobilenet", "unet", "resnet18"
OURS = "gradloom", "gradloom-compile"
PEERS = "torch", "torch-compile"
TITLES = "`gradloom run`", "with `torch.compile`", "PyTorch", "with `torch.compile`"


def measure(name, task, dtype, names, rounds, seconds):
    """A peer's result is that of its faster memory format."""
    if name in CONVOLUTIONAL:
        names = [*names, *(f"{each} channels_last" for each in names if each in PEERS)]

    def start(runner):
        variables = environment("cpu") if runner in OURS else {}
        return Runner(runner, name, weights, task, dtype, environment=variables, module=PROGRAM)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        weights = Path(folder) / "weights.npz"
        subprocess.run([sys.executable, "-m", PROGRAM, "save", name, weights], check=True)
        runners = dict(zip(names, pool.map(start, names)))
    results = take_turns(runners, rounds, seconds, 2e-3 if dtype == "float32" else 3e-2)
    slowest_first = sorted(results, key=lambda each: -report.median(results[each]))
    return {each.split()[0]: results[each] for each in slowest_first}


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
        lines.append([(KINDS | PRETRAINED)[name], *times, *ratios, memory])
    means = map(geometric_mean, zip(*map(speedups, results.values())))
    lines.append(["Geometric mean", *[""] * 4, *(f"**{mean:.2f}x**" for mean in means), ""])
    header = [f"{title}, ms", *TITLES, "Unchanged", "Best against best", "Peak MB"]
    return report.markdown(header, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pretrained", action="store_true", help="fine-tune the Hub's models")
    parser.add_argument("--only", nargs="+", choices=KINDS | PRETRAINED)
    parser.add_argument("--task", nargs="+", choices=("train", "infer"), default=["train"])
    parser.add_argument("--dtype", nargs="+", choices=("float32", "bfloat16"), default=["float32"])
    parser.add_argument("--no-compile", action="store_true", help="PyTorch's takes minutes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each runner in a round")
    options = parser.parse_args()
    runners = [each for each in OURS + PEERS if not (options.no_compile and "compile" in each)]
    for task, dtype in itertools.product(options.task, options.dtype):
        results = {
            name: measure(name, task, dtype, runners, options.rounds, options.seconds)
            for name in options.only or (PRETRAINED if options.pretrained else KINDS)
        }
        title = f"{'Training' if task == 'train' else 'Inference'} in {dtype}"
        print(text := table(title, results), end="\n\n", flush=True)
        if not options.only:
            report.publish(
                f"{'pretrained' if options.pretrained else 'networks'} {task} {dtype}", text
            )


if __name__ == "__main__":
    main()
