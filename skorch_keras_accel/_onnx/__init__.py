"""The parts of `to_onnx`. Importing any of them needs the extra `onnx`."""
