"""Tell speakers apart with a bidirectional LSTM, from sequences of unequal lengths."""

import argparse
from pathlib import Path

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim
from gradloom.nn.utils.rnn import pack_padded_sequence, pad_sequence
from gradloom.utils.data import DataLoader, TensorDataset

BATCH = 27


class Classifier(nn.Module):
    def __init__(self, channels, classes, width=100):
        super().__init__()
        self.lstm = nn.LSTM(channels, width, bidirectional=True)
        self.head = nn.Linear(2 * width, classes)

    def forward(self, padded, lengths):
        # Packing makes each direction end at the sequence's own end, never in the padding.
        packed = pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        _, (last, _) = self.lstm(packed)
        return self.head(gl.cat([last[0], last[1]], 1))


def read_ts(path):
    """Pairs of `[steps, channels]` and a label, from lines such as `1,2,3:4,5,6:label`."""
    cases = []
    for line in map(str.strip, Path(path).read_text("utf-8-sig").splitlines()):
        if line and not line.startswith(("#", "@")):
            *channels, label = line.split(":")
            values = [[float(value) for value in channel.split(",")] for channel in channels]
            cases.append((gl.tensor(values).T, label))
    return cases


def batches(cases, names):
    """Sequences padded to one length, with their own lengths and their classes, shortest first."""
    sequences, labels = zip(*sorted(cases, key=lambda case: len(case[0])))
    lengths = gl.tensor([len(sequence) for sequence in sequences])
    classes = gl.tensor([names.index(label) for label in labels])
    padded = pad_sequence(sequences, batch_first=True)
    return DataLoader(TensorDataset(padded, lengths, classes), BATCH)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a .ts file of labelled sequences")
    parser.add_argument("test", help="another, to score")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    train_cases, test_cases = read_ts(args.train), read_ts(args.test)
    names = sorted({label for _, label in train_cases + test_cases})
    train = batches(train_cases, names)

    gl.manual_seed(args.seed)
    model = Classifier(channels=train_cases[0][0].shape[1], classes=len(names))
    optimizer = optim.Adam(model.parameters(), lr=1e-3)

    # The lengths are a tensor, so one trace serves every batch of the same padded shape.
    @gl.compile
    def step(padded, lengths, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(padded, lengths), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    for epoch in range(1, args.epochs + 1):
        total = sum(step(*batch).item() for batch in train)
        print(f"epoch {epoch}: loss {total / len(train):.4f}", flush=True)

    with gl.no_grad():
        correct = sum(
            (model(padded, lengths).argmax(1) == labels).sum().item()
            for padded, lengths, labels in batches(test_cases, names)
        )
    print(f"test accuracy: {correct / len(test_cases):.4f}")


if __name__ == "__main__":
    main()
