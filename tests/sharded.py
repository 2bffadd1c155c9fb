"""Sharded fits that a launcher runs, and the tests again in one process without sharding.

Run as a script with a directory, into which each process pickles what came of every case.
"""

import os
import pickle
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from skorch_keras_accel.callbacks import EMA, ResumeCheckpoint

import keras
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin
from helpers import OLD_KERAS, On, classifier, mlp, weights
from keras import layers, ops
from launched import RANK, VALID, WEIGHT, X, outcome, summary, y
from skorch import callbacks

SIZE = int(os.environ.get("WORLD_SIZE", 1))
# Batches of 13 leave three rows over: too few for each process to get some.
COMMON = {"batch_size": 13, "max_epochs": 2, "lr": 0.01}
X, y, WEIGHT = X[:42], y[:42], WEIGHT[:42]
TOKENS = np.random.default_rng(0).integers(0, 10, (42, 5)) * (np.arange(5) < 2 + y[:, None])
TOKENS[:, 0] = 1 + y


def model_parallel(layouts, shape=None, axes=("batch", "model")):
    shape = shape or (SIZE // 2, 2)
    devices = [f"cpu:{index}" for index in range(np.prod(shape))]
    layout_map = keras.distribution.LayoutMap(keras.distribution.DeviceMesh(shape, axes, devices))
    layout_map.update(layouts)
    return keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="batch")


MLP = {".*hidden/kernel": (None, "model"), ".*hidden/bias": ("model",), "head/kernel": ("model",)}
ATTENTION = {
    ".*embeddings": ("model", None),
    ".*(query|key|value)/kernel": (None, "model", None),
    ".*(query|value)/bias": ("model", None),
    ".*attention_output/kernel": ("model", None, None),
    ".*up/kernel": (None, "model"),
    ".*down/kernel": ("model", None),
}
EVERYTHING = {".*(kernel|table)": (None, "model")}


def attention(n_outputs):
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(10, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = x + layers.Dense(8, name="down")(layers.Dense(16, "gelu", name="up")(x))
    return keras.Model(tokens, layers.Dense(n_outputs)(layers.GlobalAveragePooling1D()(x)))


def recurrent(n_outputs):
    inner = layers.LSTM(4)
    embedding = layers.Embedding(10, 6)
    return keras.Sequential(
        [keras.Input((5,), dtype="int32"), embedding, inner, layers.Dense(n_outputs)]
    )


def penalized(input_shape, n_outputs):
    options = {"activity_regularizer": "l2", "kernel_constraint": keras.constraints.MaxNorm(0.9)}
    orthogonal = keras.regularizers.OrthogonalRegularizer()
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Dense(8, "tanh", kernel_regularizer="l2", name="hidden", **options),
            layers.Dense(n_outputs, "softmax", kernel_regularizer=orthogonal, name="head"),
        ]
    )


class Table(layers.Layer):
    """Returns a view of its weight, and adds a loss on it last of all."""

    def build(self, shape):
        self.table = self.add_weight((6, 4), name="table")
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        rows = self.table[:5]
        self.add_loss(ops.sum(ops.square(self.table)) * self.scale)
        return rows


