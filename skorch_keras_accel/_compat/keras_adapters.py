"""Private API of Keras for layers that have LoRA enabled, or are quantized."""

import keras

from .keras import all_layers


def base_weight(layer: keras.Layer) -> keras.Variable:
    """Return a layer's kernel or embeddings as they are stored, without what LoRA adds to them."""
    if isinstance(layer, keras.layers.Embedding):
        return layer._embeddings
    return layer._kernel


def without_forward(layer: keras.Layer) -> keras.Layer:
    """Return a layer, or a shallow copy of it that lacks the instance's own `forward` method."""
    if "forward" not in vars(layer):
        return layer
    view = object.__new__(type(layer))
    vars(view).update(vars(layer))
    del vars(view)["forward"]
    return view


def is_quantized(layer: keras.Layer) -> bool:
    """Tell whether a layer has quantized weights. A container may have such a policy, but none."""
    return getattr(layer, "_is_quantized", False)


def own_policy(layer: keras.Layer) -> keras.DTypePolicy:
    """Return a layer's dtype policy, also if it shares a map of policies with other layers."""
    policy = layer._dtype_policy
    if isinstance(policy, keras.dtype_policies.DTypePolicyMap):
        return policy[layer.path]
    return policy


def rebuild_quantized(layer: keras.Layer, policy: keras.DTypePolicy, config: object) -> None:
    """Replace the weights of a built layer by new ones, in the form that a quantized policy has.

    `layer.quantize` would convert the present values, and run the garbage collector as well.
    """
    for variable in [*layer._trainable_variables, *layer._non_trainable_variables]:
        layer._untrack_variable(variable)
    layer._tracker.unlock()
    layer.built = False
    layer.lora_enabled = False  # `build` enables it again if the layer has a `lora_rank`.
    layer.quantization_config = config
    layer._dtype_policy = policy
    layer.build(**(layer._build_shapes_dict or {}))


def forget_replaced_weights(model: keras.Layer) -> None:
    """Renew each layer's list of torch parameters, which keeps its sublayers' former ones alive."""
    for layer in all_layers(model):
        if hasattr(layer, "_torch_params"):
            layer._track_variables()
