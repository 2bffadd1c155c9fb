"""What Keras's layers, optimizers and losses consist of, in the releases that we have read.

Each config key is stored in an attribute. So an object that has only the attributes listed here has
no option that is new to us, and no method of its own. Add a name only after reading what Keras does
with it, and after making each shortcut for that class either follow it or step aside.
"""

from typing import Any, NamedTuple

import keras
import torch
from keras import layers, optimizers
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.trainers.compile_utils import CompileLoss

from .keras import ATTENTION_METHOD

#: The methods of a model through which its loss is computed.
LOSS_METHODS = ("compute_loss", "_compute_loss", "_aggregate_additional_loss")


class Known(NamedTuple):
    """The attributes of a class's instances, and the arguments of the methods that we bypass."""

    attributes: frozenset[str]
    arguments: dict[str, list[str]]


# The attributes that the base classes of layers, optimizers and losses set, separated by spaces.
_LAYER = """
    _allow_non_tensor_positional_args _auto_config _auto_config_error_args _build_shapes_dict
    _call_context_args _call_has_context_arg _call_has_mask_arg _call_has_training_arg
    _call_signature _called _convert_input_args _dtype_policy _inbound_nodes _input_shape_arg
    _input_spec _is_quantized _layers _lock _loss_ids _losses _losses_override _metrics
    _non_trainable_variables _outbound_nodes _parent_path _path _remat_mode _seed_generators
    _supports_masking _torch_params _tracker _trainable _trainable_variables activity_regularizer
    autocast build built call_signature_parameters name quantization_config quantize supports_jit
"""
_OPTIMIZER = """
    _accumulated_gradients _exclude_from_weight_decay _exclude_from_weight_decay_cache
    _exclude_from_weight_decay_pattern _iterations _learning_rate _lock
    _model_variables_moving_average _tracker _trainable_variables _trainable_variables_indices
    _variables _weight_decay_by_var_key built clipnorm clipvalue ema_momentum
    ema_overwrite_frequency global_clipnorm gradient_accumulation_steps loss_scale_factor name
    use_ema weight_decay
"""
_LOSS = "_dtype _dtype_policy _initial_dtype name reduction"


def _names(*texts: str) -> frozenset[str]:
    return frozenset(" ".join(texts).split())


def _weights(*names: str) -> str:
    """Return the attributes that hold some weights and their usual three options."""
    suffixes = ("", "_initializer", "_regularizer", "_constraint")
    attributes = [name + suffix for name in names for suffix in suffixes]
    return " ".join(attributes)


def _layer(*attributes: str, call: str = "inputs", **other_methods: str) -> Known:
    """Describe a layer by its own attributes, and by the arguments of each named method."""
    methods = {"call": call, **other_methods}
    arguments = {method: names.split() for method, names in methods.items()}
    return Known(_names(_LAYER, *vars(torch.nn.Module()), *attributes), arguments)


def _optimizer(attributes: str) -> Known:
    arguments = {"update_step": ["gradient", "variable", "learning_rate"]}
    return Known(_names(_OPTIMIZER, attributes), arguments)


def instance_type(cls: Any) -> type:
    """Return the type of a Keras optimizer's instances, which on torch is a hidden subclass."""
    return type(cls.__new__(cls))


_LORA = "lora_alpha lora_enabled lora_rank"
# Keras 3.15 sets the two flags on each layer that it loads. Only a quantized layer reads them.
_AFFINE = f"""
    {_weights("kernel", "bias")} {_LORA} _kernel activation is_awq_calibrated is_gptq_calibrated
    lora_kernel_a lora_kernel_b
"""
_NORMALIZATION = f"{_weights('gamma', 'beta')} axis center epsilon scale"
_CELL = f"""
    {_weights("kernel", "bias")} _dropout_mask _recurrent_dropout_mask activation dropout
    implementation output_size recurrent_activation recurrent_constraint recurrent_dropout
    recurrent_initializer recurrent_kernel recurrent_regularizer seed seed_generator state_size
    units use_bias
"""
_RECURRENT = _layer(
    "_expected_batch_size cell go_backwards return_sequences return_state single_state state_size",
    "stateful states unroll use_cudnn zero_output_for_mask",
    call="sequences initial_state mask training",
    inner_loop="sequences initial_state mask training",
)
_CONVOLUTION = _layer(
    _AFFINE,
    "data_format dilation_rate filters groups kernel_size padding rank strides use_bias",
    convolution_op="inputs kernel",
)
_POOLING = _layer("data_format padding pool_mode pool_size strides")
_ATTENTION = _layer(
    "_activity_regularizer _attention_axes _bias_constraint _bias_initializer _bias_regularizer",
    "_combine_equation _dot_product_equation _dropout _dropout_layer _flash_attention _gate_dense",
    "_inverse_sqrt_key_dim _kernel_constraint _kernel_initializer _kernel_regularizer _key_dense",
    "_key_dim _num_heads _output_dense _output_shape _query_dense _sliding_window _softmax",
    "_use_bias _use_gate _value_dense _value_dim seed",
    call="query value key query_mask value_mask key_mask attention_mask return_attention_scores "
    "training use_causal_mask",
    **{
        ATTENTION_METHOD: "query key value attention_mask training return_attention_scores "
        "use_causal_mask"
    },
)
_ADAM = _optimizer("_momentums _velocities _velocity_hats amsgrad beta_1 beta_2 epsilon")
# Keras 3.15 repeats two of the options in attributes, which only its `get_config` reads.
_FUNCTION_LOSS = Known(
    _names(_LOSS, "_fn_kwargs fn from_logits ignore_class"), {"call": ["y_true", "y_pred"]}
)

