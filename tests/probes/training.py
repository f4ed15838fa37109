"""Training programs of the usual kinds, written as people write them for PyTorch.

Weights, data and noise come from NumPy, so that both libraries see the same ones.
"""

import io
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical, Normal, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

from probes.values import filled, numbers, report_values

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def ready(model):
    return filled(model).to(device)


def noise(*shape, seed=0):
    return numbers(*shape, seed=seed).to(device)


def integers(limit, *shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(limit, size=shape)).to(device)


def training(model, optimizer, losses, clip=None):
    """A step for each of `losses`, which reports its loss and all of its gradients."""
    for step, loss in enumerate(losses):
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        grads = [x.grad for x in model.parameters()]
        parts = [(torch.view_as_real(g) if g.is_complex() else g).flatten() for g in grads]
        yield f"gradients {step}", torch.cat(parts)
        optimizer.step()
        yield f"loss {step}", loss.item()


def probe_digit_classifier():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.ReLU())
    model = ready(
        model.extend([nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 10), nn.LogSoftmax(1)])
    )
    images, labels = noise(16, 1, 12, 12), integers(10, 16)
    loader = DataLoader(TensorDataset(images.cpu(), labels.cpu()), batch_size=8)
    optimizer = optim.Adadelta(model.parameters())
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    for epoch in range(2):
        losses = (F.nll_loss(model(x.to(device)), y.to(device)) for x, y in loader)
        for label, value in training(model, optimizer, losses):
            yield f"epoch {epoch}, {label}", value
        schedule.step()
    with torch.no_grad():
        guesses = model.eval()(images).argmax(dim=1, keepdim=True)
    yield "correct", guesses.eq(labels.view_as(guesses)).sum().item()


def probe_variational_autoencoder():
    encoder = nn.Sequential(nn.Linear(36, 16), nn.ReLU(), nn.Linear(16, 8))
    decoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 36), nn.Sigmoid())
    model, images = ready(nn.ModuleList([encoder, decoder])), noise(8, 36).sigmoid()

    def loss(step):
        mean, log_variance = encoder(images).chunk(2, 1)
        code = Normal(mean, log_variance.mul(0.5).exp())
        guess = decoder(code.loc + code.scale * noise(8, 4, seed=step))
        divergence = kl_divergence(code, Normal(0.0, 1.0)).sum()
        return F.binary_cross_entropy(guess, images, reduction="sum") + divergence

    yield from training(model, optim.Adam(model.parameters()), map(loss, range(3)))


def probe_adversarial_pair():
    forger = nn.Sequential(
        *(nn.ConvTranspose2d(5, 6, 4, bias=False), nn.BatchNorm2d(6), nn.ReLU(True)),
        *(nn.ConvTranspose2d(6, 1, 4, 2, 1), nn.Tanh()),
    )
    judge = nn.Sequential(
        *(nn.Conv2d(1, 6, 4, 2, 1, bias=False), nn.BatchNorm2d(6), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(6, 1, 4), nn.Sigmoid(), nn.Flatten(0)),
    )
    forging, judging = (
        optim.Adam(ready(each).parameters(), 2e-4, (0.5, 0.999)) for each in (forger, judge)
    )
    criterion, label = nn.BCELoss(), torch.empty(4, device=device)
    for step in range(2):
        # The one label tensor is refilled between backward passes, whose gradients add up.
        judge.zero_grad()
        criterion(judge(noise(4, 1, 8, 8, seed=step)), label.fill_(1)).backward()
        fake = forger(noise(4, 5, 1, 1, seed=step))
        criterion(judge(fake.detach()), label.fill_(0)).backward()
        yield f"judge {step}", judge[0].weight.grad
        judging.step()
        forger.zero_grad()
        (fooling := criterion(judge(fake), label.fill_(1))).backward()
        forging.step()
        yield f"forger {step}", [fooling.item(), forger[0].weight.grad]
    yield "statistics", dict(judge.named_buffers())


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cells, self.head = nn.Embedding(30, 8), nn.LSTM(8, 8, 2), nn.Linear(8, 30)
        self.head.weight = self.table.weight

    def forward(self, words, state):
        features, state = self.cells(self.table(words), state)
        return self.head(features).flatten(0, 1).log_softmax(1), state


