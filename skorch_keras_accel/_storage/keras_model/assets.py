"""The files that Keras saves beside a model's config and weights, such as a vocabulary."""

import tempfile
from pathlib import Path

import keras

from ..._compat import keras as keras_compat
from ..._keras.object_graph import own_attributes

#: For each layer that has assets, the contents of its files by their names.
Assets = list[dict[str, bytes]]


def read(model: keras.Layer) -> Assets:
    found = []
    for layer in _layers_with_assets(model):
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
            found.append({path.relative_to(folder).as_posix(): path.read_bytes() for path in files})
    return found


def restore(model: keras.Layer, assets: Assets) -> None:
    for layer, files in zip(_layers_with_assets(model), assets, strict=False):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                path = Path(folder, name).resolve()
                if not path.is_relative_to(Path(folder).resolve()):
                    raise ValueError(f"The stored model has an asset outside its folder: {name!r}.")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            if files:
                layer.load_assets(folder)


def _layers_with_assets(model: keras.Layer) -> list[keras.Layer]:
    """Search the attributes too, since a keras-hub task does not list its preprocessor."""
    layers = list(keras_compat.all_layers(model))
    known = set(map(id, layers))
    for layer in layers:  # The list grows as hidden layers are found.
        attributes = own_attributes(layer)
        for name in sorted(attributes):
            value = attributes[name]
            if isinstance(value, keras.Layer) and id(value) not in known:
                known.add(id(value))
                layers.append(value)
    return [layer for layer in layers if hasattr(layer, "save_assets")]
