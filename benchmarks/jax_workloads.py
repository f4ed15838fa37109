"""The same ten losses in JAX, over a dict of the same named weights."""

import jax
import jax.numpy as jnp

from benchmarks.workloads import CNN_LAYERS, INPUT_GRADIENT, VISCOSITY


def linear(p, name, x):
    y = x @ p[f"{name}.weight"].T
    return y + p[f"{name}.bias"] if f"{name}.bias" in p else y


def standardised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)


def layer_norm(p, name, x):
    return standardised(x) * p[f"{name}.weight"] + p[f"{name}.bias"]


def group_norm(p, name, x, groups):
    y = standardised(x.reshape(len(x), groups, -1)).reshape(x.shape)
    return y * p[f"{name}.weight"][:, None, None] + p[f"{name}.bias"][:, None, None]


def cross_entropy(logits, targets):
    picked = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - picked).mean()


def rnn_cell(h, c, from_x, from_h):
    return jnp.tanh(from_x + from_h), c


def gru_cell(h, c, from_x, from_h):
    (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
    new = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    return new + jax.nn.sigmoid(xz + hz) * (h - new), c


def lstm_cell(h, c, from_x, from_h):
    i, f, g, o = jnp.split(from_x + from_h, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def recur(p, cell, x):
    for layer in range(2):
        weight, bias = p[f"rnn.weight_hh_l{layer}"].T, p[f"rnn.bias_hh_l{layer}"]

        def step(state, from_x, weight=weight, bias=bias):
            state = cell(*state, from_x, state[0] @ weight + bias)
            return state, state[0]

        start = jnp.zeros((x.shape[1], len(weight)))
        projected = x @ p[f"rnn.weight_ih_l{layer}"].T + p[f"rnn.bias_ih_l{layer}"]
        _, x = jax.lax.scan(step, (start, start), projected)
    return x


def gpt(p, ids, targets):
    x = p["table.weight"][ids] + p["places.weight"]
    for name in (f"blocks.{number}" for number in range(4)):
        qkv = jnp.split(linear(p, f"{name}.qkv", layer_norm(p, f"{name}.norm1", x)), 3, -1)
        heads = (part.reshape(*ids.shape, 4, -1) for part in qkv)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += linear(p, f"{name}.mix", attended.reshape(x.shape))
        up = linear(p, f"{name}.up", layer_norm(p, f"{name}.norm2", x))
        x += linear(p, f"{name}.down", jax.nn.gelu(up, approximate=False))
    return cross_entropy(linear(p, "head", layer_norm(p, "norm", x)), targets)


def cnn(p, x, labels):
    for n, (_, _, stride) in enumerate(CNN_LAYERS):
        x = jax.lax.conv(x, p[f"convs.{n}.weight"], (stride, stride), ((1, 1), (1, 1)))
        x = jax.nn.silu(group_norm(p, f"norms.{n}", x + p[f"convs.{n}.bias"][:, None, None], 8))
    return cross_entropy(linear(p, "head", x.mean((2, 3))), labels)


def pinn(p, points):
    def u(x):
        for n in range(8):
            x = jnp.tanh(linear(p, f"layers.{n}", x))
        return linear(p, "layers.8", x)[:, 0]

    slopes = jax.grad(lambda x: u(x).sum())
    u_t, u_x = slopes(points).T
    u_xx = jax.grad(lambda x: slopes(x)[:, 1].sum())(points)[:, 1]
    return jnp.square(u_t + u(points) * u_x - VISCOSITY * u_xx).mean()


LOSSES = {
    "embedding": lambda p, ids: jnp.square(p["table.weight"][ids]).mean(),
    "group_norm": lambda p, x: jnp.square(jax.nn.silu(group_norm(p, "norm", x, 32))).mean(),
    "rnn": lambda p, x: jnp.square(recur(p, rnn_cell, x)).mean(),
    "gru": lambda p, x: jnp.square(recur(p, gru_cell, x)).mean(),
    "lstm": lambda p, x: jnp.square(recur(p, lstm_cell, x)).mean(),
    "head": lambda p, x, targets: cross_entropy(linear(p, "head", x), targets),
    "word_lstm": lambda p, ids, targets: cross_entropy(
        linear(p, "head", recur(p, lstm_cell, p["table.weight"][ids])), targets
    ),
    "gpt": gpt,
    "cnn": cnn,
    "pinn": pinn,
}


def make_step(name, weights, batch, rate):
    gradient = jax.value_and_grad(LOSSES[name], (0, 1) if name in INPUT_GRADIENT else (0,))

    def adam(state, batch):
        p, m, v, count = state
        loss, (g, *input_gradient) = gradient(p, *batch)
        count += 1
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        size, root = rate / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
        p = jax.tree.map(lambda p, m, v: p - size * m / (jnp.sqrt(v) * root + 1e-8), p, m, v)
        return (p, m, v, count), loss, input_gradient

    update = jax.jit(adam, donate_argnums=0)
    p = {key: jnp.asarray(value) for key, value in weights.items()}
    state = p, jax.tree.map(jnp.zeros_like, p), jax.tree.map(jnp.zeros_like, p), jnp.zeros((), "f4")
    batch = [jnp.asarray(array) for array in batch]
    jax.block_until_ready((state, batch))

    def step():
        nonlocal state
        state, loss, _ = jax.block_until_ready(update(state, batch))
        return loss

    return step
