"""Each kernel against Keras's own code: outputs, gradients and the layer's state."""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

from skorch_keras_accel._keras.kernels import KERNELS, batch_norm, dense, using_kernels

import keras
import numpy as np
import pytest
import torch
from helpers import OLD_KERAS
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

# Keras warns of masks that end at a recurrent layer, and of a softmax over one position.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask", "ignore:You are using a softmax")
flag = st.booleans()
size = st.integers(1, 4)
policies = st.sampled_from(["float32", "float32", "mixed_bfloat16", "mixed_float16", "float64"])
many = settings(max_examples=60)


def normal(*shape):
    return torch.randn(shape).requires_grad_()


def strided_normal(*shape):
    """Return a tensor whose axes lie in memory in reverse order."""
    return normal(*reversed(shape)).permute(*reversed(range(len(shape))))


def random_mask(*shape):
    return torch.rand(shape) < 0.6


def variables_of(layer):
    """Return a layer's variables, and the states of a stateful one, which Keras leaves out."""
    states = keras.tree.flatten(getattr(layer, "states", None))
    return [*layer.variables, *(state for state in states if isinstance(state, keras.Variable))]


def random_sum(tensors):
    """Return a scalar to differentiate, in which each element has a weight of its own."""
    present = [tensor for tensor in tensors if tensor is not None]
    return sum((tensor.float() * torch.randn(tensor.shape)).sum() for tensor in present)


def outcome(layer, args, kwargs, *, start, order):
    """Call a layer twice from the values `start`.

    Return its outputs, their gradients of the given order, and its variables.
    """
    for variable, value in zip(variables_of(layer), start, strict=True):
        variable.assign(value)
    torch.manual_seed(0)
    arguments = keras.tree.flatten([args, kwargs])
    leaves = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
    leaves += [weight.value for weight in layer.trainable_weights]

    layer(*args, **kwargs)
    outputs = keras.tree.flatten(layer(*args, **kwargs))

    derivatives = outputs
    for level in range(1, order + 1):
        derivatives = torch.autograd.grad(
            random_sum(derivatives),
            leaves,
            create_graph=level < order,
            allow_unused=True,
            materialize_grads=True,
        )
    return [*outputs, *derivatives, *(variable.value.clone() for variable in variables_of(layer))]


@contextmanager
def spying_on_kernels():
    """Yield a list that collects the result of each call of a kernel."""
    results = []

    def spy(kernel, /, *args, **kwargs):
        results.append(kernel(*args, **kwargs))
        return results[-1]

    spies = {cls: (method, partial(spy, kernel)) for cls, (method, kernel) in KERNELS.items()}
    with mock.patch.dict(KERNELS, spies):
        yield results


def check(layer, *args, order=1, tolerance=2e-5, **kwargs):
    """Compare a layer with and without kernels, and tell whether a kernel has really run."""
    with torch.no_grad():
        layer(*args, **kwargs)
    for variable in layer.weights:
        low = 0.5 if "variance" in variable.name or "stddev" in variable.name else -0.5
        variable.assign(low + torch.rand(variable.shape))
    start = [variable.value.detach().clone() for variable in variables_of(layer)]

    with spying_on_kernels() as results, using_kernels(layer):
        with_kernels = outcome(layer, args, kwargs, start=start, order=order)
    without_kernels = outcome(layer, args, kwargs, start=start, order=order)

    tolerance = 0.02 if "16" in layer.compute_dtype else tolerance
    for found, expected in zip(with_kernels, without_kernels, strict=True):
        scale = max(1, expected.abs().max().item())
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)
    return any(result is not NotImplemented for result in results)


@settings(max_examples=150)
@given(
    cls=st.sampled_from([layers.LSTM, layers.GRU]),
    shape=st.tuples(size, st.integers(1, 6), size),
    options=st.fixed_dictionaries(
        dict.fromkeys(("use_bias", "return_sequences", "return_state", "go_backwards"), flag)
        | dict.fromkeys(("stateful", "zero_output_for_mask", "trainable"), flag)
        | {"units": size, "dropout": st.sampled_from([0.0, 0.4])}
    ),
    merge=st.sampled_from(["one way", "one way", "concat", "mul", None]),
    training=flag,
    has_mask=flag,
    has_state=flag,
)
def test_recurrent_layers(cls, shape, options, merge, training, has_mask, has_state):
    options["go_backwards"] &= merge == "one way"
    if OLD_KERAS:  # Its own code fails with these, so there is nothing to compare with.
        options["return_state"] &= merge == "one way"
        options["stateful"] = False
    layer = cls(**options, seed=1)
    n_states = 2 if cls is layers.LSTM else 1
    if merge != "one way":
        layer = layers.Bidirectional(layer, merge)
        n_states *= 2
    kwargs = {"mask": random_mask(*shape[:2])} if has_mask else {}
    if has_state:
        kwargs["initial_state"] = [normal(shape[0], options["units"]) for _ in range(n_states)]
    assert check(layer, normal(*shape), training=training, **kwargs)


