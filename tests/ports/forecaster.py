"""A GRU that forecasts the next values of a seasonal series."""

import numpy as np
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, Dataset, Subset

device = torch.device(
    "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
)
HISTORY, HORIZON = 20, 3


class Windows(Dataset):
    def __init__(self, table):
        series = torch.tensor(table, dtype=torch.float32)
        self.series = (series - series.mean(axis=0)) / series.std(axis=0, keepdims=True)

    def __len__(self):
        return len(self.series) - HISTORY - HORIZON + 1

    def __getitem__(self, start):
        stop = start + HISTORY
        return self.series[start:stop], self.series[stop : stop + HORIZON, 0]


class Forecaster(nn.Module):
    def __init__(self, features=2, hidden_size=24, num_layers=2):
        super().__init__()
        self.hidden_size, self.num_layers = hidden_size, num_layers
        self.gru = nn.GRU(features, hidden_size, num_layers, batch_first=True)
        self.fc = nn.Linear(hidden_size, HORIZON)
        for name, parameter in self.gru.named_parameters():
            if "weight_ih" in name:
                nn.init.xavier_uniform_(parameter)
            elif "weight_hh" in name:
                nn.init.orthogonal_(parameter)
            else:
                parameter.data.zero_()

    def forward(self, x):
        self.gru.flatten_parameters()
        h0 = torch.zeros(self.num_layers, x.size(0), self.hidden_size).to(x.device)
        out, _ = self.gru(x, h0)
        return self.fc(out[:, -1, :]) + x[:, -1:, 0]


def build():
    return Forecaster().to(device)


def train_step(model, criterion, optimizer, x, y):
    loss = criterion(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
    optimizer.step()
    return loss.detach()


def train(model):
    hours = np.arange(120)
    noise = np.random.default_rng(0).normal(0, 0.1, (120, 2))
    data = Windows(np.stack([np.sin(hours / 4), np.cos(hours / 9)], axis=1) + noise)
    train_loader = DataLoader(Subset(data, range(80)), batch_size=16)
    test_loader = DataLoader(Subset(data, range(80, len(data))), batch_size=16, shuffle=False)
    criterion = nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

    model.train()
    running_loss = 0.0
    for x, y in train_loader:
        optimizer.zero_grad()
        loss = train_step(model, criterion, optimizer, x.to(device), y.to(device))
        scheduler.step()
        running_loss += loss.item() * x.size(0)
    print(f"train loss {running_loss / len(train_loader.dataset):.3f}")

    model.eval()
    with torch.no_grad():
        forecasts = torch.cat([model(x.to(device)).cpu() for x, _ in test_loader], dim=0)
    actual = np.concatenate([y.numpy() for _, y in test_loader])
    print(f"test error {np.abs(forecasts.numpy() - actual).mean():.3f}")
    return forecasts


if __name__ == "__main__":
    train(build())
