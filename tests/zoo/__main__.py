"""Prints the share of transformers' and timm's architectures that agree with PyTorch."""

import argparse
import os
import tempfile
from pathlib import Path

from tests.zoo import AGREES, IN_FLOAT64, UNBUILT, names_in, verdicts

parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
parser.add_argument("names", nargs="*", default=["transformers", "timm"], help="or timm.resnet")
parser.add_argument("--keep", type=Path, help="a folder for the results, so that a run can go on")
parser.add_argument("--device", default="cpu")
parser.add_argument("--jobs", type=int, default=os.cpu_count())
options = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary:
    (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
    for given in options.names:
        names = [given] if "." in given else names_in(given)
        found = verdicts(names, folder.resolve(), options.device, options.jobs)
        built = {name: text for name, text in found.items() if not text.startswith(UNBUILT)}
        others = {name: text for name, text in built.items() if text != AGREES}
        differing = [name + IN_FLOAT64 for name in others if others[name].startswith("DIFFERS")]
        again = verdicts(differing, folder.resolve(), options.device, options.jobs)
        for name, text in others.items():
            print(f"{name}: {text.splitlines()[0]}")
            if second := again.get(name + IN_FLOAT64):
                print(f"    in float64: {second.splitlines()[0]}")
        if unbuilt := [name.partition(".")[2] for name in found if name not in built]:
            print(f"{UNBUILT} ({len(unbuilt)}): {' '.join(unbuilt)}")
        count = len(built) - len(others)
        print(f"{given}: {count} of {len(built)} agree ({count / max(len(built), 1):.1%})\n")