class Awkward(keras.Model):
    """Tied, shared, unused and self-assigning weights, and a penalty in `compute_loss`."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.table = layers.Dense(4), layers.Dense(4, "tanh"), Table()
        self.normed, self.unused = layers.SpectralNormalization(layers.Dense(3)), layers.Dense(2)
        self.unused.build((None, 2))

    def call(self, x):
        hidden = self.twice(self.twice(self.first(x))) + ops.mean(self.table(x), 0)
        return self.normed(hidden @ ops.transpose(self.first.kernel))

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + ops.mean(ops.abs(self.twice.kernel))


def convolution(input_shape, n_outputs):
    steps = [layers.Reshape((6, 1)), layers.Conv1D(4, 3), layers.Flatten(), layers.Dense(n_outputs)]
    return keras.Sequential([keras.Input(input_shape), *steps])


def attention_with_lora(n_outputs):
    model = attention(n_outputs)
    heads = next(layer for layer in model.layers if isinstance(layer, layers.MultiHeadAttention))
    for layer in (model.layers[1], heads.query_dense, heads.output_dense, model.get_layer("up")):
        layer.enable_lora(2)
    # Quantized inputs would turn a difference in the last bit into a whole step.
    weights_only = keras.quantizers.Int8QuantizationConfig(activation_quantizer=None)
    model.get_layer("down").quantize("int8", config=weights_only)
    model.get_layer("down").enable_lora(2)
    return model


def fit(how, module=mlp, layouts=MLP, data=(X, y), fit_params=None, **params):
    """Fit with FSDP, with ModelParallel or, for None, as one process does."""
    distribution = partial(model_parallel, layouts) if how == "mesh" else how
    net = classifier(module, **{**COMMON, "distribution": distribution, **params})
    return net.fit(*data, **fit_params or {})


def stopping():
    return [callbacks.EarlyStopping(patience=1, threshold=0.3, load_best=True), EMA(0.5)]


# The gradient of an attention layer's key bias is rounding noise, which Adam would blow up.
KERAS_ADAM = {"optimizer__epsilon": 1e-3}
TORCH_ADAM = {"optimizer": torch.optim.AdamW, "optimizer__eps": 1e-3}
TEXT = {"module": attention, "layouts": ATTENTION, "data": (TOKENS, y)}
#: Each takes a way to shard, and gives the net that it gives for None.
BASIC = {
    "mlp, Keras optimizer": fit,
    "mlp, torch optimizer": partial(fit, **TORCH_ADAM),
    "attention, Keras optimizer": partial(fit, **TEXT, **KERAS_ADAM),
    "attention, torch optimizer": partial(fit, **TEXT, **TORCH_ADAM),
    "penalties, weights, metrics": partial(
        fit, module=penalized, data=(X, y, WEIGHT), fit_params=VALID, metrics=["acc"]
    ),
    "both axes": partial(fit, layouts={".*kernel": ("batch", "model")}, optimizer__clipnorm=0.1),
}
FURTHER = {
    "recurrent": partial(fit, module=recurrent, layouts=EVERYTHING, data=(TOKENS, y), max_epochs=1),
    "awkward": partial(fit, module=Awkward, layouts=EVERYTHING, optimizer="sgd"),
    "convolution": partial(
        fit, module=convolution, layouts={".*conv1d/kernel": (None, None, "model")}
    ),
    "LoRA": lambda how: fit(
        how,
        attention_with_lora,
        {key: axes for key, axes in ATTENTION.items() if "down" not in key},
        (TOKENS, y),
        optimizer="sgd",
        lr=0.1,
        callbacks=[EMA(0.5)],
    ),
    "uneven": partial(fit, module__hidden=1, optimizer="sgd", optimizer__momentum=0.5),
    "accumulation": partial(
        fit, module=penalized, gradient_accumulation_steps=3, optimizer__global_clipnorm=0.1
    ),
    "summed": partial(
        fit, module=penalized, criterion=keras.losses.SparseCategoricalCrossentropy(reduction="sum")
    ),
    "own average": partial(fit, optimizer__use_ema=True, optimizer__weight_decay=0.1),
    "between batches": lambda how: fit(
        how,
        fit_params=VALID,
        callbacks=[
            callbacks.GradientNormClipping(0.1),
            EMA(0.5),
            callbacks.LRScheduler("ExponentialLR", gamma=0.5),
        ],
        **TORCH_ADAM,
    ),
    "best weights": lambda how: fit(how, fit_params=VALID, callbacks=stopping(), max_epochs=9),
    "freezing": lambda how: fit(
        how, callbacks=[callbacks.Freezer("hidden/*"), callbacks.Unfreezer("hidden/*", at=2)]
    ),
    "partial_fit": lambda how: fit(how, max_epochs=1, **TORCH_ADAM).partial_fit(X, y),
    **{
        name.lower(): partial(
            fit, optimizer=getattr(keras.optimizers, name), data=(X[:26], y[:26]), max_epochs=1
        )
        for name in ("Adafactor", "Adagrad", "Lamb", "Muon", "Nadam", "RMSprop")
    },
}
EQUAL = {**BASIC, **FURTHER}
HALF = {
    name: partial(fit, mixed_precision=name, optimizer="sgd", lr=0.1) for name in ("bf16", "fp16")
}


def share(how, folder, **params):
    """Count the values that this process holds while it trains."""
    found = {}

    def held(tensors):
        local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
        storages = [each.untyped_storage() for each in local if each.ndim]
        return sum({each.data_ptr(): each.nbytes() // 4 for each in storages}.values())

    def count(net, **_):
        model, state = net.module_, net.optimizer_.state.values()
        slots = [each.value for each in getattr(model.optimizer, "variables", ())]
        found.update(
            weights=held([*(each.value for each in model.weights), *model.parameters()]),
            gradients=held(each.value.grad for each in model.weights),
            state=held([*slots, *(tensor for each in state for tensor in each.values())]),
        )

    fit(how, module__hidden=64, callbacks=[On("on_grad_computed", count)], **params)
    return found


def torch_share(how, folder):
    return share(how, folder, **TORCH_ADAM)


def one_layer_at_a_time(how, folder):
    """Note how many whole kernels exist whenever one of six is used, or gets its gradient."""
    kernels, counts = {}, []

    def count(*_):
        counts.append(sum(each.untyped_storage().nbytes() > 0 for each in kernels.values()))

    class Spy(layers.Dense):
        def call(self, x):
            kernels[self.name] = self.kernel.value
            count()
            output = super().call(x)
            if output.requires_grad:
                output.register_hook(count)
            return output

    def build():
        hidden = [Spy(6, kernel_regularizer="l2") for _ in range(6)]
        return keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(3)])

    def begin(*_, **__):
        kernels.clear()
        counts.clear()

    fit(how, build, callbacks=[On("on_train_begin", begin)], max_epochs=1)
    return counts


def own_columns(how, folder):
    """Note how many of a layer's eight units this process computes."""
    widths = set()

    def activation(x):
        if hasattr(x, "to_local"):
            widths.add(x.to_local().shape[1])
        return ops.tanh(x)

    def build():
        hidden = layers.Dense(8, activation, name="hidden")
        return keras.Sequential([keras.Input((6,)), hidden, layers.Dense(3, name="head")])

    fit(how, build, max_epochs=1)
    return widths


