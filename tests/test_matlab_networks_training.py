"""trainingOptions, trainnet and trainNetwork."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gradloom as gl
import gradloom.matlab as M
from gradloom.matlab import dlarray, dlnetwork, trainingOptions

generator = np.random.default_rng(0)
X = generator.standard_normal((24, 3))
T = X @ [[1.0, -2], [0.5, 0], [0, 3]] + 1
LABELS = pd.Categorical(np.where(X[:, 0] > 0, "up", "down"), ["up", "down"])
SEQUENCES = [generator.standard_normal((3 + n % 4, 3)) + X[n] for n in range(24)]


@pytest.fixture(autouse=True)
def restarted():
    M.rng(0)


def linear(*before, **options):
    M.rng(0)
    return dlnetwork([M.featureInputLayer(3, **options), *before, M.fullyConnectedLayer(2)])


def quietly(solver="sgdm", **options):
    return trainingOptions(solver, **{"Verbose": False} | options)


def train(net=None, solver="sgdm", data=(X, T), loss="mse", **options):
    return M.trainnet(*data, net or linear(), loss, quietly(solver, **options), nargout=2)


def weights(net):
    return [np.asarray(value, float) for value in net.Learnables.Value]


def close(found, expected):
    atol = 2e-5 * min(np.abs(np.asarray(expected)).max(initial=0), 1)
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=atol)


# Both runs are printed in the examples of matlab-deep-learning/constrained-deep-learning.
@pytest.mark.parametrize(
    ("target", "widths", "printed"),
    [
        (lambda x: x**3 + 0.2 * np.sin(10 * x), (16, 8, 4), (0.22547, 0.14967)),
        (lambda x: x**4 + 0.2 * np.sin(20 * x), (32, 16, 8), (0.26302, 0.12781)),
    ],
)
def test_runs_that_matlab_printed(target, widths, printed, capsys):
    x = np.sort(1 - 2 * M.rand(512, 1), axis=0)
    hidden = [[M.fullyConnectedLayer(width), M.tanhLayer()] for width in widths]
    M.rng(0)
    net = dlnetwork([M.featureInputLayer(1), hidden, M.fullyConnectedLayer(1)])
    options = trainingOptions(
        "adam", MaxEpochs=100, InitialLearnRate=0.05, MiniBatchSize=512, Shuffle="never",
        LearnRateSchedule="piecewise", LearnRateDropFactor=0.9, LearnRateDropPeriod=30,
    )  # fmt: skip
    stores = M.combine(M.arrayDatastore(x), M.arrayDatastore(target(x)))
    queue = M.minibatchqueue(stores, 2, "MiniBatchSize", 512, "MiniBatchFormat", ["BC", "BC"])
    data = [queue] if widths[0] == 32 else [x, target(x)]
    history = M.trainnet(*data, net, "mae", options, nargout=2)[1].TrainingHistory
    assert history.Iteration.tolist() == list(range(1, 101))
    assert history.Loss[[0, 49]].tolist() == pytest.approx(printed, abs=2e-5)
    heading, _, *rows, end = capsys.readouterr().out.splitlines()
    assert heading.split() == ["Iteration", "Epoch", "TimeElapsed", "LearnRate", "TrainingLoss"]
    assert [row.split()[3] for row in rows] == ["0.05", "0.045", "0.03645"]
    assert float(rows[0].split()[4]) == printed[0]
    assert end == "Training stopped: Max epochs completed"


def test_defaults_and_refusals(tmp_path):
    options = trainingOptions("ADAM", "maxepochs", 3.0, shuffle="Never")
    assert (options.SolverName, options.MaxEpochs, options.Shuffle) == ("adam", 3, "never")
    for solver, rate in ("sgdm", 0.01), ("adam", 0.001), ("rmsprop", 0.001):
        o = trainingOptions(solver)
        assert (o.InitialLearnRate, o.MaxEpochs, o.MiniBatchSize) == (rate, 30, 128)
        assert (o.Shuffle, o.Verbose, o.Plots, o.ExecutionEnvironment) == (
            "once",
            1,
            "none",
            "auto",
        )
    for call, message in [
        (lambda: trainingOptions("adamw"), "solver"),
        (lambda: trainingOptions("adam", MaxEpoch=3), "did you mean 'MaxEpochs'"),
        (lambda: trainingOptions("adam", Momentum=0.5), "sgdm"),
        (lambda: trainingOptions("adam", "MaxEpochs"), "pairs"),
        (lambda: trainingOptions("adam", InitialLearnRate=0), "positive"),
        (lambda: trainingOptions("adam", CheckpointPath=tmp_path / "absent"), "folder"),
        (lambda: setattr(options, "MiniBatchSize", 0.5), "whole"),
        (lambda: setattr(options, "maxEpochs", 1), "MaxEpochs"),
        (lambda: train(data=(X, T[1:])), r"\[24, 23\]"),
        (lambda: train(data=(X, T[:, 0])), "targets like"),
        (lambda: train(data=(X[:0], T[:0])), "at least one"),
        (lambda: train(data=(X, M.categorical(np.arange(24) % 3))), "2 classes"),
        (lambda: train(loss="hinge"), "crossentropy"),
        (lambda: train(OutputNetwork="best-validation"), "ValidationData"),
    ]:
        with pytest.raises((TypeError, ValueError, AttributeError, OSError), match=message):
            call()


def reference(o):
    """Training of `linear()` in NumPy, from MathWorks' formulas."""
    p, t = weights(linear()), 0
    m, v, order = [0, 0], [0, 0], np.arange(24)
    for epoch in range(o.MaxEpochs):
        if o.Shuffle == "every-epoch" or (o.Shuffle == "once" and not epoch):
            order = M.randperm(24) - 1
        drops = epoch // o.LearnRateDropPeriod * (o.LearnRateSchedule == "piecewise")
        rate = o.InitialLearnRate * o.LearnRateDropFactor**drops
        for rows in order[: 24 - 24 % o.MiniBatchSize].reshape(-1, o.MiniBatchSize):
            t, error = t + 1, (p[0] @ X[rows].T + p[1] - T[rows].T) / len(rows)
            g = [error @ X[rows] + o.L2Regularization * p[0], error.sum(1, keepdims=True)]
            norms, limit = np.array([np.linalg.norm(x) for x in g]), o.GradientThreshold
            if o.GradientThresholdMethod == "absolute-value":
                g = [x.clip(-limit, limit) for x in g]
            else:
                norms = norms if o.GradientThresholdMethod == "l2norm" else [np.hypot(*norms)] * 2
                g = [x * min(1, limit / norm) for x, norm in zip(g, norms)]
            for n in range(2):
                if o.SolverName == "sgdm":
                    m[n] = o.Momentum * m[n] + rate * g[n]
                    p[n] -= m[n]
                    continue
                b1, b2 = vars(o).get("GradientDecayFactor", 0), o.SquaredGradientDecayFactor
                m[n], v[n] = b1 * m[n] + (1 - b1) * g[n], b2 * v[n] + (1 - b2) * g[n] ** 2
                correction = np.sqrt(1 - b2**t) / (1 - b1**t) if o.SolverName == "adam" else 1
                p[n] -= rate * correction * m[n] / (np.sqrt(v[n]) + o.Epsilon)
    return p


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        ("sgdm", {"Momentum": 0.6, "LearnRateSchedule": "piecewise", "LearnRateDropPeriod": 2}),
        ("sgdm", {"GradientThreshold": 1, "L2Regularization": 0.3, "Shuffle": "every-epoch"}),
        ("sgdm", {"GradientThreshold": 1, "GradientThresholdMethod": "global-l2norm"}),
        ("sgdm", {"GradientThreshold": 1, "GradientThresholdMethod": "absolute-value"}),
        ("adam", {"GradientDecayFactor": 0.5, "SquaredGradientDecayFactor": 0.9, "Epsilon": 0.1}),
        ("adam", {"Acceleration": "none", "Shuffle": "never"}),
        ("rmsprop", {"SquaredGradientDecayFactor": 0.7, "Epsilon": 0.1}),
    ],
)
def test_solvers_follow_their_formulas(solver, options):
    options |= {"MaxEpochs": 4, "MiniBatchSize": 7, "InitialLearnRate": 0.05}
    first = linear()
    net, info = train(first, solver, **options)
    assert len(info.TrainingHistory) == 12
    for found, expected in zip(weights(net), reference(quietly(solver, **options))):
        close(found, expected)
    close(weights(first)[0], weights(linear())[0])


