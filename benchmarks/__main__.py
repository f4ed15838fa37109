"""Times a whole training step of each workload beside its peers: `python -m benchmarks`."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.machine import measure_peaks
from benchmarks.runner import OURS, PEERS, Runner, save_weights, take_turns
from benchmarks.workloads import WORKLOADS


def measure(name, names, rounds, seconds):
    with tempfile.TemporaryDirectory() as folder:
        save_weights(name, weights := Path(folder) / "weights.npz")
        # Starting and compiling are not timed here, so they may overlap.
        with ThreadPoolExecutor(len(names)) as pool:
            started = dict(zip(names, pool.map(lambda each: Runner(each, name, weights), names)))
    return take_turns(started, rounds, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each runner in a round")
    parser.add_argument("--json", type=Path, help="also write the raw results here")
    options = parser.parse_args()
    peaks, results = measure_peaks(), {}
    for name in options.only:
        names = [*OURS, *options.peers, *["torch-chunked"] * (name == "head")]
        results[name] = measure(name, names, options.rounds, options.seconds)
        print(
            name,
            {each: round(r["quartiles"][1], 2) for each, r in results[name].items()},
            flush=True,
        )
    # The machine's speed drifts, so its peak is the better of two readings.
    peaks = [*map(max, peaks, measure_peaks())]
    print(text := report.tables(results, *peaks))
    if options.json:
        options.json.write_text(json.dumps({"peaks": peaks, "results": results}))
    if len(results) == len(WORKLOADS) and len(options.peers) == len(PEERS):
        report.publish("steps", text)
        report.chart(results, report.DOCS / "speed.png")


if __name__ == "__main__":
    main()