def noise(how, folder):
    return summary(fit(how, module__dropout=0.3, module__norm=True, random_state=None))


def ordinary(how, folder):
    """One process alone predicts and saves, at the end of an epoch and after the fit."""
    found = {}

    def alone(net, **_):
        if RANK == 1:
            found["in_fit"] = net.predict_proba(X)

    def together(net, **_):
        found["between_batches"] = net.predict_proba(X)
        found["refusal"] = outcome(net.state_dict)

    saving = keras.callbacks.ModelCheckpoint(str(folder / f"{how}.keras"))
    net = fit(how, callbacks=[On("on_epoch_end", alone), On("on_batch_end", together), saving])
    net.set_params(callbacks=None, distribution=None).initialize_callbacks()
    if RANK == 1:
        net.save_state(folder / f"{how}.safetensors")
        found.update(after=net.predict_proba(X), pickle=pickle.dumps(net))
    return found


def moving_state(how, folder):
    """An unsharded epoch, a sharded one from its file, and a killed and resumed one."""
    if RANK == 0:
        fit(None, max_epochs=1, num_processes=1).save_state(folder / "first")
    torch.distributed.barrier()
    net = classifier(**fit(how, max_epochs=0).get_params()).load_state(folder / "first")
    found = {"continued": weights(net.set_params(max_epochs=1).partial_fit(X, y))}

    def cut_power(net, **_):
        if os.environ.get("POWER_CUT") and RANK == 1 and len(net.history) == 2:
            raise OSError("power cut")

    hooks = [On("on_batch_end", cut_power), ResumeCheckpoint(folder / f"resume-{how}")]
    net.set_params(callbacks=hooks, max_epochs=2)
    with mock.patch.dict(os.environ, POWER_CUT="1"):
        found["error"] = outcome(lambda: net.fit(X, y))
    found["survivor"] = net.predict_proba(X)
    return {**found, "resumed": weights(net.fit(X, y))}