def test_factors_and_a_schedule_function():
    dense = M.fullyConnectedLayer(2, WeightLearnRateFactor=0, BiasLearnRateFactor=2)
    first = dlnetwork([M.featureInputLayer(3), dense])
    net, info = train(first, MaxEpochs=1, LearnRateSchedule=lambda base, epoch: 5 * base / epoch)
    close(weights(net)[0], weights(first)[0])
    close(weights(net)[1].ravel(), 2 * 0.05 * (T - X @ weights(first)[0].T).mean(0))
    assert info.TrainingHistory.LearnRate.tolist() == [0.05]


def test_lbfgs_finds_the_ridge_solution():
    net, info = train(M.dlupdate(M.double, linear()), "lbfgs", L2Regularization=0.1)
    x, t = X - X.mean(0), T - T.mean(0)
    close(weights(net)[0].T, np.linalg.solve(x.T @ x / 24 + 0.1 * np.eye(3), x.T @ t / 24))
    assert "tolerance" in info.StopReason
    close(info.TrainingHistory.Loss.iloc[-1], np.mean((M.predict(net, X) - T) ** 2))
    assert train(solver="lbfgs", MaxIterations=2)[1].StopReason == "Max iterations completed"


def test_validation_patience_and_the_best_network():
    options = {"ValidationData": (X, 0.3 * T), "ValidationFrequency": 2, "ValidationPatience": 3}
    net, info = train(**options, Metrics="rmse")
    held_out = info.ValidationHistory.set_index("Iteration")
    assert info.StopReason == "Met validation criterion"
    assert held_out.index.tolist() == list(range(0, info.OutputNetworkIteration + 7, 2))
    close(M.testnet(net, X, 0.3 * T, ["mse", "rmse"]), held_out.min())
    close(held_out.RMSE**2, 2 * held_out.Loss)
    last, _ = train(**options, OutputNetwork="last-iteration")
    close(M.testnet(last, X, 0.3 * T, "mse", MiniBatchSize=7), held_out.Loss.iloc[-1])