@pytest.mark.parametrize("cls", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_recurrent_layers_gradient_can_be_differentiated(cls, has_mask):
    mask = random_mask(3, 5) if has_mask else None
    assert check(cls(4, return_sequences=True), normal(3, 5, 2), mask=mask, order=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(3, activation="relu"),
        lambda: layers.LSTM(3, recurrent_activation="hard_sigmoid"),
        lambda: layers.LSTM(3, recurrent_dropout=0.3),
        lambda: layers.LSTM(3, unroll=True),
        lambda: layers.LSTM(3, use_cudnn=False),
        lambda: layers.LSTM(3, dtype="mixed_bfloat16"),
        lambda: layers.GRU(3, dtype="float64"),
        lambda: layers.GRU(3, reset_after=False),
        lambda: type("Mine", (layers.GRU,), {})(3),
        lambda: layers.BatchNormalization(renorm=True),
        pytest.param(
            lambda: layers.LayerNormalization(axis=1),
            marks=pytest.mark.skipif(OLD_KERAS, reason="Keras 3.15 fails on this axis."),
        ),
        lambda: layers.Conv1D(3, 2, data_format="channels_first"),
        lambda: layers.MaxPooling1D(2, padding="same"),
    ],
)
def test_other_options_and_subclasses_keep_keras_code(make):
    assert not check(make(), normal(3, 5, 2), training=True, tolerance=0)


@many
@given(
    shape=st.lists(st.integers(2, 4), min_size=2, max_size=5),
    axis=st.integers(0, 4),
    options=st.fixed_dictionaries(
        dict.fromkeys(("center", "scale", "trainable"), flag)
        | {"momentum": st.sampled_from([0.0, 0.6, 0.99]), "dtype": policies}
    ),
    training=flag,
    has_mask=flag,
    is_strided=flag,
)
def test_batch_normalization(shape, axis, options, training, has_mask, is_strided):
    layer = layers.BatchNormalization(-1 if has_mask or axis >= len(shape) else axis, **options)
    x = strided_normal(*shape) if is_strided else normal(*shape)
    mask = torch.arange(np.prod(shape[:-1])).reshape(shape[:-1]) != 1 if has_mask else None
    is_covered = options["dtype"] != "float64" and not (has_mask and training and layer.trainable)
    assert check(layer, x, training=training, mask=mask, tolerance=2e-4) == is_covered


def always_onednn():
    return mock.patch.multiple(dense, PREFERS_ONEDNN=True, FEWEST_ROWS=1, FEWEST_PRODUCTS=1)


@many
@given(
    shape=st.lists(size, min_size=2, max_size=4),
    options=st.fixed_dictionaries(
        {"units": size, "use_bias": flag, "trainable": flag, "dtype": policies}
        | {"activation": st.sampled_from([None, "tanh"]), "lora_rank": st.none() | size}
    ),
    is_strided=flag,
)
def test_dense(shape, options, is_strided):
    x = strided_normal(*shape) if is_strided else normal(*shape)
    order = 2 if options["activation"] and options["dtype"] == "float32" else 1
    is_covered = options["dtype"] == "float32" or options["lora_rank"] is not None
    with always_onednn():
        assert check(layers.Dense(**options), x, order=order) == is_covered


@pytest.mark.parametrize(
    ("equation", "output_shape", "bias_axes", "is_covered"),
    [
        ("abc,cde->abde", (None, 2, 5), "de", True),
        ("abc,cde->abde", (None, 2, 5), "d", True),
        ("abc,bcd->ad", (5,), None, True),
        ("abc,cd->abd", (3, 5), "bd", True),
        ("abc,cd->adb", (5, 3), "d", False),
        ("abc,bcd->abd", (3, 5), "d", False),
        ("...c,cd->...d", (5,), "d", False),
    ],
)
def test_einsum_dense(equation, output_shape, bias_axes, is_covered):
    layer = layers.EinsumDense(equation, output_shape, "tanh", bias_axes)
    with always_onednn():
        assert check(layer, normal(2, 3, 4)) == is_covered


