"""Solve Burgers' equation with a physics-informed network and L-BFGS.

u_t + u u_x = (0.01 / pi) u_xx,  with u(0, x) = -sin(pi x) and u(t, -1) = u(t, 1) = 0.
"""

import argparse
import math
from itertools import pairwise

import numpy as np
import scipy.io

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim

VISCOSITY = 0.01 / math.pi


class Field(nn.Module):
    """u(t, x), for t in [0, 1] and x in [-1, 1]."""

    def __init__(self, depth, width=20):
        super().__init__()
        sizes = [2, *[width] * depth]
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))
        self.head = nn.Linear(width, 1)
        for layer in [*self.hidden, self.head]:
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, t, x):
        h = gl.stack([2 * t - 1, x], -1)
        for layer in self.hidden:
            h = layer(h).tanh()
        return self.head(h).squeeze(-1)


def residual(field, t, x):
    t, x = t.detach().requires_grad_(), x.detach().requires_grad_()
    u = field(t, x)
    # Each u depends on its own point alone, so the gradient of the sum holds every derivative.
    u_t, u_x = gl.autograd.grad(u.sum(), (t, x), create_graph=True)
    (u_xx,) = gl.autograd.grad(u_x.sum(), x, create_graph=True)
    return u_t + u * u_x - VISCOSITY * u_xx


def known_points():
    """t, x and u at 50 points of the start and 25 of each wall."""
    x, t = gl.linspace(-1, 1, 50), gl.linspace(0, 1, 25)
    wall = gl.ones(25)
    start = -gl.sin(math.pi * x)
    return gl.cat([gl.zeros(50), t, t]), gl.cat([x, -wall, wall]), gl.cat([start, gl.zeros(50)])


def exact(t, x):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    angle = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    heat = weights * np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY))
    return -(np.sin(angle) * heat).sum(-1) / heat.sum(-1)


def reference(path):
    """t, x and u on a grid of [places, times]."""
    if path is None:
        t, x = np.meshgrid(np.arange(100) / 100, np.linspace(-1, 1, 256))
        return t, x, exact(t, x)
    saved = scipy.io.loadmat(path)
    return *np.meshgrid(saved["t"], saved["x"]), saved["usol"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solution", nargs="?", help="MAT-file of x, t and usol (default: computed)")
    parser.add_argument("--steps", type=int, default=30, help="L-BFGS steps of 100 iterations")
    parser.add_argument("--points", type=int, default=10_000, help="collocation points")
    parser.add_argument("--depth", type=int, default=8, help="hidden layers")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    grid_t, grid_x, grid_u = (gl.tensor(a, dtype=gl.float32) for a in reference(args.solution))

    gl.manual_seed(args.seed)
    field = Field(args.depth)
    known_t, known_x, known_u = known_points()
    t, x = gl.rand(args.points), 2 * gl.rand(args.points) - 1
    optimizer = optim.LBFGS(
        field.parameters(),
        max_iter=100,
        history_size=50,
        tolerance_change=0,  # the loss gets so small that the default would end steps early
        line_search_fn="strong_wolfe",
    )

    # The line search branches on the loss, so the closure is what gets compiled.
    @gl.compile
    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(field(known_t, known_x), known_u) + residual(field, t, x).square().mean()
        loss.backward()
        return loss

    for step in range(1, args.steps + 1):
        optimizer.step(closure)
        with gl.no_grad():  # the solution only scores the network; the loss never sees it
            error = ((field(grid_t, grid_x) - grid_u).norm() / grid_u.norm()).item()
        print(f"step {step}: loss {closure().item():.2e}, relative error {error:.2e}", flush=True)


if __name__ == "__main__":
    main()
