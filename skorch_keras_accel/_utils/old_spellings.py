"""The spellings of Keras, SciKeras and `keras.wrappers`, each with advice on what to write here.

These are messages, not aliases: the code that meets an old spelling raises an error with its
advice. docs/migrating.md teaches the same.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

# Parameters of a net, and arguments of `fit`


class Renamed(NamedTuple):
    """The parameter that has taken the place of an old one, and what else differs."""

    name: str
    remark: str = ""


#: The old names that a parameter of the net stands for.
RENAMED = {
    "model": Renamed("module"),
    "build_fn": Renamed("module"),
    "loss": Renamed("criterion"),
    "epochs": Renamed("max_epochs"),
    "learning_rate": Renamed("lr"),
    "shuffle": Renamed("iterator_train__shuffle"),
    "validation_batch_size": Renamed("iterator_valid__batch_size"),
    "validation_split": Renamed(
        "train_split",
        "It holds out that share of the rows at random, and None holds out none. To validate on "
        "the last rows as Keras does, pass those to fit as X_val and y_val.",
    ),
    "run_eagerly": Renamed("engine", "engine='eager' stands for run_eagerly=True."),
    "jit_compile": Renamed("compile", "compile=True applies torch.compile."),
}

_IN_BUILD_FUNCTION = "Pass it to model.compile in the build function."
#: The old names that no parameter stands for. A net that has a parameter of that name uses it.
REPLACED = {
    "validation_data": "Use X_val and y_val of fit: validation_data=(a, b) is X_val=a, y_val=b.",
    "validation_steps": "Remove it, and pass fit an X_val that has just the rows to validate on.",
    "validation_freq": "Remove it: the net validates after every epoch.",
    "initial_epoch": "Remove it: partial_fit goes on after the last epoch, for max_epochs more.",
    "sample_weight": "Pass sample_weight to fit.",
    "class_weight": "Only a classifier has class_weight. Pass sample_weight to fit.",
    "loss_weights": _IN_BUILD_FUNCTION,
    "weighted_metrics": _IN_BUILD_FUNCTION,
    "steps_per_execution": "Remove it: the net runs many steps at once wherever it can.",
    "auto_scale_loss": "Remove it: the net scales the loss whenever it trains in float16.",
}

#: The arguments of Keras's `fit` that are not arguments of ours.
KERAS_FIT_ARGUMENTS = (
    "batch_size",
    "callbacks",
    "class_weight",
    "initial_epoch",
    "shuffle",
    "steps_per_epoch",
    "validation_batch_size",
    "validation_data",
    "validation_freq",
    "validation_split",
    "validation_steps",
    "verbose",
)
#: SciKeras routes `compile__x` to Keras's `compile`, and the net routes it to `torch.compile`.
KERAS_COMPILE_ARGUMENTS = (
    "auto_scale_loss",
    "jit_compile",
    "loss",
    "loss_weights",
    "metrics",
    "optimizer",
    "run_eagerly",
    "steps_per_execution",
    "weighted_metrics",
)
#: The beginnings of routed parameters for which another prefix is not enough.
ROUTES = {
    "fit__callbacks__": "Write callbacks__<name>__<argument>, with callbacks=[(name, callback)].",
    "metrics__": "Give metrics an instance that has its options, as in AUC(curve='PR').",
    "optimizer__learning_rate__": "Give lr an instance of the schedule that has its options.",
    "score__": "score has no options. Give scikit-learn a scorer from make_scorer.",
}
_OPTIONS_OF_ONE_LOSS = "Give criterion instances of the losses that have their options."

# Arguments of `predict`, `predict_proba`, `transform` and `evaluate`

PREDICT_ARGUMENTS = {
    "x": "Call it X.",
    "verbose": "Remove it: only fit prints its progress.",
    "batch_size": "Set the net's parameter iterator_valid__batch_size.",
    "steps": "Remove it, and pass just the rows that you want.",
    "callbacks": "Remove it: callbacks run only in fit.",
    "return_dict": "Remove it.",
}
#: Unpacking that dict as Keras's list would give its keys.
RESULT_OF_EVALUATE = "evaluate always returns a dict, such as {'loss': 0.3, 'accuracy': 0.9}."

# Arguments of a build function

BUILDER_ARGUMENTS = {
    "meta": (
        "In place of SciKeras's meta, take the sizes as arguments: input_shape for "
        "meta['X_shape_'][1:], n_features_in for meta['n_features_in_'], n_classes for "
        "meta['n_classes_'], and in a regressor n_outputs for meta['n_outputs_']."
    ),
    "compile_kwargs": (
        "Remove SciKeras's compile_kwargs, and whatever model.compile takes from it. The net "
        "applies its own criterion, optimizer and metrics, also to a model that is not compiled."
    ),
    "params": (
        "In place of SciKeras's params, take each value as an argument, and set it as "
        "module__<argument>. If params is an argument of your own, set module__params."
    ),
    "X": "In place of the X of keras.wrappers, take input_shape, which is X.shape[1:].",
    "y": "In place of the y of keras.wrappers, take n_outputs, which is y.shape[1].",
}

# Attributes

_COLUMNS = "history[:, 'train_loss'] has a value per epoch, and history[-1] is the last epoch."
HISTORY_ATTRIBUTES = {
    **dict.fromkeys(("keys", "values", "items", "get"), _COLUMNS),
    "history": f"Read the history itself: {_COLUMNS}",
    "epoch": "Use history[:, 'epoch'], which counts from 1.",
}

_OF_KERAS_MODEL = (
    "count_params",
    "get_layer",
    "get_weights",
    "layers",
    "load_weights",
    "save",
    "save_weights",
    "set_weights",
    "summary",
    "weights",
)
NET_ATTRIBUTES = {
    "model_": "The fitted Keras model is module_.",
    "model": "The parameter is module, and the fitted Keras model is module_.",
    "epochs": "The parameter is max_epochs.",
    "epoch": HISTORY_ATTRIBUTES["epoch"],
    "current_epoch": "Use len(net.history).",
    "n_classes_": "Use len(net.classes_) of a fitted classifier.",
    "target_encoder_": "A fitted classifier has its labels in classes_, in the model's order.",
    "decision_function": "Use predict_proba, or forward for the model's raw output.",
    **{name: f"Use module_.{name} of the fitted net." for name in _OF_KERAS_MODEL},
}

#: What a subclass defines for SciKeras to call, with the kind of attribute that it is there.
SUBCLASS_HOOKS = {
    "feature_encoder": (property, "Put the encoder before the net in a Pipeline."),
    "target_encoder": (
        property,
        "A classifier encodes its labels itself, TransformedTargetRegressor transforms a "
        "regressor's y, and KerasNet takes a dict of arrays for several outputs.",
    ),
}
BUILD_METHOD = "_keras_build_fn"
INSTEAD_OF_BUILD_METHOD = (
    f"Make {BUILD_METHOD} a function, and pass it to the base class as module. Pass its settings "
    "as module__<argument>, epochs as max_epochs and loss as criterion: attributes of the old "
    "names have no effect."
)


def for_parameter(name: str, value: object, net_params: Collection[str]) -> str | None:
    """Return the advice for a parameter, or None if its name is no old spelling.

    `net_params` are the names that the net does take.
    """
    if name == "model_kwargs":
        return _for_model_kwargs(value)
    if name == "fit_kwargs":
        return _for_fit_kwargs(value, net_params)
    if "__" in name:
        return _for_routed_parameter(name, net_params)
    if name in RENAMED:
        return did_you_mean(*RENAMED[name])
    return REPLACED.get(name)


def for_fit_argument(name: str, net_params: Collection[str]) -> str | None:
    """Return the advice for an argument of Keras's `fit`, or None if there is none."""
    if name in net_params:
        return f"Use the parameter {name} of the net."
    if name in RENAMED:
        new = RENAMED[name]
        return f"Use the parameter {new.name} of the net. {new.remark}".rstrip()
    return REPLACED.get(name)


