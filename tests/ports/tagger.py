"""A BiLSTM tagger for sentences of unequal length."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

WORDS, TAGS, PAD = 40, 5, 0


def collate(batch):
    words, tags = zip(*batch)
    lengths = torch.LongTensor([len(sentence) for sentence in words])
    words = pad_sequence([torch.tensor(each) for each in words], batch_first=True)
    tags = pad_sequence([torch.tensor(each) for each in tags], True, padding_value=-100)
    return words, tags, lengths


class Tagger(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width, padding_idx=PAD)
        self.lstm = nn.LSTM(width, width, bidirectional=True, batch_first=True)
        self.classifier = nn.Linear(2 * width, TAGS)
        self.lstm.bias_hh_l0.data[width : 2 * width].fill_(1.0)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(
            self.embedding(words), lengths, batch_first=True, enforce_sorted=False
        )
        hidden, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.classifier(hidden).log_softmax(-1)


def build():
    return Tagger()


def train_step(model, optimizer, words, tags, lengths):
    model.zero_grad()
    scores = model(words, lengths)
    loss = nn.NLLLoss()(scores.view(-1, TAGS), tags.view(-1))
    loss.backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    optimizer.step()
    return scores, loss


def train(model):
    rng = np.random.default_rng(0)
    sentences = [rng.integers(1, WORDS, rng.integers(1, 9)) for _ in range(20)]
    data = [(words.tolist(), (words % TAGS).tolist()) for words in sentences]
    optimizer = torch.optim.RMSprop(filter(lambda p: p.requires_grad, model.parameters()), eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)

    for words, tags, lengths in DataLoader(data, batch_size=4, collate_fn=collate):
        scores, loss = train_step(model, optimizer, words, tags, lengths.tolist())
        mask = torch.arange(words.size(1))[None, :] < lengths[:, None]
        accuracy = (scores.argmax(-1)[mask] == tags[mask]).sum() / mask.sum()
        scheduler.step(accuracy)
        print(f"loss {loss.item():.3f}, accuracy {accuracy.item():.2f}")
    return scores.detach()


if __name__ == "__main__":
    train(build())