@pytest.mark.parametrize("x", [torch.ones(1, 3), torch.full((4, 3), 7.0)])
def test_batch_normalization_of_one_row_or_of_constants(x):
    layer = layers.BatchNormalization(momentum=0.0)
    assert check(layer, x.requires_grad_(), training=True)
    with using_kernels(layer):
        layer(x, training=True)
    assert 0 <= layer.moving_variance.value.min() <= layer.moving_variance.value.max() < 1e-9


@many
@given(
    shape=st.lists(st.integers(3, 5), min_size=2, max_size=4),
    n_axes=st.integers(1, 3),
    options=st.fixed_dictionaries({"center": flag, "scale": flag, "dtype": policies}),
)
def test_layer_normalization(shape, n_axes, options):
    layer = layers.LayerNormalization(list(range(-min(n_axes, len(shape) - 1), 0)), **options)
    assert check(layer, normal(*shape), tolerance=2e-4) == (options["dtype"] != "float64")


@many
@given(
    lengths=st.tuples(size, size),
    options=st.fixed_dictionaries(
        {"num_heads": size, "key_dim": size, "value_dim": st.none() | size, "use_bias": flag}
        | {"dropout": st.sampled_from([0.0, 0.0, 0.3]), "use_gate": flag}
    ),
    mask=st.sampled_from([None, "value", (), (2,), (1,), (2, 1)]),
    call=st.fixed_dictionaries({"use_causal_mask": flag, "return_attention_scores": flag}),
)
def test_attention(lengths, options, mask, call):
    layer = layers.MultiHeadAttention(**options, seed=1)
    if mask == "value":
        call["value_mask"] = random_mask(2, lengths[1])
    elif mask is not None:
        call["attention_mask"] = random_mask(*mask, *lengths)
    inputs = normal(2, lengths[0], 3), normal(2, lengths[1], 5)
    is_covered = not (options["dropout"] or call["return_attention_scores"])
    assert check(layer, *inputs, training=True, **call) == is_covered


@settings(max_examples=100)
@given(
    axes=st.lists(st.tuples(st.integers(7, 9), size, st.integers(1, 2)), min_size=1, max_size=3),
    padding=st.sampled_from(["valid", "same", "causal"]),
    step=st.sampled_from(["strides", "dilation_rate"]),
    options=st.fixed_dictionaries(
        {"groups": st.integers(1, 2), "use_bias": flag, "trainable": flag}
        | {"activation": st.sampled_from([None, "tanh", "softmax"])}
    ),
    has_lora=flag,
)
def test_convolutions(axes, padding, step, options, has_lora):
    lengths, kernel_size, steps = zip(*axes, strict=True)
    padding = "same" if padding == "causal" and len(axes) > 1 else padding
    options |= {"padding": padding, step: steps, "lora_rank": 2 if has_lora else None}
    layer = getattr(layers, f"Conv{len(axes)}D")(4, kernel_size, **options)
    assert check(layer, normal(2, *lengths, 2)) == (max(kernel_size) > 1)


@many
@given(
    axes=st.lists(st.tuples(st.integers(4, 7), size, size), min_size=1, max_size=2),
    kind=st.sampled_from(["Max", "Average"]),
    has_ties=flag,
)
def test_pooling(axes, kind, has_ties):
    lengths, pool_size, strides = zip(*axes, strict=True)
    x = normal(2, *lengths, 3)
    x = x.detach().round().requires_grad_() if has_ties else x
    assert check(getattr(layers, f"{kind}Pooling{len(axes)}D")(pool_size, strides), x)


# Precision, against arithmetic in float64


def batch_norm_in_float64(x, d_y):
    """Return the output, the statistics, and the gradients for x, gamma and beta."""
    x = x.detach().double().requires_grad_()
    variance, mean = torch.var_mean(x, dim=0, correction=0)
    normalized = (x - mean) / (variance + 1e-3).sqrt()
    (d_x,) = torch.autograd.grad(normalized, x, d_y.double())
    d_gamma = (normalized * d_y).sum(0)
    return [normalized, mean, variance, d_x, d_gamma, d_y.double().sum(0)]


