"""What the model for tables knows about Keras's losses."""

import keras

#: Keras's short names for the losses below.
ALIASES = {
    "mse": "meansquarederror",
    "mae": "meanabsoluteerror",
    "msle": "meansquaredlogarithmicerror",
}
#: In another unit of the target, these losses change only by a factor and an added constant.
UNIT_FREE = ("meansquarederror", "meanabsoluteerror", "poisson")
#: The default losses of a classifier.
CROSSENTROPIES = ("binarycrossentropy", "categoricalcrossentropy", "sparsecategoricalcrossentropy")
#: These losses take the logarithm of the prediction. Below zero they have no gradient or no value.
LOGARITHMIC = ("poisson", "meansquaredlogarithmicerror")


def is_unit_free(loss: object) -> bool:
    """Tell whether a loss is known to have the same optimum in every unit of the target."""
    return _keras_name(loss) in UNIT_FREE


def is_mean_over_rows(loss: object) -> bool:
    """Tell whether a loss is known to be the mean of a value for each row."""
    is_summed = getattr(loss, "reduction", None) == "sum"
    return _keras_name(loss) in (*UNIT_FREE, *CROSSENTROPIES) and not is_summed


def is_logarithmic(loss: object) -> bool:
    """Tell whether a loss needs targets and predictions that are not negative."""
    is_subclass = isinstance(loss, keras.losses.Poisson | keras.losses.MeanSquaredLogarithmicError)
    return is_subclass or _keras_name(loss) in LOGARITHMIC


def _keras_name(loss: object) -> str | None:
    """Return one spelling for the name, function and class of a loss. A user's own has none."""
    if isinstance(loss, str):
        name = loss
    else:
        definition = type(loss) if isinstance(loss, keras.Loss) else loss
        if not getattr(definition, "__module__", "").startswith("keras."):
            return None
        name = getattr(definition, "__name__", "")

    name = name.lower().replace("_", "")
    return ALIASES.get(name, name)
