"""Launches that run at once give the bits of those that run in turn."""

import pytest
from modes import on_one_thread

import gradloom as gl
from gradloom import models, nn
from gradloom.backends.cpu import executable


@pytest.fixture
def waves(monkeypatch):
    """The size of each wave. Its launches are reversed, so that a missed dependence shows."""
    sizes, real, threads = [], executable.waves_of, gl.get_num_threads()

    def reversed_waves(*arguments):
        found = real(*arguments)
        sizes.extend(map(len, found))
        return [wave[::-1] for wave in found]

    monkeypatch.setattr(executable, "waves_of", reversed_waves)
    gl.set_num_threads(3)
    yield sizes
    gl.set_num_threads(threads)


def test_training_and_generation_keep_their_bits(waves):
    def program():
        gl.manual_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96}
        model = models.Llama(sizes | {"num_hidden_layers": 2, "num_attention_heads": 4})
        models.add_lora(models.quantize(model), 4)
        optimizer = gl.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)

        @gl.compile
        def step(ids):
            optimizer.zero_grad()
            (loss := model.loss(ids[:, :-1], ids[:, 1:])).backward()
            optimizer.step()
            return loss.detach()

        losses = [step(gl.randint(64, (2, 9))).item() for _ in range(7)]
        return losses, model.generate(gl.tensor([[1, 2], [3, 4]]), 20, seed=0).tolist()

    assert on_one_thread(program) == program() and max(waves) > 2


def test_a_product_does_not_reuse_the_input_that_its_neighbour_rounded(waves):
    layers = [models.quantize(nn.Sequential(nn.Linear(64, 64))) for _ in range(4)]
    apart = gl.compile(lambda xs: [layer(x) for layer, x in zip(layers, xs)])
    with gl.no_grad():
        for _ in range(6):
            xs = [gl.randn(1, 64) for _ in layers]
            assert all(map(gl.equal, apart(xs), (layer(x) for layer, x in zip(layers, xs))))
    assert max(waves) == 4


def test_writes_keep_their_order_and_none_passes_a_check(waves):
    @gl.compile
    def step(x, table, ids):
        before = x.flip(0).cumsum(0)
        x[2:6].mul_(2)
        x[5:9].add_(1)
        picked = table[ids]
        table.add_(1)
        return before, picked, x.sum()

    table = gl.zeros(4)
    for number in range(6):
        before, picked, total = step(gl.ones(12), table, gl.tensor([3]))
        assert (before[-1], picked, total) == (12, number, 20)
    with pytest.raises(IndexError, match="4"):
        step(gl.ones(12), table, gl.tensor([4]))
    assert table.tolist() == [6] * 4 and waves