@pytest.mark.parametrize("n_rows", [80, 4096, 4099, 3_000_000])
@pytest.mark.parametrize("axis", [-1, 1])
def test_batch_normalization_is_precise_over_many_rows_and_large_values(n_rows, axis):
    pixels = (235 + 10 * torch.randn(n_rows)).round()
    dates = torch.full((n_rows,), 20240101.0)
    rows = torch.stack([pixels, dates, 1e6 + torch.randn(n_rows)], 1)
    d_rows = 0.1 + 0.1 * (rows > rows.median(0).values)
    x = rows[None].movedim(-1, axis).contiguous().requires_grad_()
    layer = layers.BatchNormalization(axis, momentum=0.0)
    layer.build(x.shape)

    spy = mock.patch.object(batch_norm, "_moments", side_effect=batch_norm._moments)
    with using_kernels(layer), spy as long_sums:
        y = layer(x, training=True).movedim(axis, -1)[0]
    assert long_sums.called == (n_rows > 4096)

    weights = [layer.gamma.value, layer.beta.value]
    d_x, *d_weights = torch.autograd.grad(y, [x, *weights], d_rows)
    statistics = [layer.moving_mean.value, layer.moving_variance.value]
    found = [y, *statistics, d_x.movedim(axis, -1)[0], *d_weights]
    for ours, exact in zip(found, batch_norm_in_float64(rows, d_rows), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=3e-4, atol=3e-4)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("has_weights", [False, True])
def test_batch_normalization_of_many_rows(order, has_weights):
    layer = layers.BatchNormalization(center=has_weights, scale=has_weights)
    with mock.patch.object(batch_norm, "MAX_ROWS_PER_SUM", 4):
        assert check(layer, normal(3, 5, 2), training=True, order=order, tolerance=2e-4)


def test_batch_normalization_of_a_large_constant_in_inference():
    layer = layers.BatchNormalization()
    layer.build((None, 1))
    layer.set_weights([np.ones(1), np.full(1, 0.7), np.full(1, 20240100.0), np.zeros(1)])
    spy = mock.patch.object(
        batch_norm, "_by_moving_statistics", side_effect=batch_norm._by_moving_statistics
    )
    with using_kernels(layer), spy as kernel:
        y = layer(torch.full((4, 1), 20240100.0))
    assert kernel.called
    torch.testing.assert_close(y, torch.full((4, 1), 0.7))


def test_layer_normalization_of_large_values():
    x = (1e6 + torch.randn(4, 64)).requires_grad_()
    assert check(layers.LayerNormalization(), x)


# Layers that are not as Keras made them


def doubling(obj, name):
    """Give an object a method of its own, whose tensors are twice those of Keras's."""
    method = getattr(obj, name)

    def doubled(*args, **kwargs):
        return keras.tree.map_structure(lambda tensor: 2 * tensor, method(*args, **kwargs))

    vars(obj)[name] = doubled


def with_cell(layer, cell):
    layer.cell = cell


def double_output(module, args, result):
    return keras.tree.map_structure(lambda tensor: 2 * tensor, result)


CELL_CHANGES = {
    "forward hook": lambda layer: layer.cell.register_forward_hook(double_output),
    "pre-hook": lambda layer: layer.cell.register_forward_pre_hook(
        lambda _, args: (2 * args[0], args[1])
    ),
    "backward hook": lambda layer: layer.cell.register_full_backward_pre_hook(lambda *_: None),
    "call": lambda layer: doubling(layer.cell, "call"),
    "forward": lambda layer: doubling(layer.cell, "forward"),
    "subclass": lambda layer: with_cell(layer, type("Mine", (type(layer.cell),), {})(3)),
    "other cell": lambda layer: with_cell(layer, type(layer.cell)(3, dtype="mixed_bfloat16")),
    "regularizer": lambda layer: setattr(
        layer.cell, "activity_regularizer", keras.regularizers.L2()
    ),
    "new option": lambda layer: setattr(layer.cell, "option_of_a_newer_keras", True),
}


