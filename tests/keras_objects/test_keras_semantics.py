"""Both engines against Keras's own `fit`, update for update."""

from skorch_keras_accel import KerasNet

import keras
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, classification, classifier, distance, mlp, weights
from keras import layers, ops

engines = pytest.mark.parametrize("engine", ["eager", "traced"])
rng = np.random.default_rng(0)
# 20 updates: four epochs of five batches, the last of them short.
TOKENS = rng.integers(1, 12, (36, 5)) * (np.arange(5) < rng.integers(1, 6, (36, 1)))
TAGS = rng.integers(0, 3, (36, 5))
X, y = classification(36)


class Penalized(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


class DoubledInTraining(layers.Layer):
    def call(self, x, training=False):
        return 2 * x if training else x


class AddToEachStep(layers.Layer):
    def call(self, pair):
        return pair[0] + pair[1][:, None]

    def compute_mask(self, pair, masks):
        return masks[0]


def everything():
    """A tagger with a masked output, and every feature that Keras's `fit` acts on."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((5,), dtype="int32")
    embedded = layers.Embedding(12, 6, mask_zero=True, embeddings_initializer="normal")(tokens)
    x = layers.MultiHeadAttention(2, 3, use_bias=False)(embedded, embedded)
    summary = layers.GlobalAveragePooling1D()(x)
    summary = layers.Dense(6, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.02))(
        summary
    )
    summary = layers.BatchNormalization(momentum=0.8)(summary)
    summary = layers.Dense(6, "tanh", trainable=False, kernel_regularizer="l1")(summary)
    summary = Penalized()(DoubledInTraining()(summary))
    summary = layers.Dense(6, activity_regularizer=keras.regularizers.L2(0.01))(summary)
    x = AddToEachStep()([x, summary])
    out = layers.Dense(3, "softmax", kernel_constraint=keras.constraints.MaxNorm(0.8))(x)
    return keras.Model(tokens, out)


def keras_fit(model, X, y, optimizer, loss="sparse_categorical_crossentropy", **options):
    model.compile(optimizer, loss)
    history = model.fit(X, y, **{"batch_size": 8, "epochs": 4, **options}, shuffle=False, verbose=0)
    return history.history


def our_fit(model, X, y, criterion="sparse_categorical_crossentropy", sample_weight=None, **params):
    defaults = {"batch_size": 8, "max_epochs": 4, "verbose": 0, "iterator_train__shuffle": False}
    return KerasNet(model, criterion, **{**defaults, **params}).fit(X, y, sample_weight)


def schedule(rate):
    return keras.optimizers.schedules.ExponentialDecay(rate, 5, 0.5)


FOUR = {
    "sgd": lambda: keras.optimizers.SGD(schedule(0.1), 0.9, global_clipnorm=0.5, weight_decay=0.1),
    "adam": lambda: keras.optimizers.Adam(schedule(0.01), clipnorm=0.1, weight_decay=0.1),
    "adamw": lambda: keras.optimizers.AdamW(schedule(0.01), 0.5, clipvalue=0.02),
    "rmsprop": lambda: keras.optimizers.RMSprop(schedule(0.01), clipnorm=0.1, weight_decay=0.1),
}


@engines
@pytest.mark.parametrize("optimizer", FOUR.values(), ids=FOUR)
def test_20_updates_equal_those_of_keras(optimizer, engine):
    model = everything()
    start = weights(model)
    net = our_fit(model, TOKENS, TAGS, optimizer=optimizer(), engine=engine)
    assert_same_weights(model, start)
    history = keras_fit(model, TOKENS, TAGS, optimizer())
    assert model(TOKENS)._keras_mask is not None
    assert distance(model, start) > 0.05
    assert net.engine_ == engine
    assert int(net.module_.optimizer.iterations) == 20
    assert_same_weights(net, model, 1e-4)
    np.testing.assert_allclose(net.history[:, "train_loss"], history["loss"], atol=1e-4)
    np.testing.assert_allclose(net.predict(TOKENS), model.predict(TOKENS, verbose=0), atol=1e-4)


class NoConfig(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 / (1 + ops.cast(step, "float32"))


def excluding_biases():
    optimizer = keras.optimizers.AdamW(0.05, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


OTHERS = {
    "plain sgd": lambda: keras.optimizers.SGD(0.1),
    "nesterov": lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True),
    "large epsilon": lambda: keras.optimizers.Adam(0.01, 0.5, 0.9, epsilon=0.01),
    "amsgrad": lambda: keras.optimizers.Adam(0.01, amsgrad=True),
    "rmsprop momentum": lambda: keras.optimizers.RMSprop(0.01, momentum=0.5),
    "centered": lambda: keras.optimizers.RMSprop(0.01, centered=True),
    "nadam": lambda: keras.optimizers.Nadam(0.01),
    "adagrad": lambda: keras.optimizers.Adagrad(0.1),
    "ema": lambda: keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.7),
    "own accumulation": lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=3),
    "loss scale factor": lambda: keras.optimizers.SGD(0.1, loss_scale_factor=64.0),
    "loss scale optimizer": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)),
    "warm-up": lambda: keras.optimizers.Adam(
        keras.optimizers.schedules.CosineDecay(0.0, 10, warmup_target=0.02, warmup_steps=5)
    ),
    "schedule without config": lambda: keras.optimizers.SGD(NoConfig()),
    "exclusions": excluding_biases,
}


@pytest.mark.parametrize("optimizer", OTHERS.values(), ids=OTHERS)
def test_optimizer_options_act_as_in_keras(optimizer):
    model = mlp((6,), 3)
    model.compile(optimizer(), "sparse_categorical_crossentropy")
    nets = [our_fit(model, X, y, None), our_fit(model, X, y, optimizer=optimizer(), engine="eager")]
    keras_fit(model, X, y, optimizer())
    for net in nets:
        assert_same_weights(net, model, 1e-5)


def test_a_kernel_that_is_not_contiguous_is_updated_right():
    dense = layers.Dense(9, kernel_initializer="orthogonal")
    model = keras.Sequential([keras.Input((6,)), dense, layers.Dense(3, "softmax")])
    net = KerasNet(model, "sparse_categorical_crossentropy", batch_size=8, max_epochs=4, verbose=0)
    net.set_params(iterator_train__shuffle=False).initialize(X, y).predict(X)
    kernel = net.module_.layers[0].kernel.value
    kernel.data = kernel.data.t().contiguous().t()
    keras_fit(model, X, y, "adam")
    assert_same_weights(net.partial_fit(X, y), model, 1e-5)


@engines
def test_sample_weights_act_as_in_keras_once_their_mean_is_1(engine):
    model, weight = mlp((6,), 3), rng.uniform(0, 9, len(y))
    net = our_fit(model, X, y, sample_weight=weight, optimizer="sgd", engine=engine)
    keras_fit(model, X, y, "sgd", sample_weight=weight / weight.mean())
    assert_same_weights(net, model, 1e-6)


@engines
@pytest.mark.parametrize("weighted", [False, True])
def test_torch_criterion_and_optimizer_keep_penalties_and_constraints(engine, weighted):
    first = layers.Dense(8, kernel_regularizer="l2", kernel_constraint="non_neg")
    model = keras.Sequential([keras.Input((6,)), first, Penalized(), layers.Dense(3)])
    weight = np.linspace(0, 2, len(y)) if weighted else None
    criterion, optimizer = torch.nn.CrossEntropyLoss, torch.optim.SGD
    net = our_fit(model, X, y, criterion, weight, optimizer=optimizer, lr=0.1, engine=engine)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    keras_fit(model, X, y, keras.optimizers.SGD(0.1), loss, sample_weight=weight)
    assert_same_weights(net, model, 1e-5)


@engines
def test_a_mixed_float16_policy_trains_as_in_keras(engine):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = mlp((6,), 3)
    finally:
        keras.config.set_dtype_policy("float32")
    net = our_fit(model, X, y, optimizer="sgd", engine=engine)
    keras_fit(model, X, y, "sgd")
    assert net.scaler_.get_scale() == float(model.optimizer.dynamic_scale)
    assert_same_weights(net, model, 1e-3)


@engines
def test_torchs_own_training_flag_is_set_as_in_keras(engine):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3, "softmax")

        def call(self, x):
            return self.dense(2 * x if self.training else x)

    model = Model()
    model(X)
    net = our_fit(model, X, y, optimizer="sgd", engine=engine)
    keras_fit(model, X, y, "sgd")
    assert_same_weights(net, model, 1e-6)
    np.testing.assert_allclose(net.predict(X), model.predict(X, verbose=0), atol=1e-6)


def masked_tagger():
    embedding = layers.Embedding(12, 6, mask_zero=True)
    dense = layers.Dense(3, "softmax", kernel_regularizer=keras.regularizers.L2(0.1))
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding, dense])


@engines
@pytest.mark.parametrize(
    ("build", "data", "options"),
    [
        (lambda: mlp((6,), 3), (X, y), {}),
        (lambda: mlp((6,), 3), (X, y), {"reduction": "mean_with_sample_weight"}),
        (lambda: mlp((6,), 3), (X, y), {"ignore_class": 1}),
        (masked_tagger, (TOKENS, TAGS), {}),
        (masked_tagger, (TOKENS, TAGS), {"reduction": "sum"}),
    ],
)
def test_four_accumulated_batches_of_8_equal_keras_on_32(build, data, options, engine):
    # 54 rows: a window of four batches, then one of 8, 8 and 6 rows.
    X, y = (np.concatenate([each, each[:18]]) for each in data)
    model, loss = build(), keras.losses.SparseCategoricalCrossentropy(**options)
    weight, optimizer = np.linspace(0, 2, 54), keras.optimizers.SGD(0.02, 0.9)
    net = our_fit(
        model, X, y, loss, weight, optimizer=optimizer, gradient_accumulation_steps=4, engine=engine
    )
    by_label = np.outer(weight, np.ones(y[0].size))
    keras_fit(model, X, y, optimizer, loss, batch_size=32, sample_weight=by_label)
    assert_same_weights(net, model, 1e-5)


def test_a_torch_criterion_refuses_a_masked_output():
    with pytest.raises(ValueError, match="mask"):
        our_fit(masked_tagger(), TOKENS, TAGS, torch.nn.MSELoss)


class TestPrecedence:
    def compiled(self, input_shape, n_outputs):
        model = mlp(input_shape, n_outputs)
        model.compile(keras.optimizers.SGD(0.25, 0.5), "categorical_crossentropy", metrics=["acc"])
        return model

    def test_the_default_is_adam(self):
        optimizer = classifier().fit(X, y).module_.optimizer
        assert isinstance(optimizer, keras.optimizers.Adam)
        assert float(optimizer.learning_rate) == pytest.approx(1e-3)

    def test_compiled_settings_beat_the_default(self):
        net = classifier(self.compiled).fit(X, y)
        assert (net.module_.optimizer.momentum, net.criterion_) == (0.5, "categorical_crossentropy")
        assert "train_acc" in net.history[-1]

    def test_explicit_settings_beat_the_compiled(self):
        net = classifier(self.compiled, lr=np.float32(0.5), criterion="mse", metrics="mae").fit(
            X, y
        )
        optimizer = net.module_.optimizer
        assert (optimizer.momentum, float(optimizer.learning_rate)) == (0.5, 0.5)
        assert net.module_.loss == "mse"
        assert "train_mae" in net.history[-1]
        assert "train_acc" not in net.history[-1]

    @pytest.mark.parametrize("optimizer", ["sgd", keras.optimizers.SGD, keras.optimizers.SGD(9.0)])
    @pytest.mark.parametrize(
        "criterion",
        [
            "categorical_crossentropy",
            keras.losses.CategoricalCrossentropy,
            keras.losses.CategoricalCrossentropy(),
        ],
    )
    def test_names_classes_and_instances_take_routed_parameters(self, optimizer, criterion):
        model = mlp((6,), 3)
        params = {"lr": 0.1, "optimizer__momentum": 0.5, "criterion__label_smoothing": 0.3}
        net = our_fit(model, X, np.eye(3)[y], criterion, optimizer=optimizer, **params)
        loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.3)
        keras_fit(model, X, np.eye(3)[y], keras.optimizers.SGD(0.1, 0.5), loss)
        assert_same_weights(net, model, 1e-5)

    def test_unfreezing_and_compiling_again_fine_tunes_as_in_keras(self):
        model = mlp((6,), 3)
        model.layers[0].trainable = False
        net = our_fit(model, X, y, optimizer="sgd")
        keras_fit(model, X, y, "sgd")
        for each in (model, net.module_):
            each.trainable = True
            each.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
        keras_fit(model, X, y, model.optimizer)
        assert_same_weights(net.partial_fit(X, y), model, 1e-5)

    @pytest.mark.parametrize("optimizer", ["adam", "nadam"])
    def test_unfreezing_keeps_the_state_of_the_optimizer(self, optimizer):
        model = mlp((6,), 3)
        model.layers[0].trainable = False
        net = our_fit(model, X, y, optimizer=optimizer)
        reference = keras.optimizers.get(optimizer)
        reference.build(model.weights)
        keras_fit(model, X, y, reference)
        model.trainable = net.module_.trainable = True
        keras_fit(model, X, y, reference)
        assert_same_weights(net.partial_fit(X, y), model, 1e-5)
