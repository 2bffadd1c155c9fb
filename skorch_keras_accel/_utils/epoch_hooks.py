"""Tells, without importing Keras, whether a dataset may change itself between epochs."""


def has_epoch_hooks(dataset: object) -> bool:
    """Tell whether a dataset is a Keras `PyDataset` that overrides a hook of an epoch."""
    for cls in type(dataset).__mro__:
        if cls.__name__ == "PyDataset" and cls.__module__.startswith("keras."):
            return any(
                getattr(type(dataset), hook) is not getattr(cls, hook)
                for hook in ("on_epoch_begin", "on_epoch_end")
            )
    return False