@pytest.mark.parametrize("cls", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("name", CELL_CHANGES)
@pytest.mark.filterwarnings("ignore:For backward hooks to be called")
def test_a_changed_cell_is_called(cls, name):
    layer = cls(3)
    CELL_CHANGES[name](layer)
    assert not check(layer, normal(3, 5, 2), mask=random_mask(3, 5), tolerance=0)


def test_a_global_hook_sees_the_cell():
    with torch.nn.modules.module.register_module_forward_hook(double_output):
        assert not check(layers.LSTM(3), normal(3, 5, 2), mask=random_mask(3, 5), tolerance=0)


#: A layer for each kernel, with the shapes of its arguments.
COVERED = {
    layers.Dense: (lambda: layers.Dense(2), [(3, 5, 2)]),
    layers.EinsumDense: (lambda: layers.EinsumDense("ab,bc->ac", 2), [(3, 2)]),
    layers.LSTM: (lambda: layers.LSTM(2), [(3, 5, 2)]),
    layers.GRU: (lambda: layers.GRU(2), [(3, 5, 2)]),
    layers.BatchNormalization: (layers.BatchNormalization, [(3, 5, 2)]),
    layers.LayerNormalization: (layers.LayerNormalization, [(3, 5, 4)]),
    layers.MultiHeadAttention: (lambda: layers.MultiHeadAttention(2, 4), [(3, 5, 2)] * 2),
    layers.Conv1D: (lambda: layers.Conv1D(2, 2), [(3, 5, 2)]),
    layers.Conv2D: (lambda: layers.Conv2D(2, 2), [(3, 4, 4, 2)]),
    layers.Conv3D: (lambda: layers.Conv3D(2, 2), [(1, 3, 3, 3, 2)]),
    layers.MaxPooling1D: (lambda: layers.MaxPooling1D(2), [(3, 4, 2)]),
    layers.MaxPooling2D: (lambda: layers.MaxPooling2D(2), [(3, 4, 4, 2)]),
    layers.AveragePooling1D: (lambda: layers.AveragePooling1D(2), [(3, 4, 2)]),
    layers.AveragePooling2D: (lambda: layers.AveragePooling2D(2), [(3, 4, 4, 2)]),
}


def onednn_for(cls):
    """Let the products use their kernel, but not those inside another layer."""
    return always_onednn() if cls in (layers.Dense, layers.EinsumDense) else nullcontext()


def covered(cls):
    make, shapes = COVERED[cls]
    return make(), [normal(*shape) for shape in shapes]


@pytest.mark.parametrize("cls", KERNELS)
def test_an_unknown_option_keeps_keras_code(cls):
    layer, inputs = covered(cls)
    with onednn_for(cls):
        assert check(layer, *inputs, tolerance=2e-4)
        layer.option_of_a_newer_keras = True
        assert not check(layer, *inputs, tolerance=0)


def test_an_unknown_call_argument_keeps_keras_code():
    # This is compiled in a module of Keras, as the method of a later release would be.
    source = "lambda self, inputs, training=None, mask=None, gain=2.0: inputs * self.gamma * gain"
    newer = eval(source, vars(sys.modules[layers.BatchNormalization.__module__]))
    with mock.patch.object(layers.BatchNormalization, "call", newer):
        assert not check(layers.BatchNormalization(), normal(3, 2), tolerance=0)
        assert not check(layers.BatchNormalization(), normal(3, 2), gain=3.0, tolerance=0)


@pytest.mark.parametrize(
    ("cls", "method"),
    [
        (layers.BatchNormalization, "_moments"),
        (layers.Conv2D, "convolution_op"),
        (layers.Conv1D, "_compute_causal_padding"),
    ],
)
def test_a_replaced_helper_method_keeps_keras_code(cls, method):
    layer, inputs = covered(cls)
    doubling(layer, method)
    assert not check(layer, *inputs, training=True, tolerance=0)


def test_a_batch_norm_with_other_axes_keeps_keras_code():
    layer = layers.BatchNormalization()
    layer.build((1, 5, 2))
    layer._reduction_axes = (1,)
    with using_kernels(layer):
        assert batch_norm.call(layer, normal(1, 5, 2), training=True) is NotImplemented


@pytest.mark.parametrize(("scale", "is_covered"), [(1.0, True), (np.float32(1), False)])
def test_attention_with_a_changed_scale(scale, is_covered):
    layer, inputs = covered(layers.MultiHeadAttention)
    layer._inverse_sqrt_key_dim = scale
    assert check(layer, *inputs) == is_covered


@pytest.mark.parametrize("cls", KERNELS)
def test_a_hook_on_the_layer_itself_runs_around_the_kernel(cls):
    layer, inputs = covered(cls)
    layer.register_forward_hook(double_output)
    with onednn_for(cls):
        assert check(layer, *inputs, tolerance=2e-4)


def test_a_quantized_layer_keeps_keras_code():
    layer = layers.Dense(4)
    layer.build((None, 2))
    layer.quantize("int8")
    x = normal(3, 2)
    with always_onednn(), mock.patch.object(dense, "_product") as product, using_kernels(layer):
        found = layer(x)
    assert not product.called
    torch.testing.assert_close(found, layer(x), rtol=0, atol=0)