def probe_word_model():
    model, state = ready(WordModel()), None
    text = integers(30, 40).view(4, -1).t().contiguous()
    for start in range(0, 9, 3):
        model.zero_grad()
        scores, state = model(text[start : start + 3], state and [x.detach() for x in state])
        (loss := F.nll_loss(scores, text[start + 1 : start + 4].view(-1))).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for x in model.parameters():
            x.data.add_(x.grad, alpha=-2)
        yield f"from word {start}", [loss.item(), norm]
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), map_location=device, weights_only=False).eval()
    word, state = text[:1, :1].clone(), None
    with torch.no_grad():
        for place in range(3):
            scores, state = model(word, state)
            word.fill_(scores.squeeze().cpu().argmax())
            yield f"generated {place}", scores


def probe_super_resolution():
    layers = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.Conv2d(6, 4, 3, padding=1)
    model, sharp = ready(nn.Sequential(*layers, nn.PixelShuffle(2))), noise(2, 1, 12, 12)
    small = F.interpolate(sharp, scale_factor=0.5, mode="bicubic", antialias=True)
    losses = (nn.MSELoss()(model(small), sharp) for _ in range(3))
    yield from training(model, optim.Adam(model.parameters(), 0.01), losses)


def probe_actor_critic():
    model = ready(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3)))
    rng = np.random.default_rng(0)

    def episode(length):
        state, moves, returns = rng.normal(size=3), [], [0.0]
        for _ in range(length):
            scores, value = model(torch.from_numpy(state).float().to(device)).split(2)
            policy = Categorical(F.softmax(scores, dim=-1))
            action = (policy.probs[0] < rng.random()).long()
            state = np.roll(state, 1) + action.item() - 0.5
            moves.append((policy.log_prob(action), value, policy.entropy()))
            returns.insert(0, state[0].item() + 0.9 * returns[0])
        returns = torch.tensor(returns[:-1], device=device)
        returns = (returns - returns.mean()) / (returns.std() + 1e-7)
        terms = [
            F.smooth_l1_loss(value, goal[None]) - chosen * (goal - value.item()) - 0.01 * entropy
            for (chosen, value, entropy), goal in zip(moves, returns)
        ]
        return torch.stack(terms).sum()

    yield from training(model, optim.Adam(model.parameters(), 0.03), map(episode, (3, 5, 4)))


def probe_graph_network():
    edges, size = integers(12, 2, 30), (12, 12)
    links = torch.sparse_coo_tensor(
        edges, torch.ones(30, device=device), size, check_invariants=True
    )
    links = (links + links.t() + torch.eye(12, device=device).to_sparse()).coalesce()
    scale = torch.sparse.sum(links, 1).to_dense().rsqrt().diag().to_sparse()
    adjacency = scale @ links @ scale
    first, second = model = ready(nn.ModuleList([nn.Linear(5, 6), nn.Linear(6, 3)]))
    features, labels, known = noise(12, 5), integers(3, 12), torch.arange(12, device=device) < 7

    def loss(_):
        hidden = torch.sparse.mm(adjacency, first(features)).relu()
        return F.cross_entropy(torch.spmm(adjacency, second(hidden))[known], labels[known])

    optimizer = optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    yield from training(model, optimizer, map(loss, range(3)))


class Decoder(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.tokens, self.places = nn.Embedding(20, width), nn.Embedding(6, width)
        self.norm, self.mix = nn.LayerNorm(width, bias=False), nn.Linear(width, 3 * width, False)
        self.feed = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))

    def forward(self, ids, targets=None):
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        heads = self.mix(self.norm(x)).split(x.size(2), dim=2)
        heads = [each.view(*ids.shape, 2, -1).transpose(1, 2) for each in heads]
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        logits = F.linear(x + self.feed(x), self.tokens.weight)
        if targets is None:
            return logits[:, [-1], :]
        return F.cross_entropy(logits.flatten(0, 1), targets.view(-1), ignore_index=-1)


