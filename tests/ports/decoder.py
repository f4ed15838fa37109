"""A small transformer with tied weights, gradient accumulation and greedy decoding."""

import math

import numpy as np
import torch
import torch.nn as nn
from torch.nn import functional as F

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.deterministic = True
VOCABULARY, CONTEXT, WIDTH, HEADS = 33, 10, 16, 2


class Block(nn.Module):
    def __init__(self, flash):
        super().__init__()
        self.flash = flash and hasattr(torch.nn.functional, "scaled_dot_product_attention")
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
        self.register_buffer("allowed", torch.tril(torch.ones(CONTEXT, CONTEXT))[None, None])

    def forward(self, x):
        batch, length, _ = x.size()
        q, k, v = (
            part.view(batch, length, HEADS, -1).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).split(WIDTH, dim=2)
        )
        if self.flash:
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            scores = scores.masked_fill(self.allowed[:, :, :length, :length] == 0, float("-inf"))
            mixed = F.softmax(scores, dim=-1) @ v
        x = x + self.proj(mixed.transpose(1, 2).contiguous().view_as(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*[Block(flash) for flash in (True, False)])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids):
        places = torch.arange(0, ids.shape[1], dtype=torch.long, device=ids.device)
        return self.head(self.blocks(self.tokens(ids) + self.places(places)))

    @torch.no_grad()
    def generate(self, ids, count):
        for _ in range(count):
            logits = self(ids[:, -CONTEXT:])[:, -1, :] / 0.8
            best, _ = torch.topk(logits, 5)
            logits[logits < best[:, [-1]]] = -float("inf")
            probabilities = F.softmax(logits, dim=-1)
            ids = torch.cat((ids, probabilities.argmax(-1, keepdim=True)), dim=1)
        return ids, probabilities


def build():
    return Decoder().double()


def train_step(model, optimizer, scaler, windows):
    optimizer.zero_grad(set_to_none=True)
    for part in windows.chunk(2):
        with torch.amp.autocast(device_type="cpu", dtype=torch.bfloat16, enabled=False):
            logits = model(part[:, :-1])
            loss = F.cross_entropy(logits.view(-1, VOCABULARY), part[:, 1:].reshape(-1)) / 2
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    return loss


def train(model):
    rng = np.random.default_rng(0)
    text = torch.from_numpy(rng.integers(0, VOCABULARY, 200))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    scaler = torch.amp.GradScaler("cpu", enabled=False)

    for step in range(5):
        for group in optimizer.param_groups:
            group["lr"] = 5e-3 * (1 + math.cos(math.pi * step / 5))
        starts = torch.tensor(rng.integers(0, len(text) - CONTEXT - 1, 4))
        windows = torch.stack([text[i : i + CONTEXT + 1] for i in starts])
        print(f"step {step}: loss {train_step(model, optimizer, scaler, windows).item():.4f}")

    ids, probabilities = model.eval().generate(text[None, :8], 4)
    print(ids[0].tolist())
    return probabilities


if __name__ == "__main__":
    train(build())