#: What is known of each exact class. A subclass may do anything.
KNOWN: dict[type, Known] = {
    layers.Dense: _layer(_AFFINE, "kernel_shape units use_bias", call="inputs training"),
    layers.EinsumDense: _layer(
        _AFFINE,
        "bias_axes einsum_axes equation gptq_unpacked_column_size kernel_shape",
        "partial_output_shape",
        call="inputs training",
    ),
    layers.LSTM: _RECURRENT,
    layers.GRU: _RECURRENT,
    layers.LSTMCell: _layer(_CELL, "unit_forget_bias", call="inputs states training"),
    layers.GRUCell: _layer(_CELL, "reset_after", call="inputs states training"),
    layers.BatchNormalization: _layer(
        _NORMALIZATION,
        "_reduction_axes momentum moving_mean moving_mean_initializer moving_stddev",
        "moving_variance moving_variance_initializer renorm renorm_clipping renorm_mean",
        "renorm_momentum renorm_stddev synchronized",
        call="inputs training mask",
        _moments="inputs mask",
    ),
    layers.LayerNormalization: _layer(_NORMALIZATION, "rms_scaling"),
    layers.MultiHeadAttention: _ATTENTION,
    layers.Conv1D: _CONVOLUTION,
    layers.Conv2D: _CONVOLUTION,
    layers.Conv3D: _CONVOLUTION,
    layers.MaxPooling1D: _POOLING,
    layers.MaxPooling2D: _POOLING,
    layers.AveragePooling1D: _POOLING,
    layers.AveragePooling2D: _POOLING,
    layers.InputLayer: _layer("_batch_shape _dtype _input_tensor optional ragged sparse", call=""),
    layers.Embedding: _layer(
        _weights("embeddings"),
        _LORA,
        "_embeddings input_dim lora_embeddings_a lora_embeddings_b mask_zero output_dim",
    ),
    layers.Flatten: _layer("_channels_first data_format"),
    layers.Reshape: _layer("_resolved_target_shape target_shape"),
    layers.Add: _layer("_reshape_required"),
    layers.Concatenate: _layer("_reshape_required axis"),
    layers.Activation: _layer("activation"),
    layers.ReLU: _layer("max_value negative_slope threshold"),
    layers.LeakyReLU: _layer("negative_slope"),
    layers.PReLU: _layer(_weights("alpha"), "shared_axes"),
    layers.ELU: _layer("alpha"),
    layers.Softmax: _layer("axis", call="inputs mask"),
    layers.Dropout: _layer("noise_shape rate seed seed_generator", call="inputs training"),
    layers.GaussianNoise: _layer("seed seed_generator stddev", call="inputs training"),
    instance_type(optimizers.Adam): _ADAM,
    instance_type(optimizers.AdamW): _ADAM,
    instance_type(optimizers.SGD): _optimizer("momentum momentums nesterov"),
    instance_type(optimizers.RMSprop): _optimizer(
        "_average_gradients _momentums _velocities centered epsilon momentum rho"
    ),
    keras.losses.SparseCategoricalCrossentropy: _FUNCTION_LOSS,
    LossFunctionWrapper: _FUNCTION_LOSS,
    CompileLoss: Known(
        _names(
            _LOSS,
            "_flat_losses _metrics _tracker _user_loss _user_loss_weights _y_pred_build_structure",
            "_y_true_build_structure built output_names",
        ),
        {"call": ["y_true", "y_pred", "sample_weight"]},
    ),
}


def reduction_axes(layer: layers.BatchNormalization) -> list[int]:
    """Return the axes over which a batch norm takes its statistics."""
    return list(layer._reduction_axes)


class AttentionSettings(NamedTuple):
    """What `MultiHeadAttention` reads as it goes from the projected heads to their outputs."""

    scale: object
    n_axes: int
    demands_flash: bool


def attention_settings(layer: layers.MultiHeadAttention) -> AttentionSettings:
    return AttentionSettings(
        scale=layer._inverse_sqrt_key_dim,
        n_axes=len(layer._attention_axes),
        demands_flash=bool(layer._flash_attention),
    )


def compiled_loss(model: keras.Model) -> keras.Loss:
    """Return the object that applies, weighs and adds up the losses that `compile` was given."""
    return model._compile_loss


def only_loss(compiled: CompileLoss) -> keras.Loss | None:
    """Return the single loss in a built `compiled_loss`; None if it is weighted or not alone."""
    first, *others = compiled._flat_losses
    return None if others or first.loss_weights is not None else first.loss


def loss_function(loss: LossFunctionWrapper) -> tuple[object, dict[str, Any]]:
    """Return the function that a loss calls, and the options that it passes."""
    return loss.fn, loss._fn_kwargs