def probe_character_decoder():
    torch.backends.cuda.matmul.allow_tf32 = False
    # PyTorch's default backend needs a C++ compiler.
    model, text = torch.compile(ready(Decoder()), backend="eager"), integers(20, 99)
    groups = [
        {"params": [x for x in model.parameters() if x.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def loss(step):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * math.cos(step / 4)
        starts = integers(90, 4, seed=step).cpu()
        return model(*(torch.stack([text[i + n : i + n + 6] for i in starts]) for n in (0, 1)))

    yield from training(model, optimizer, map(loss, range(4)), clip=1.0)
    ids = text[None, :2]
    with torch.no_grad():
        for _ in range(2):
            logits = model._orig_mod(ids)[:, -1, :] / 0.8
            logits[logits < logits.topk(5).values[:, [-1]]] = -math.inf
            ids = torch.cat((ids, logits.argmax(1, keepdim=True)), dim=1)
    yield "sampled", [ids, logits.softmax(1)]


class FourierOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.local, self.drop = nn.Linear(1, 4), nn.Conv2d(4, 4, 1), nn.Linear(4, 1)
        filled(self)
        self.modes = nn.Parameter(torch.view_as_complex(numbers(2, 4, 4, 2, 3, 2) / 4))

    def forward(self, field):
        x = self.lift(field).permute(0, 3, 1, 2)
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros(spectrum.shape, dtype=torch.cfloat, device=x.device)
        for rows, weights in zip((slice(2), slice(-2, None)), self.modes):
            kept[:, :, rows, :3] = torch.einsum(
                "bixy,ioxy->boxy", spectrum[:, :, rows, :3], weights
            )
        x = F.gelu(torch.fft.irfft2(kept, s=x.shape[-2:]) + self.local(x))
        return self.drop(x.permute(0, 2, 3, 1))


def probe_fourier_operator():
    model, field = FourierOperator().to(device), noise(2, 8, 8, 1)
    goal = field.roll(1, 1).flatten(1)
    errors = (torch.norm(model(field).flatten(1) - goal, 2, 1) for _ in range(3))
    losses = ((error / torch.linalg.vector_norm(goal, dim=1)).mean() for error in errors)
    yield from training(model, optim.Adam(model.parameters(), 0.01, weight_decay=1e-4), losses)


def probe_speech_recogniser():
    layers = nn.Conv1d(9, 6, 3, 2, 1), nn.GRU(6, 5, bidirectional=True), nn.Linear(10, 4)
    front, cells, head = model = ready(nn.ModuleList(layers))
    window = torch.hann_window(16, device=device)
    frames = torch.stft(noise(3, 120), 16, 8, window=window, return_complex=True).abs().log1p()
    letters, lengths = integers(3, 7) + 1, torch.tensor([6, 8, 5])

    def scores():
        x = front(frames).permute(2, 0, 1)
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return head(nn.utils.rnn.pad_packed_sequence(cells(packed)[0])[0]).log_softmax(2)

    criterion = nn.CTCLoss(zero_infinity=True)
    losses = (criterion(scores(), letters, (6, 8, 5), (2, 3, 2)) for _ in range(3))
    yield from training(model, optim.RMSprop(model.parameters(), 1e-3), losses, clip=5.0)
    best = scores()[:, 1].argmax(1).unique_consecutive()
    yield "heard", best[best != 0]


def probe_physics_informed_network():
    model = ready(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)))
    x, t = (noise(16, 1, seed=seed).requires_grad_() for seed in (1, 2))
    optimizer = optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def slope(y, along):
        return torch.autograd.grad(y, along, torch.ones_like(y), create_graph=True)[0]

    def closure():
        optimizer.zero_grad()
        u = model(torch.cat([x, t], 1))
        residual = slope(u, t) + u * slope(u, x) - 0.1 * slope(slope(u, x), x)
        (loss := (residual**2).mean() + ((u + x.sin()) ** 2).mean()).backward()
        return loss

    yield "before", optimizer.step(closure).item()
    yield "after", closure().item()


if __name__ == "__main__":
    report_values(globals())
