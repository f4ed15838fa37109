"""Times a whole training step of each workload beside its peers: `python -m benchmarks`."""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.machine import measure_peaks
from benchmarks.runner import OURS, PEERS, Runner, save_weights
from benchmarks.workloads import WORKLOADS


def measure(name, names, rounds, seconds):
    with tempfile.TemporaryDirectory() as folder:
        save_weights(name, weights := Path(folder) / "weights.npz")
        # Starting and compiling are not timed here, so they may overlap.
        with ThreadPoolExecutor(len(names)) as pool:
            started = dict(zip(names, pool.map(lambda each: Runner(each, name, weights), names)))
    runners = {each: runner for each, runner in started.items() if runner.report}
    if missing := [each for each in OURS if each in started and each not in runners]:
        raise SystemExit(f"{name}: {missing[0]} failed")
    reference = next(iter(runners.values())).report["losses"]
    for each, runner in runners.items():
        np.testing.assert_allclose(
            runner.report["losses"], reference, 2e-3, err_msg=f"{name} {each}"
        )
    for _ in range(rounds):
        for runner in runners.values():
            # Let the last one's threads stop spinning.
            time.sleep(0.05)
            runner.begin(seconds)
            runner.finish()
    for runner in started.values():
        runner.close()
    return {
        each: runner.report | {"quartiles": np.percentile(runner.times, (25, 50, 75)).tolist()}
        for each, runner in runners.items()
    }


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
        report.publish(text, results)


if __name__ == "__main__":
    main()
