"""Adaptations: LoRA and quantization, which change the variables of a layer that is already built.

A layer's own config records both. But the config of a layer that makes its sublayers itself, as
attention does, has no configs of those. So they are adapted again after each build.
"""

from typing import Any

import keras

from ..._compat import keras_adapters
from ..._keras.layer_lists import layers_without_inputs
from ..._keras.object_graph import is_from_keras

#: "position" is that of a layer in `layers_without_inputs`. "lora_rank" is None without LoRA, and
#: otherwise comes with "lora_alpha". "policy" is None unless the layer is quantized, and otherwise
#: comes with "quantization_config". These two are Keras configs.
Adaptation = dict[str, Any]


def describe(model: keras.Layer) -> list[Adaptation]:
    """Return an adaptation for each layer that has LoRA enabled or is quantized."""
    described = []
    for position, layer in enumerate(layers_without_inputs(model)):
        adaptation: Adaptation = {"position": position, "lora_rank": None, "policy": None}
        if _has_lora(layer):
            adaptation["lora_rank"] = layer.lora_rank
            adaptation["lora_alpha"] = float(layer.lora_alpha)
        if keras_adapters.is_quantized(layer):
            adaptation["policy"] = keras.dtype_policies.serialize(keras_adapters.own_policy(layer))
            config = getattr(layer, "quantization_config", None)
            adaptation["quantization_config"] = keras.saving.serialize_keras_object(config)

        if adaptation["lora_rank"] is not None or adaptation["policy"] is not None:
            described.append(adaptation)
    return described


def apply(model: keras.Layer, adaptations: list[Adaptation]) -> list[Adaptation]:
    """Give a newly built model the variables that it lacks. Return the adaptations that it needed.

    The values of the variables are left to the caller.
    """
    layers = layers_without_inputs(model)
    needed = []
    for adaptation in adaptations:
        if adaptation["position"] >= len(layers):
            raise ValueError("the rebuilt model has fewer layers")
        if _adapt(layers[adaptation["position"]], adaptation):
            needed.append(adaptation)

    if needed:
        keras_adapters.forget_replaced_weights(model)
    return needed


def _adapt(layer: keras.Layer, adaptation: Adaptation) -> bool:
    """Adapt one layer, and tell whether that was needed."""
    lacks_quantization = adaptation["policy"] is not None and not keras_adapters.is_quantized(layer)
    if lacks_quantization:
        policy = keras.dtype_policies.deserialize(adaptation["policy"])
        config = keras.saving.deserialize_keras_object(adaptation["quantization_config"])
        keras_adapters.rebuild_quantized(layer, policy, config)

    lacks_lora = adaptation["lora_rank"] is not None and not _has_lora(layer)
    if lacks_lora:
        layer.enable_lora(adaptation["lora_rank"])
    # The stored adapters give other outputs with any other scale.
    if adaptation["lora_rank"] is not None and layer.lora_alpha != adaptation["lora_alpha"]:
        layer.lora_alpha = adaptation["lora_alpha"]
    return lacks_quantization or lacks_lora


def _has_lora(layer: keras.Layer) -> bool:
    """Tell whether Keras's own LoRA is on. A class of the user's may have another by that name."""
    if not getattr(layer, "lora_enabled", False):
        return False
    return is_from_keras(getattr(type(layer), "enable_lora", None))
