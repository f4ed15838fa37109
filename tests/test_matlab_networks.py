"""Layers, graphs and dlnetwork."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import gradloom as gl
import gradloom.matlab as M
from gradloom.matlab import dlarray, dlnetwork


@pytest.fixture(autouse=True)
def restarted():
    M.rng(0)


def data(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def values(table):
    return {f"{a}/{b}": np.asarray(x) for a, b, x in zip(table.Layer, table.Parameter, table.Value)}


def tensors(net):
    return [torch.tensor(x) for x in values(net.Learnables).values()]


def close(found, expected):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else np.asarray(expected)
    atol = 1e-5 * min(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-4, atol=atol, strict=False)
    assert np.asarray(found).shape == expected.shape


def scrambled(net):
    return M.dlupdate(lambda p: p + 0.1 * M.randn(*p.shape), net)


def mlp():
    dense = M.fullyConnectedLayer
    return dlnetwork([M.featureInputLayer(3), dense(4), M.tanhLayer(), dense(2)])


def test_generated_names():
    block = [M.fullyConnectedLayer(2), M.tanhLayer(), M.reluLayer]
    net = dlnetwork([M.featureInputLayer(2), block, block, M.sigmoidLayer(), M.softmaxLayer()])
    assert [layer.Name for layer in net.Layers] == [
        *("input", "fc_1", "layer_1", "relu_1", "fc_2", "layer_2", "relu_2", "layer_3", "softmax")
    ]
    assert block[0].Name == "" and block[0].Weights is None
    assert (net.InputNames, net.OutputNames) == (["input"], ["softmax"])
    assert list(net.Learnables.columns) == ["Layer", "Parameter", "Value"]


def test_glorot_takes_matlabs_stream_layer_by_layer():
    found, u = values(mlp().Learnables), np.random.RandomState(5489).rand(20)
    close(found["fc_1/Weights"], (2 * u[:12].reshape(4, 3, order="F") - 1) * np.sqrt(6 / 7))
    close(found["fc_2/Weights"], (2 * u[12:].reshape(2, 4, order="F") - 1) * np.sqrt(6 / 6))
    close(found["fc_1/Bias"], np.zeros((4, 1)))


def test_recurrent_first_values():
    found = values(dlnetwork([M.sequenceInputLayer(3), M.bilstmLayer(2)]).Learnables)
    assert found["biLSTM/InputWeights"].shape == (16, 3)
    close(found["biLSTM/RecurrentWeights"].T @ found["biLSTM/RecurrentWeights"], np.eye(2))
    assert found["biLSTM/Bias"].ravel().tolist() == [0, 0, 1, 1, 0, 0, 0, 0] * 2


@pytest.mark.parametrize("name", ["lstm", "bilstm", "gru"])
def test_recurrent_layers(name):
    layer, X = getattr(M, f"{name}Layer"), data(3, 2, 5)
    net = scrambled(dlnetwork([M.sequenceInputLayer(3), layer(4, Name="r")]))
    peer = (torch.nn.GRU if name == "gru" else torch.nn.LSTM)(3, 4, bidirectional=name == "bilstm")
    for way, own in enumerate(peer.all_weights):
        parts = [x.chunk(len(peer.all_weights))[way] for x in tensors(net)]
        for parameter, value in zip(own, [*parts, 0 * parts[2]]):
            parameter.data = value.reshape(parameter.shape).clone()
    expected, state = peer(torch.tensor(X.T))
    Y, table = M.predict(net, dlarray(X, "CBT"), nargout=2)
    close(Y, expected.permute(2, 1, 0))
    hidden = torch.cat(list(state if name == "gru" else state[0]), 1).T
    close(values(table)["r/HiddenState"], hidden)
    last = M.getLayer(net, "r")
    last.OutputMode = "last"
    Y = M.predict(M.initialize(M.replaceLayer(net, "r", last)), dlarray(X, "CBT"))
    assert M.dims(Y) == "CB"
    close(Y, hidden)


def test_state_changes_only_by_assignment():
    net, X = dlnetwork([M.sequenceInputLayer(3), M.lstmLayer(4)]), dlarray(data(3, 2, 6), "CBT")
    whole = M.predict(net, X)
    _, state = M.predict(net, X[:, :, :2], nargout=2)
    close(M.predict(net, X), whole)
    net.State = state
    close(M.predict(net, X[:, :, 2:]), whole[:, :, 2:])
    with pytest.raises(ValueError, match="resetState"):
        M.predict(net, dlarray(data(3, 5, 1), "CBT"))
    close(M.predict(M.resetState(net), X), whole)
    close(M.predict(M.resetState(dlnetwork(copy.deepcopy(net.Layers))), X), whole)


def test_state_ports():
    layer = M.gruLayer(4, HasStateInputs=True, HasStateOutputs=True)
    X, H = dlarray(data(3, 2, 5), "CBT"), dlarray(data(4, 2), "CB")
    net = dlnetwork(layer, X, H)
    assert (net.InputNames, net.OutputNames) == (
        ["gru/in", "gru/hidden"],
        ["gru/out", "gru/hidden"],
    )
    expected = M.gru(X, H, *net.Learnables.Value, nargout=2)
    for found, each in zip(M.predict(net, X, H, nargout=2), expected):
        close(found, each)


def test_image_layers():
    layers = [
        M.imageInputLayer([7, 6, 2], Mean=[1, 2]),
        M.convolution2dLayer([3, 2], 4, Padding=[1, 0, 2, 1], Stride=[1, 2]),
        M.groupNormalizationLayer(2),
        M.leakyReluLayer(0.2),
        M.maxPooling2dLayer(2),
        M.transposedConv2dLayer(3, 3, Stride=2, Cropping=1),
        M.averagePooling2dLayer(2, Stride=2),
        M.eluLayer(),
        M.flattenLayer(),
    ]
    net, X, F = scrambled(dlnetwork(layers)), data(7, 6, 2, 3), torch.nn.functional
    w, b, offset, scale, up, up_bias = tensors(net)
    x = torch.tensor(X - np.float32([[1], [2]])).permute(3, 2, 0, 1)
    x = F.conv2d(F.pad(x, (2, 1, 1, 0)), w.permute(3, 2, 0, 1), b.ravel(), (1, 2))
    x = F.max_pool2d(F.leaky_relu(F.group_norm(x, 2, scale.ravel(), offset.ravel()), 0.2), 2, 1)
    x = F.elu(F.avg_pool2d(F.conv_transpose2d(x, up.permute(3, 2, 0, 1), up_bias.ravel(), 2, 1), 2))
    close(M.predict(net, dlarray(X, "SSCB")), x.transpose(2, 3).flatten(1).T)


def test_sequence_layers():
    layers = [
        M.sequenceInputLayer(3, MinLength=2),
        M.convolution1dLayer(3, 4, Padding="causal", DilationFactor=2),
        M.layerNormalizationLayer(),
        M.geluLayer(),
        M.maxPooling1dLayer(2, Stride=2),
        M.globalAveragePooling1dLayer(),
    ]
    net, X, F = scrambled(dlnetwork(layers)), data(3, 2, 8), torch.nn.functional
    w, b, offset, scale = tensors(net)
    x = F.pad(torch.tensor(X).transpose(0, 1), (4, 0))
    x = F.conv1d(x, w.permute(2, 1, 0), b.ravel(), dilation=2)
    x = F.gelu(F.layer_norm(x.mT, [4], scale.ravel(), offset.ravel())).mT
    Y = M.predict(net, dlarray(X, "CBT"))
    assert M.dims(Y) == "CB"
    close(Y, F.max_pool1d(x, 2).mean(2).T)


def test_transformer_layers():
    graph = M.layerGraph(
        [
            M.sequenceInputLayer(1),
            M.wordEmbeddingLayer(4, 5, Name="words"),
            M.positionEmbeddingLayer(4, 9),
            M.additionLayer(2, Name="add"),
            M.selfAttentionLayer(2, 4, AttentionMask="causal"),
            M.indexing1dLayer("last"),
        ]
    )
    net = scrambled(dlnetwork(M.connectLayers(graph, "words", "add/in2")))
    words, places, *weights = tensors(net)
    ids = np.array([[1, 5, 0], [2, 2, 3]])
    x = words.T[ids - 1] + places.T[:3]
    q, k, v = (
        (x @ w.T + b.T).view(2, 3, 2, 2).transpose(1, 2) for w, b in zip(weights[:3], weights[4:])
    )
    heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    expected = heads[:, :, -1].flatten(1) @ weights[3].T + weights[7].T
    close(M.predict(net, dlarray(ids[None], "CBT")), expected.T)


def test_attention_ignores_masked_steps():
    X, mask = dlarray(data(4, 1, 5), "CBT"), dlarray([[[1, 1, 1, 0, 0]]], "CBT")
    net = dlnetwork(M.selfAttentionLayer(2, 4, HasPaddingMaskInput=True), X, mask)
    close(M.predict(net, X, mask)[:, :, :3], M.predict(net, X[:, :, :3], mask[:, :, :3]))


def test_batch_normalization_and_dropout():
    net = dlnetwork([M.featureInputLayer(3), M.batchNormalizationLayer(), M.dropoutLayer(0.25)])
    X = data(3, 400) + 2
    Y, state = M.forward(net, dlarray(X, "CB"), nargout=2)
    assert 0.2 < np.mean(np.asarray(Y) == 0) < 0.3
    close(values(state)["batchnorm/TrainedMean"], 0.1 * X.mean(1, keepdims=True))
    close(M.predict(net, dlarray(X, "CB")), X / np.sqrt(1 + 1e-5))
    net.State = state
    mean, variance = values(state).values()
    close(M.predict(net, dlarray(X, "CB")), (X - mean) / np.sqrt(variance + 1e-5))


def test_branches_and_several_outputs():
    net = M.addLayers(dlnetwork(), [M.featureInputLayer(2, Name="a"), M.multiplicationLayer(2)])
    net = M.addLayers(net, [M.featureInputLayer(2, Name="b"), M.concatenationLayer(1, 2)])
    net = M.addLayers(net, M.functionLayer(lambda x, y: x - 2 * y, Name="f"))
    for ends in ("b", "multiplication/in2"), ("a", "concat/in2"), ("a", "f/in1"), ("b", "f/in2"):
        net = M.connectLayers(net, *ends)
    with pytest.raises(ValueError, match="initialize"):
        M.predict(net, dlarray(data(2, 3), "CB"))
    net, (a, b) = M.initialize(net), data(2, 2, 3)
    inputs = dlarray(a, "CB"), dlarray(b, "CB")
    for found, expected in zip(M.forward(net, *inputs, nargout=3), [a * b, [*b, *a], a - 2 * b]):
        close(found, expected)
    close(M.predict(net, *inputs, "outputs", "f"), a - 2 * b)


def test_editing_leaves_the_original():
    graph = M.layerGraph(mlp())
    edited = M.replaceLayer(graph, "layer", [M.reluLayer(), M.dropoutLayer()])
    assert edited.Connections.values.tolist().count(["dropout", "fc_2"]) == 1
    assert [x.Name for x in edited.Layers] == ["input", "fc_1", "relu", "dropout", "fc_2"]
    assert len(M.removeLayers(edited, ["relu"]).Connections) == 2
    assert len(M.disconnectLayers(graph, "input", "fc_1").Connections) == 2
    assert len(graph.Connections) == 3
    close(dlnetwork(edited).Layers[1].Weights, graph.Layers[1].Weights)
    with pytest.raises(AttributeError, match="replaceLayer"):
        graph.Layers[1].Weights = np.zeros((4, 3))


def loop():
    graph = M.layerGraph([M.featureInputLayer(1), M.additionLayer(2), M.reluLayer()])
    return M.connectLayers(graph, "relu", "addition/in2")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: M.fullyConnectedLayer(0), "OutputSize"),
        (lambda: M.lstmLayer(3, OutputMod="last"), "did you mean 'OutputMode'"),
        (lambda: setattr(M.reluLayer(), "name", "a"), "did you mean 'Name'"),
        (lambda: M.convolution2dLayer(3, 1, Padding="causal"), "Padding"),
        (lambda: M.layerGraph([M.reluLayer(Name="a"), M.reluLayer(Name="a")]), "unique"),
        (lambda: M.connectLayers(mlp(), "fc1", "fc_2"), "did you mean 'fc_1'"),
        (lambda: M.connectLayers(mlp(), "fc_1", "fc_2"), "already connected"),
        (loop, "cycle"),
        (lambda: dlnetwork([M.featureInputLayer(1), M.additionLayer(2)]), "addition/in2"),
        (lambda: dlnetwork([M.featureInputLayer(1), M.regressionLayer()]), "output layer"),
        (
            lambda: dlnetwork(
                [M.featureInputLayer(3), M.fullyConnectedLayer(2, Weights=data(3, 2))]
            ),
            "'fc'.*2x3, got 3x2",
        ),
        (lambda: M.forward(mlp(), dlarray(data(3, 2))), "formatted"),
        (lambda: M.forward(mlp(), data(3, 2)), "formatted"),
        (lambda: M.predict(mlp(), dlarray(data(2, 3), "CB")), "'input'"),
        (lambda: M.predict(mlp(), data(3, 2)), "3 channels"),
        (lambda: M.dlupdate(lambda p: p[0, 0], mlp()), "size 4x3"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call()


def zeroed(rows):
    return M.dlupdate(lambda p: 0 * p, rows)


EDITS = [
    "net.Learnables[mask] = zeroed(net.Learnables[mask])",
    "net.Learnables.loc[mask, :] = zeroed(net.Learnables.loc[mask, :])",
    "net.Learnables.loc[mask, 'Value'] = zeroed(net.Learnables[mask]).Value",
    "net.Learnables.Value[mask] = [np.zeros((4, 3)), np.zeros((2, 4))]",
    "for n in 0, 2: net.Learnables.Value[n] = 0 * net.Learnables.Value[n]",
    "for n in 0, 2: net.Learnables['Value'].iloc[n] = 0 * net.Learnables.iloc[n, 2]",
    "for n in 0, 2: net.Learnables.at[n, 'Value'] = 0 * net.Learnables.at[n, 'Value']",
    "for n in 0, 2: net.Learnables.Value[n][:, :] = 0",
    "net.Learnables.Value = zeroed(net.Learnables).Value",
    "net.Learnables.Value *= 0",
    "for n in 0, 2: net.Learnables.iloc[n] = zeroed(net.Learnables.iloc[n])",
    "table = net.Learnables.copy(); table[mask] = zeroed(table[mask]); net.Learnables = table",
]


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_learnables_take_effect(edit):
    net, X = mlp(), data(5, 3)
    twin, before = net.copy(), M.predict(net, X)
    exec(edit, globals(), {"net": net, "mask": net.Learnables.Parameter == "Weights"})
    assert not any(x.any() for x in values(net.Learnables).values())
    assert not M.predict(net, X).any()
    close(M.predict(twin, X), before)


@pytest.mark.parametrize(
    "edit",
    [
        "net.Learnables[mask].Value = zeroed(net.Learnables[mask]).Value",
        "net.Learnables[mask]['Value'] = zeroed(net.Learnables[mask]).Value",
        "net.Learnables.loc[mask].Value[0] = np.zeros((4, 3))",
        "net.Learnables.Value[mask][0] = np.zeros((4, 3))",
        "net.Learnables.iloc[0].Value = np.zeros((4, 3))",
        "net.Learnables[mask] = zeroed(net.Learnables[~mask])",
        "net.Learnables.Value[mask] = [np.zeros((4, 3)), np.zeros((9, 9))]",
        "net.Learnables['Layer'] = 'other'",
        "net.Learnables.drop(0, inplace=True)",
        "net.Learnables.Value.drop(0, inplace=True)",
        "net.learnables = zeroed(net.Learnables)",
        "net.Learnables = zeroed(net.Learnables[mask])",
    ],
)
def test_edits_that_cannot_take_effect_raise(edit):
    net, X = mlp(), data(5, 3)
    before = M.predict(net, X)
    with pytest.raises((TypeError, ValueError, AttributeError)):
        exec(edit, globals(), {"net": net, "mask": net.Learnables.Parameter == "Weights"})
    close(M.predict(net, X), before)


def test_tables_are_ordinary_to_read():
    table = mlp().Learnables
    assert isinstance(table, pd.DataFrame) and "4x3 single dlarray" in repr(table)
    assert table.query("Layer == 'fc_2'").Parameter.tolist() == ["Weights", "Bias"]
    assert table.Layer.str.endswith("2").sum() == 2
    assert [row.Layer for row in table.itertuples()] == [r.Layer for _, r in table.iterrows()]


def test_custom_loop_traces_once_and_respects_frozen_learnables():
    layers = [*mlp().Layers[:2], M.batchNormalizationLayer(), M.fullyConnectedLayer(2)]
    first = net = M.setLearnRateFactor(dlnetwork(layers), "fc_1", "Weights", 0)
    X, T, traces, losses = dlarray(data(3, 16), "CB"), dlarray(data(2, 16), "CB"), [], []

    @M.dlaccelerate
    def loss_of(net, X, T):
        traces.append(1)
        Y, state = M.forward(net, X, nargout=2)
        return (loss := M.mse(Y, T)), M.dlgradient(loss, net.Learnables), state

    net, average, square = net.copy(), [], []
    for iteration in range(1, 31):
        loss, gradients, net.State = M.dlfeval(loss_of, net, X, T)
        net, average, square = M.adamupdate(net, gradients, average, square, iteration, 0.05)
        losses.append(float(loss))
    assert len(traces) == 1 and losses[-1] < losses[0] / 4
    close(net.Layers[1].Weights, first.Layers[1].Weights)
    assert values(net.State)["batchnorm/TrainedMean"].any()
    assert not values(first.State)["batchnorm/TrainedMean"].any()
    assert M.getLearnRateFactor(net, "fc_1/Weights") == M.getL2Factor(net, "fc", "Bias") == 0


class Gated(M.Layer):
    Learnables = "Gain", "Inner"
    Formattable = True

    def initialize(self, layout):
        self.Gain = np.full((layout.Size[0], 1), 2)
        self.Inner = dlnetwork(M.fullyConnectedLayer(layout.Size[0]), layout)

    def predict(self, X):
        return self.Gain * M.predict(self.Inner, X)


def test_a_layer_of_the_users_own():
    net, X = dlnetwork([M.featureInputLayer(3), Gated()]), data(3, 4)
    assert net.Learnables.Parameter.tolist() == ["Gain", "Inner/fc/Weights", "Inner/fc/Bias"]
    assert M.getL2Factor(net, "layer", "Inner/fc/Bias") == 0
    gradients = M.dlfeval(
        lambda net: M.dlgradient(M.sum(M.forward(net, dlarray(X, "CB")), "all"), net.Learnables),
        net,
    )
    close(gradients.Value[1], np.tile(2 * X.sum(1), (3, 1)))
    close(gradients.Value[0], (np.asarray(net.Learnables.Value[1]) @ X).sum(1, keepdims=True))


def test_double_precision():
    net, X = M.dlupdate(M.double, mlp()), data(5, 3).astype(float)
    a, b, c, d = values(net.Learnables).values()
    np.testing.assert_allclose(M.predict(net, X), (c @ np.tanh(a @ X.T + b) + d).T, rtol=1e-12)


def test_analysis(capsys):
    layers = [M.imageInputLayer([8, 8]), M.convolution2dLayer(3, 2), M.globalMaxPooling2dLayer()]
    info = M.analyzeNetwork([*layers, M.softmaxLayer(), M.classificationLayer()])
    assert info.TotalLearnables == 20
    assert "6(S) x 6(S) x 2(C) x *(B)" in capsys.readouterr().out
    assert M.rand() == pytest.approx(0.8147, abs=1e-4)
    M.summary(mlp())
    assert "26" in capsys.readouterr().out


def sequence_classifier():
    layers = [M.sequenceInputLayer(3), M.bilstmLayer(4, OutputMode="last")]
    return dlnetwork(
        [*layers, M.batchNormalizationLayer(), M.fullyConnectedLayer(2), M.softmaxLayer]
    )


def test_as_a_module():
    net, x = sequence_classifier(), data(4, 6, 3)
    module, expected = net.toModule().eval(), np.asarray(M.predict(net, dlarray(x, "BTC"))).T
    close(module(gl.tensor(x)).detach(), expected)
    module.train()(gl.tensor(x))[:, 0].sum().backward()
    gl.optim.SGD(module.parameters(), 1.0).step()
    assert module.state_dict()["batchnorm/TrainedMean"].any()
    assert not np.allclose(module.eval()(gl.tensor(x)).detach().numpy(), expected)
    close(M.predict(net, dlarray(x, "BTC")), expected.T)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_image", [False, True])
def test_onnx(tmp_path, is_image):
    runtime = pytest.importorskip("onnxruntime")
    if is_image:
        layers = [
            M.imageInputLayer([6, 6, 2], Mean=0.5),
            M.convolution2dLayer(3, 3, Padding="same"),
        ]
        layers += [M.reluLayer(), M.maxPooling2dLayer(2, Stride=2), M.fullyConnectedLayer(2)]
        net, x, labels = dlnetwork(layers), data(5, 2, 6, 6), "BCSS"
    else:
        net, x, labels = sequence_classifier(), data(5, 7, 3), "BTC"
    M.exportONNXNetwork(net, tmp_path / "net.onnx")
    session = runtime.InferenceSession(tmp_path / "net.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x})
    close(M.predict(net, dlarray(x, labels)), found.T)


@pytest.mark.parametrize("prepared", [lambda f: f, M.dlaccelerate], ids=["eager", "fast"])
def test_a_value_of_the_gradients_can_be_assigned(prepared):
    def slopes(net, X):
        return M.dlgradient(M.sum(M.forward(net, X), "all"), net.Learnables)

    gradients = M.dlfeval(prepared(slopes), mlp(), dlarray(data(3, 5), "CB"))
    gradients.Value[3] = gradients.Value[3] + 1
    close(gradients.Value[3], [[6], [6]])


@pytest.mark.parametrize("copied", [lambda table: table.copy(), copy.deepcopy])
def test_a_copy_of_the_learnables_is_apart_from_the_network(copied):
    table = copied((net := mlp()).Learnables)
    table.Value[1][0], table.Value[3] = 7, dlarray([[8], [9]])
    assert [float(table.Value[n][0]) for n in (1, 3)] == [7, 8]
    assert [float(net.Learnables.Value[n][0]) for n in (1, 3)] == [0, 0]


def test_a_layer_that_assigns_to_its_input_changes_no_other_array():
    def blank(X):
        X[0, :] = 0
        return X

    layers = [M.featureInputLayer(2), M.functionLayer(blank, Formattable=True), M.additionLayer(2)]
    net = dlnetwork(M.connectLayers(M.layerGraph(layers), "input", "addition/in2"))
    close(M.predict(net, X := dlarray(M.ones(2, 1, "single"), "CB")), [[1], [2]])
    close(X, [[1], [1]])


@pytest.mark.parametrize(
    ("layer", "labels"),
    [
        (M.lstmLayer(2), "CT"),
        (M.gruLayer(2, OutputMode="last"), "CU"),
        (M.selfAttentionLayer(1, 2), "CT"),
    ],
)
def test_one_sequence_gains_no_batch_dimension(layer, labels):
    net, X = dlnetwork([M.sequenceInputLayer(3), layer]), data(3, 4)
    Y = M.predict(net, dlarray(X, "CT"))
    assert M.dims(Y) == labels
    close(Y, np.asarray(M.predict(net, dlarray(X, "CTB")))[:, 0].reshape(Y.shape))


def test_attention_over_features_attends_to_one_step():
    net = dlnetwork([M.featureInputLayer(3), M.selfAttentionLayer(1, 2)])
    layer, X = net.Layers[1], data(5, 3)
    close(M.predict(net, X), X @ np.asarray(layer.OutputWeights @ layer.ValueWeights).T)


def test_repmat_repeats_layers():
    hidden = M.repmat([M.fullyConnectedLayer(2), M.reluLayer()], [2, 1])
    names = [layer.Name for layer in M.layerGraph([M.featureInputLayer(2), hidden]).Layers]
    assert names == ["input", "fc_1", "relu_1", "fc_2", "relu_2"]


def test_the_factors_of_weights_have_matlabs_names():
    layer = M.convolution2dLayer(3, 4, "WeightLearnRateFactor", 10)
    assert M.getLearnRateFactor(layer, "Weights") == 10
    assert M.setL2Factor(layer, "Weights", 3).WeightL2Factor == 3
    assert M.getL2Factor(M.selfAttentionLayer(1, 2, WeightL2Factor=2), "KeyWeights") == 2
    assert M.getL2Factor(M.lstmLayer(2, InputWeightsL2Factor=4), "InputWeights") == 4


def test_a_network_that_the_first_release_pickled_still_loads():
    net = dlnetwork([M.featureInputLayer(3), M.fullyConnectedLayer(2)])
    stored = pickle.dumps(net, protocol=2)
    former = stored.replace(b"networks.plan\nArchitecture\n", b"networks.plan\nPlan\n")
    assert former != stored
    np.testing.assert_equal(values(pickle.loads(former).Learnables), values(net.Learnables))
