"""The files that Keras saves beside a model's config and weights, such as a vocabulary."""

import tempfile
from pathlib import Path

import keras

from ..._compat import keras as keras_compat
from ..._keras.object_graph import own_attributes

#: The contents of one layer's files, by their relative paths.
Files = dict[str, bytes]
#: The files of each layer that has a `save_assets` method.
Assets = list[Files]


def read(model: keras.Layer) -> Assets:
    """Return the files that the model's layers would write to a `.keras` archive."""
    assets = []
    for layer in _layers_with_assets(model):
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            assets.append(_read_files(Path(folder)))
    return assets


def restore(model: keras.Layer, assets: Assets) -> None:
    """Load what `read` returned into the layers of a rebuilt model."""
    for layer, files in zip(_layers_with_assets(model), assets, strict=False):
        if files:
            with tempfile.TemporaryDirectory() as folder:
                _write_files(files, Path(folder))
                layer.load_assets(folder)


def _read_files(folder: Path) -> Files:
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ValueError(f"The stored model has an asset outside its folder: {name!r}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _layers_with_assets(model: keras.Layer) -> list[keras.Layer]:
    layers = list(keras_compat.all_layers(model))
    known_ids = {id(layer) for layer in layers}

    # A keras-hub task does not list its preprocessor among its layers, so attributes are searched
    # too. The loop also visits the layers that it appends.
    for layer in layers:
        attributes = own_attributes(layer)
        for name in sorted(attributes):
            value = attributes[name]
            if isinstance(value, keras.Layer) and id(value) not in known_ids:
                known_ids.add(id(value))
                layers.append(value)

    return [layer for layer in layers if hasattr(layer, "save_assets")]
