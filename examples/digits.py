"""Classify handwritten digits with a GroupNorm convolutional network."""

import argparse
import gzip

import numpy as np

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim
from gradloom.utils.data import DataLoader, TensorDataset

BATCH = 50


def dataset(pixels, labels):
    images = gl.tensor(pixels, dtype=gl.float32).reshape(len(labels), 1, 28, 28) / 255
    return TensorDataset(images, gl.tensor(labels, dtype=gl.int64))


def read_idx(path):
    """A gzipped IDX file of bytes: the fourth byte is the rank, and each extent takes four more."""
    with gzip.open(path) as file:
        shape = np.frombuffer(file.read(4 * file.read(4)[3]), ">u4")
        return np.frombuffer(file.read(), np.uint8).reshape(shape)


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.ReLU(), nn.MaxPool2d(2))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="CSV with no header: 784 pixels, then the label")
    parser.add_argument("test_images", help="gzipped IDX file")
    parser.add_argument("test_labels", help="gzipped IDX file")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    gl.manual_seed(args.seed)
    rows = np.loadtxt(args.train, np.uint8, delimiter=",", encoding="utf-8-sig", ndmin=2)
    # The rows may be sorted by label, so shuffling is essential.
    train = DataLoader(dataset(rows[:, :-1], rows[:, -1]), BATCH, shuffle=True)
    test = dataset(read_idx(args.test_images), read_idx(args.test_labels))

    model = nn.Sequential(
        block(1, 16),
        block(16, 32),
        block(32, 64),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(64 * 3 * 3, 10),
    )
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, args.epochs * len(train))

    @gl.compile
    def step(images, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for images, labels in train:
            total += step(images, labels).item()
            schedule.step()
        print(f"epoch {epoch}: loss {total / len(train):.4f}", flush=True)

    model.eval()
    with gl.no_grad():
        correct = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(test, BATCH))
    print(f"test accuracy: {correct / len(test):.4f}")


if __name__ == "__main__":
    main()
