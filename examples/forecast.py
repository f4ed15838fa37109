"""Forecast the next value of a column in a CSV file with a GRU and the Trainer."""

import argparse
import csv
import sys

import numpy as np
import pandas as pd

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim
from gradloom.train import EarlyStopping, Trainer
from gradloom.utils.data import DataLoader, TensorDataset


class Forecaster(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.gru = nn.GRU(1, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, past):
        # Working relative to the latest value lets a trend go beyond the range seen in training.
        latest = past[:, -1:]
        _, state = self.gru((past - latest).unsqueeze(2))
        return (latest + self.head(state[0])).squeeze(1)


def loss(model, batch):
    past, following = batch
    return F.mse_loss(model(past), following)


def column(table, name):
    found = table.loc[:, table.columns.str.strip().str.casefold() == name.casefold()]
    if found.shape[1] != 1:
        raise ValueError(f"expected one column {name!r} in the first line, got {list(table)}")
    return found.iloc[:, 0].str.strip()


def require(cells, valid, expected):
    if not valid.all():
        row = valid.idxmin()
        raise ValueError(f"row {row + 1}: expected {expected}, got {cells.fillna('')[row]!r}")


def read_series(path, name, time, time_format, decimal, encoding="utf-8-sig"):
    """The column's values, oldest first."""
    table = pd.read_csv(
        path,
        sep=None,  # taken from the first line
        engine="python",
        encoding=encoding,
        header=None,  # so that a row with too many fields is an error
        dtype=str,
        keep_default_na=False,
        na_values="",
        skipinitialspace=True,
        skip_blank_lines=False,  # so that messages count rows as a spreadsheet does
    )
    table = table[1:].set_axis(table.iloc[0].fillna("").tolist(), axis=1).dropna(how="all")
    dates, numbers = column(table, time), column(table, name)
    times = pd.to_datetime(dates, format=time_format, errors="coerce", utc=True)
    require(dates, times.notna(), f"a time in the --time-format {time_format}")
    require(dates, ~times.duplicated(), "a time that no other row has")
    # Swapping the marks makes the wrong one an error, so 1.234 is never misread.
    pointed = numbers.str.translate(str.maketrans(",.", ".,")) if decimal == "," else numbers
    values = pd.to_numeric(pointed, errors="coerce").astype(float)
    require(numbers, np.isfinite(values), f"a plain number with the --decimal {decimal!r}")
    return values[times.sort_values().index].to_numpy()


def made_up_series(days=730):
    """A trend, a weekly cycle and noise."""
    day = np.arange(days)
    noise = np.random.default_rng(0).normal(size=days)
    return 100 + 0.05 * day + 10 * np.sin(2 * np.pi * day / 7) + noise


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", help="evenly spaced rows (default: a made-up series)")
    parser.add_argument("--column", default="value", help="the column to forecast")
    parser.add_argument("--time", default="date", help="the column that orders the rows")
    parser.add_argument("--time-format", default="ISO8601", help="or such as %%d/%%m/%%Y")
    parser.add_argument("--decimal", default=".", choices=[".", ","], metavar="MARK")
    parser.add_argument("--encoding", default="utf-8-sig", help="or such as cp1252 or utf-16")
    parser.add_argument("--window", type=int, default=28, help="values behind each forecast")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    layout = args.column, args.time, args.time_format, args.decimal, args.encoding
    try:
        series = read_series(args.csv, *layout) if args.csv else made_up_series()
    except UnicodeError as error:
        sys.exit(f"{args.csv}: {error}; name the file's --encoding")
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"{args.csv}: {error}")
    held_out = (len(series) - args.window) // 5
    if held_out < 1:
        sys.exit(f"expected at least --window + 5 = {args.window + 5} rows, got {len(series)}")

    # The newest fifth validates, and has no part in the scaling.
    mean, scale = series[:-held_out].mean(), series[:-held_out].std() or 1.0
    scaled = gl.tensor((series - mean) / scale, dtype=gl.float32)
    windows = scaled.unfold(0, args.window, 1)
    past, following = windows[:-1], scaled[args.window :]
    train = TensorDataset(past[:-held_out], following[:-held_out])
    validation = [(past[-held_out:], following[-held_out:])]

    gl.manual_seed(args.seed)
    model = Forecaster()
    trainer = Trainer(model, loss, optim.Adam(model.parameters(), lr=0.01), clip_norm=1.0)
    trainer.fit(  # compiles the step
        DataLoader(train, batch_size=32, shuffle=True),
        epochs=args.epochs,
        validation=validation,
        early_stopping=EarlyStopping(patience=5),
    )

    print(f"repeat-the-last RMSE: {np.sqrt(np.mean(np.diff(series)[-held_out:] ** 2)):.4g}")
    print(f"validation RMSE: {scale * trainer.evaluate(validation)['loss'] ** 0.5:.4g}")
    with gl.no_grad():
        print(f"next value: {mean + scale * model(windows[-1:]).item():.6g}")


if __name__ == "__main__":
    main()