def for_callbacks(callbacks: object) -> str:
    """Return the list to write for SciKeras's dict of callbacks, or for a single callback."""
    if not isinstance(callbacks, Mapping):
        return f"Write callbacks=[{_as_instance(callbacks)}]."
    pairs = [f"({name!r}, {_as_instance(callback)})" for name, callback in callbacks.items()]
    return (
        f"Write callbacks=[{', '.join(pairs)}]. A parameter callbacks__<name>__<argument> then "
        "changes an argument of that callback."
    )


def history_key(name: str, keys: Collection[str]) -> str | None:
    """Return the key of a history that Keras's name for a score stands for, if there is one."""
    prefix = "valid_" if name.startswith("val_") else "train_"
    metric = name.removeprefix("val_")
    candidates = [name, prefix + metric]
    if metric in ("acc", "accuracy"):
        candidates += [prefix + "accuracy", prefix + "acc"]
    return next((key for key in candidates if key in keys), None)


def for_history_lookup(name: object, keys: Collection[str]) -> str:
    """Return the advice for `history[name]`, given the names of the scores that it has."""
    if not isinstance(name, str):
        return _COLUMNS
    key = history_key(name, keys)
    if key is not None:
        return f"Use history[:, {key!r}]."

    advice = f"Use history[:, key] with one of {sorted(keys)}."
    if name.startswith("val") and "valid_loss" not in keys:
        return f"{advice} For validation scores, set train_split or pass X_val to fit."
    return f"{advice} For further scores, set metrics."


def _for_routed_parameter(name: str, net_params: Collection[str]) -> str | None:
    for start, advice in ROUTES.items():
        if name.startswith(start):
            return advice

    prefix, _, rest = name.partition("__")
    argument = rest.partition("__")[0]
    if prefix == "model":
        return did_you_mean(f"module__{rest}")
    if prefix == "loss":
        return _OPTIONS_OF_ONE_LOSS if "__" in rest else did_you_mean(f"criterion__{rest}")
    if prefix == "predict":
        return PREDICT_ARGUMENTS.get(argument)

    is_for_fit = prefix == "fit" and argument in (*KERAS_FIT_ARGUMENTS, "epochs", "sample_weight")
    is_for_compile = prefix == "compile" and argument in KERAS_COMPILE_ARGUMENTS
    if is_for_fit or is_for_compile:
        if rest in net_params:
            return did_you_mean(rest)
        return for_parameter(rest, None, net_params) or did_you_mean(rest)
    return None


def _for_model_kwargs(value: object) -> str:
    names: Iterable[str] = value if isinstance(value, Mapping) and value else ["<argument>"]
    routed = ", ".join(f"module__{name}" for name in names)
    return f"Set each argument of the build function as a parameter of its own: {routed}."


def _for_fit_kwargs(value: object, net_params: Collection[str]) -> str:
    lines = ["Set each entry as a parameter of its own, such as max_epochs for epochs."]
    for name in value if isinstance(value, Mapping) else ():
        advice = for_fit_argument(name, net_params) or "Pass it to fit."
        lines.append(f"  {name}: {advice}")
    return "\n".join(lines)


def did_you_mean(name: str, remark: str = "") -> str:
    return f"Did you mean {name!r}? {remark}".rstrip()


def _as_instance(callback: object) -> str:
    cls = callback if isinstance(callback, type) else type(callback)
    return f"{cls.__name__}(...)" if hasattr(cls, "on_epoch_end") else "..."
