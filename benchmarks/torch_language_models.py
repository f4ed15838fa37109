"""PyTorch twins of `gradloom.models`, with the same `state_dict` keys."""

import torch.nn.functional as F
from torch import nn


class LanguageModel(nn.Module):
    def loss(self, ids, targets):
        return F.cross_entropy(self(ids).flatten(0, 1), targets.flatten())


class RecurrentLM(LanguageModel):
    def __init__(self, vocab_size, cell="lstm", *, width=256, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.rnn = getattr(nn, cell.upper())(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids):
        return self.head(self.rnn(self.embedding(ids))[0])


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        )
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        )

    def forward(self, x):
        projected = self.attn.c_attn(self.ln_1(x)).unflatten(2, (3, self.heads, -1))
        mixed = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.attn.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT(LanguageModel):
    def __init__(self, vocab_size, *, context=64, width=128, layers=4, heads=4):
        super().__init__()
        self.wte = nn.Embedding(vocab_size, width)
        self.wpe = nn.Embedding(context, width)
        self.h = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width)

    def forward(self, ids):
        x = self.h(self.wte(ids) + self.wpe.weight[: ids.shape[1]])
        return F.linear(self.ln_f(x), self.wte.weight)