def one_stops(how, folder):
    def stop(net, **_):
        if RANK == 1 and len(net.history[-1]["batches"]) == 3:
            raise KeyboardInterrupt

    return weights(fit(how, callbacks=[On("on_batch_end", stop)]))


def bad_gradient(how, folder):
    """One weight's gradient is NaN in the third batch. Only one process may hold that shard."""

    def spoil(net, named_parameters, **_):
        if len(net.history[-1]["batches"]) == 3:
            gradient = dict(named_parameters)["hidden/bias"].grad
            if RANK == 0 or how is None:
                getattr(gradient, "to_local", lambda: gradient)().detach()[0] = np.nan

    net = classifier(**fit(how, max_epochs=0).get_params()).set_params(max_epochs=1)
    error = outcome(lambda: net.set_params(callbacks=[On("on_grad_computed", spoil)]).fit(X, y))
    return {"error": error, "weights": weights(net)}


def sharded_weights(net):
    names = set()

    def note(net, **_):
        learnt = net.get_all_learnable_params()
        names.update(
            n for n, p in learnt if hasattr(p, "to_local") and p.to_local().shape != p.shape
        )

    net.set_params(callbacks=[On("on_batch_end", note)]).fit(X, y).set_params(callbacks=None)
    return {"sharded": names, "weights": weights(net.initialize_callbacks())}


def set_globally():
    distribution = model_parallel({".*hidden/kernel": (None, "model")})
    with distribution.scope():
        built = sharded_weights(net := classifier(**COMMON))
        copy = pickle.loads(pickle.dumps(net.set_params(distribution=distribution)))
        alone = copy.predict_proba(X) if RANK == 1 else None
        instance = mlp((6,), 3)  # Whose kernel Keras has sharded.
        start = instance.get_weights()
        given = sharded_weights(classifier(instance, **COMMON))
    return {"built": built, "alone": alone, "start": start, "instance": given}


def plugin():
    with mock.patch.dict(os.environ):
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
        return sharded_weights(classifier(**COMMON, accelerator=accelerator))


class Branching(keras.Model):
    def __init__(self):
        super().__init__()
        self.branches = [layers.Dense(3), layers.Dense(3)]

    def call(self, x, training=False):
        return self.branches[RANK % 2](x) if training else sum(each(x) for each in self.branches)


OTHERS = {
    "plugin": plugin,
    "data parallel": lambda: sharded_weights(
        classifier(
            **COMMON, distribution=keras.distribution.DataParallel(devices=["cpu:0", "cpu:1"])
        )
    ),
    "branching": lambda: fit("fsdp", Branching),
    **({} if OLD_KERAS else {"set globally": set_globally}),
}


def main(folder):
    found, ways = {}, ["fsdp"] * (SIZE == 2) + ["mesh"] * (not OLD_KERAS)
    for how in ways:
        for name, case in ({**EQUAL, **HALF} if SIZE == 2 else BASIC).items():
            found[f"{how}: {name}"] = outcome(lambda case=case, how=how: summary(case(how)))
        functions = [share, torch_share, noise]
        functions += [ordinary, moving_state, one_stops, bad_gradient] if SIZE == 2 else []
        for function in [*functions, one_layer_at_a_time if how == "fsdp" else own_columns]:
            found[f"{how}: {function.__name__}()"] = outcome(partial(function, how, folder))
    if SIZE == 2:
        found.update({name: outcome(function) for name, function in OTHERS.items()})
    (folder / f"{RANK}.pkl").write_bytes(pickle.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