def test_output_function_checkpoints_and_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("matplotlib").use("agg")
    states = []

    def stop(info):
        states.append(info["State"])
        return info["Iteration"] == 8

    net, info = train(
        MiniBatchSize=12, OutputFcn=stop, CheckpointPath=tmp_path, CheckpointFrequency=2,
        Plots="training-progress", Verbose=True, VerboseFrequency=3,
    )  # fmt: skip
    assert states == ["start", *["iteration"] * 8, "done"] and "OutputFcn" in info.StopReason
    assert [row.split()[0] for row in capsys.readouterr().out.splitlines()[2:-1]] == list("1368")
    files = sorted(tmp_path.glob("*.mat"))
    assert [file.name.split("__")[1] for file in files] == ["4", "8"]
    close(M.predict(M.load(files[1])["net"], X), M.predict(net, X))
    assert (tmp_path / "training-progress.png").read_bytes().startswith(b"\x89PNG")


def test_nan_stops_training():
    with pytest.warns(RuntimeWarning, match="NaN at iteration 1"):
        assert train(data=(X, T * np.nan))[1].StopReason == "Training loss is NaN"


def test_a_loss_that_reads_values_runs_eagerly():
    def loss(Y, T):
        return M.l2loss(Y, T) / 2 if float(M.max(abs(Y), [], "all")) < 1e6 else None

    close(weights(train(loss=loss, MaxEpochs=3)[0])[0], weights(train(MaxEpochs=3)[0])[0])


