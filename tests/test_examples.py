"""Each script in examples/ learns something from a little data that is made here."""

import gzip
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io

EXAMPLES = Path(__file__).parents[1] / "examples"


def script(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture
def run(capsys):
    """Run a script, and return the number that ends each line, under the text before its colon."""

    def run(name, *arguments):
        script(name)["main"]([str(argument) for argument in arguments])
        lines = capsys.readouterr().out.splitlines()
        return {line.split(":")[0]: float(line.split()[-1]) for line in lines}

    return run


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def test_digits(run, tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(2, size=(10, 7, 7)).repeat(4, 1).repeat(4, 2)
    labels = np.arange(10).repeat(10)
    train, test = 200 * patterns[labels] + rng.integers(56, size=(2, 100, 28, 28))
    paths = [tmp_path / name for name in ("train.csv.gz", "images.gz", "labels.gz")]
    np.savetxt(paths[0], np.column_stack([train.reshape(100, -1), labels]), "%d", ",")
    write_idx(paths[1], test)
    write_idx(paths[2], labels)
    assert run("digits", *paths, "--epochs", 8)["test accuracy"] > 0.9


def write_ts(path, seed):
    rng, lines = np.random.default_rng(seed), ["# Three voices", "@data"]
    for voice in np.arange(54) % 3:
        channels = 0.3 * rng.normal(size=(3, rng.integers(2, 9)))
        channels[voice] += 1
        lines.append(":".join([*(",".join(map(str, row)) for row in channels), "abc"[voice]]))
    path.write_text("\n".join(lines))
    return path


def test_speakers(run, tmp_path):
    train, test = write_ts(tmp_path / "train.ts", 0), write_ts(tmp_path / "test.ts", 1)
    assert run("speakers", train, test, "--epochs", 10)["test accuracy"] > 0.9


def test_penn_treebank(run, tmp_path):
    sentence = " ".join(f"word{n}" for n in range(11))
    for part, lines in {"train": 670, "valid": 35, "test": 7}.items():
        (tmp_path / f"ptb.{part}.txt").write_text(f" {sentence} \n" * lines)
    assert run("penn_treebank", tmp_path, "--epochs", 6)["test perplexity"] < 2
    with pytest.raises(SystemExit, match=r"expected ptb\.train\.txt in"):
        run("penn_treebank", tmp_path / "elsewhere")


def test_burgers(run, tmp_path):
    t, x = np.linspace(0, 0.1, 3)[:, None], np.linspace(-1, 1, 9)[:, None]
    solution = script("burgers")["exact"](*np.meshgrid(t, x))
    path = tmp_path / "solution.mat"
    scipy.io.savemat(path, {"t": t, "x": x, "usol": solution})
    # L-BFGS amplifies rounding: after fewer steps, the processor decides which side of 0.3 it is.
    printed = run("burgers", path, "--steps", 8, "--points", 256, "--depth", 2)
    assert printed["step 8"] < 0.3


def test_the_computed_burgers_solution_is_the_published_one(data_dir):
    reference = script("burgers")["reference"]
    for ours, theirs in zip(reference(None), reference(data_dir / "burgers_shock.mat")):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_forecast_learns_its_made_up_series(run):
    printed = run("forecast", "--epochs", 4, "--window", 8)
    assert printed["validation RMSE"] < printed["repeat-the-last RMSE"] / 2


def test_forecast_continues_a_file(run, tmp_path):
    dates, values = pd.date_range("2024-01-01", periods=168), np.resize([10, 30, 20], 168)
    pd.DataFrame({"date": dates, "sales": values}).to_csv(tmp_path / "sales.csv")
    printed = run("forecast", tmp_path / "sales.csv", "--column", "sales", "--window", 8)
    assert printed["next value"] == pytest.approx(10, abs=2)


CLEAN = "date,value\n2024-01-01,1.5\n2024-01-02,-2\n2024-01-13,1200\n"


def read(tmp_path, text, decimal=".", time_format="ISO8601"):
    (path := tmp_path / "series.csv").write_bytes(text.encode())
    return script("forecast")["read_series"](path, "value", "date", time_format, decimal).tolist()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace("date,value", "Date, VALUE "), {}),
        (CLEAN.replace("\n", "\n\n,\n  \n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ("value,date\n1200,2024-01-13\n-2,2024-01-02\n1.5,2024-01-01\n", {}),
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (CLEAN.replace("2024-01-", "2024 Jan "), {"time_format": "%Y %b %d"}),
    ],
)
def test_forecast_reads_files_as_people_save_them(tmp_path, text, options):
    assert read(tmp_path, text, **options) == [1.5, -2, 1200]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Sales report,\n" + CLEAN, "one column 'date' in the first line"),
        (CLEAN.replace("value", "value,Value"), "one column 'value'"),
        (CLEAN.replace("-2", ""), "row 3: expected a plain number"),
        (CLEAN.replace("-2", "inf"), "row 3: .* got 'inf'"),
        (CLEAN.replace(",", ";").replace(".", ","), "row 2: .*--decimal.* got '1,5'"),
        (CLEAN.replace(".", ","), "2 fields in line 2"),
        (CLEAN.replace("2024-01-02", "02/01/2024"), "row 3: .*--time-format"),
        (CLEAN.replace("01-02", "01-01"), "row 3: expected a time that no other row has"),
        (CLEAN + "\nTotal,1199.5\n", "row 6: .* got 'Total'"),
        (CLEAN, "33 rows, got 3"),
        ("", "Could not determine delimiter"),
    ],
)
def test_forecast_names_what_is_wrong_with_a_file(run, tmp_path, text, message):
    (path := tmp_path / "series.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        run("forecast", path)