def test_input_statistics():
    net, _ = train(linear(Normalization="zscore", Mean=9), MaxEpochs=1)
    close(M.predict(net, X, Outputs="input"), (X - X.mean(0)) / X.std(0))
    net, _ = train(linear(Normalization="zscore", Mean=9), MaxEpochs=1, ResetInputNormalization=0)
    close(M.predict(net, X, Outputs="input"), (X - 9) / X.std(0))
    net, _ = train(linear(Normalization="rescale-symmetric", NormalizationDimension="all"))
    close(M.predict(net, X, Outputs="input"), 2 * (X - X.min()) / np.ptp(X) - 1)


def test_batch_statistics():
    first = linear(M.batchNormalizationLayer())
    mean, _ = train(first, MaxEpochs=2)[0].State.Value
    close(np.ravel(mean), 0.19 * X.mean(0))
    pooled = train(first, MaxEpochs=1, MiniBatchSize=7, BatchNormalizationStatistics="population")
    close(np.hstack(list(map(np.asarray, pooled[0].State.Value))).T, [X.mean(0), X.var(0)])


def recurrent(*after, mode="last"):
    M.rng(0)
    return [
        M.sequenceInputLayer(3),
        M.gruLayer(4, OutputMode=mode),
        M.fullyConnectedLayer(2),
        *after,
    ]


@pytest.mark.parametrize(
    "options", [("longest", 0, "right"), ("longest", 2, "left"), ("shortest", 0, "left")]
)
def test_sequence_padding(options):
    given = dict(
        zip(["SequenceLength", "SequencePaddingValue", "SequencePaddingDirection"], options)
    )
    padded = M.padsequences(
        SEQUENCES, 1, **dict(zip(["Length", "PaddingValue", "Direction"], options))
    )
    net, info = train(recurrent(), data=(SEQUENCES, T), MaxEpochs=2, **given)
    expected = train(recurrent(), data=(padded, T), MaxEpochs=2)[1]
    close(info.TrainingHistory.Loss, expected.TrainingHistory.Loss)
    close(M.minibatchpredict(net, SEQUENCES, **given), M.predict(net, padded))
    close(M.predict(net, padded.transpose(1, 2, 0), InputDataFormats="CBT"), M.predict(net, padded))


def test_split_sequences_carry_their_state():
    net, x, t = dlnetwork(recurrent(mode="sequence")), X[:8], T[:8]
    info = train(net, data=([x], [t]), SequenceLength=4, MaxEpochs=1, InitialLearnRate=1e-12)[1]
    errors = (M.predict(net, x) - t) ** 2
    close(info.TrainingHistory.Loss, [errors[:4].mean(), errors[4:].mean()])


@pytest.mark.filterwarnings("error")
def test_many_lengths_give_the_eager_result():
    sequences = [X[: n + 1] for n in range(12)]
    runs = [
        train(
            recurrent(),
            data=(sequences, T[:12]),
            MiniBatchSize=1,
            MaxEpochs=8,
            Shuffle="every-epoch",
            Acceleration=how,
        )
        for how in ("auto", "none")
    ]
    np.testing.assert_allclose(*(weights(net)[0] for net, _ in runs), atol=1e-3)


def test_classification_and_metrics():
    layers = [M.featureInputLayer(3), M.fullyConnectedLayer(2), M.softmaxLayer()]
    store = M.combine(M.arrayDatastore(X), M.arrayDatastore(LABELS))
    # The same labels, with their classes in another order.
    held_out = X, LABELS.reorder_categories(["down", "up"])
    net, info = train(
        layers, data=[store], loss="crossentropy", Metrics="accuracy", ValidationData=held_out
    )
    scores = M.minibatchpredict(net, X, MiniBatchSize=7)
    labels = M.scores2label(scores, M.categories(LABELS))
    accuracy, recall, loss = M.testnet(net, X, LABELS, ["accuracy", "recall", "crossentropy"])
    close(accuracy, 100 * np.mean(labels == LABELS))
    close(recall, np.mean([np.mean(labels[k == LABELS] == k) for k in ("up", "down")]))
    close(loss, -np.log(scores[np.arange(24), LABELS.codes]).mean())
    close(info.ValidationHistory.iloc[-1], [30, loss, accuracy])


def test_several_inputs_and_outputs():
    graph = M.layerGraph([M.featureInputLayer(3), M.additionLayer(2), M.fullyConnectedLayer(2)])
    graph = M.addLayers(graph, [M.featureInputLayer(3, Name="other"), M.fullyConnectedLayer(1)])
    net = dlnetwork(M.connectLayers(graph, "other", "addition/in2"))
    store = M.combine(*map(M.arrayDatastore, (X, X, T, X[:, :1])))
    net, _ = train(net, "lbfgs", [store], lambda a, b, s, t: M.mse(a, s) + M.mse(b, t))
    for found, expected in zip(M.minibatchpredict(net, X, X, nargout=2), (T, X[:, :1])):
        np.testing.assert_allclose(found, expected, atol=0.01)


def test_train_network_on_images():
    images = generator.integers(99, size=(5, 5, 1, 24)).astype(np.uint8)
    images[:2, :, :, LABELS == "up"] += 100
    layers = [M.imageInputLayer([5, 5, 1]), M.convolution2dLayer(3, 2), M.batchNormalizationLayer]
    layers += [M.reluLayer, M.fullyConnectedLayer(2), M.softmaxLayer, M.classificationLayer]
    options = quietly(
        MaxEpochs=12, InitialLearnRate=0.1, ValidationData=(images, LABELS), ValidationFrequency=5
    )
    net, info = M.trainNetwork(images, LABELS, layers, options, nargout=2)
    labels, scores = M.classify(net, images, nargout=2)
    assert (labels == LABELS).all() and scores.shape == (24, 2)
    assert net.Layers[-1].Classes == ("up", "down") and info["TrainingAccuracy"][-1] == 100
    assert np.flatnonzero(~np.isnan(info["ValidationLoss"])).tolist() == [4, 9, 11]
    close(net.Layers[0].Mean, [[images.mean()]])
    close(M.predict(M.dag2dlnetwork(net), images[..., 0]), scores[:1])


def test_train_network_on_sequences_and_tables():
    layers = recurrent(M.regressionLayer(), mode="sequence")
    inputs, targets = [x.T for x in SEQUENCES], [x.T[:2] for x in SEQUENCES]
    net = M.trainNetwork(inputs, targets, layers, quietly(MaxEpochs=2))
    found = M.predict(net, inputs)
    assert [y.shape for y in found] == [t.shape for t in targets]
    moved, start = M.predictAndUpdateState(net, inputs[3][:, :2])
    close(np.hstack([start, M.predictAndUpdateState(moved, inputs[3][:, 2:])[1]]), found[3])
    close(M.predict(M.resetState(moved), inputs[3]), found[3])

    steps = [pd.Categorical(np.where(x[0] > 0, "a", "b"), ["a", "b"]) for x in inputs]
    layers = recurrent(M.softmaxLayer(), M.classificationLayer(), mode="sequence")
    net = M.trainNetwork(inputs, steps, layers, quietly("adam", InitialLearnRate=0.1))
    assert np.mean(np.concatenate([a == b for a, b in zip(M.classify(net, inputs), steps)])) > 0.9

    table = pd.DataFrame({"y": T[:, 0], "a": X[:, 0], "b": X[:, 1]})
    layers = [M.featureInputLayer(2), M.fullyConnectedLayer(1, Weights=[[0, 0]]), M.regressionLayer]
    info = M.trainNetwork(table, "y", layers, quietly(MaxEpochs=1), nargout=2)[1]
    close(info["TrainingLoss"], [np.mean(T[:, 0] ** 2) / 2])


def test_formatted_data_needs_no_options():
    net, _ = train(data=(dlarray(X.T, "CB"), dlarray(T.T, "CB")), MaxEpochs=2)
    same, _ = train(data=(X.T, T.T), InputDataFormats="CB", TargetDataFormats="CB", MaxEpochs=2)
    close(weights(net)[0], weights(same)[0])
    assert M.dims(M.minibatchpredict(net, dlarray(X.T, "CB"))) == "CB"
    close(M.minibatchpredict(net, X.T, InputDataFormats="CB"), M.predict(net, X).T)
    with pytest.raises(TypeError, match="minibatchpredict"):
        M.predict(net, SEQUENCES)


@pytest.fixture
def selected(gpu):
    yield M.gpuDevice(gpu).Device
    M.gpuDevice([])


@pytest.mark.full
def test_training_on_a_gpu(selected):
    options = {"MaxEpochs": 3, "GradientThreshold": 1, "Metrics": "accuracy"}
    nets, infos = zip(
        *(
            train(
                recurrent(M.softmaxLayer),
                "adam",
                (SEQUENCES, LABELS),
                "crossentropy",
                ExecutionEnvironment=where,
                **options,
            )
            for where in ("cpu", "gpu")
        )
    )
    close(infos[1].TrainingHistory, infos[0].TrainingHistory)
    before = gl.counters(selected).launches
    found = M.minibatchpredict(nets[1], SEQUENCES)
    close(found, M.minibatchpredict(nets[0], SEQUENCES, ExecutionEnvironment="cpu"))
    assert gl.counters(selected).launches > before


def speakers(data_dir, capsys, *arguments):
    files = [data_dir / "japanese_vowels" / f"JapaneseVowels_{n}.ts" for n in ("TRAIN", "TEST")]
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "matlab_speakers.py"))
    example["main"]([str(each) for each in (*files, *arguments)])
    return float(capsys.readouterr().out.split()[-1])


def test_speakers_example_learns(data_dir, capsys):
    assert speakers(data_dir, capsys, "--epochs", 5) > 0.5


@pytest.mark.full
def test_speakers_example_reaches_matlabs_accuracy(data_dir, capsys):
    assert np.mean([speakers(data_dir, capsys, "--seed", seed) for seed in range(3)]) >= 0.93


def test_targets_in_another_order_than_their_sequences_are_refused():
    net = dlnetwork([M.sequenceInputLayer(3), M.fullyConnectedLayer(3)])
    with pytest.raises(ValueError, match=r"a target of 3 steps for sequence \[0\], got 6"):
        M.trainnet(SEQUENCES, SEQUENCES[::-1], net, "mse", trainingOptions("adam"))


def test_a_loss_or_metric_that_assigns_to_its_targets_changes_no_other():
    def blank(Y, T):
        T[:, :] = 0
        return M.l2loss(Y, T)

    error = M.testnet(linear(), X, T, "rmse")
    assert M.testnet(linear(), X, T, [blank, "rmse"])[1] == pytest.approx(error)
    options = trainingOptions("sgdm", MaxEpochs=1, Metrics="rmse", Verbose=False)
    history = M.trainnet(X, T, linear(), blank, options, nargout=2)[1].TrainingHistory
    assert history.RMSE[0] == pytest.approx(error)


def test_testnet_takes_a_table_as_trainnet_does():
    table, net = pd.DataFrame(X).assign(label=LABELS), linear()
    expected = M.testnet(net, X, LABELS, "accuracy")
    assert M.testnet(net, table, "accuracy", "MiniBatchSize", 24) == expected
    assert M.testnet(net, pd.DataFrame(X), LABELS, "accuracy") == expected


def test_an_empty_checkpoint_path():
    assert M.isempty(trainingOptions("adam", CheckpointPath=[]).CheckpointPath)
