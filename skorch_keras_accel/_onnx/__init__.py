"""The parts of `to_onnx`. Importing any of them needs the extra `onnx`.

`steps` walks through an estimator and finds a converter for each step in the tables of `registry`.
A converter takes the fitted step and its input, a `data.Flow`. It adds nodes to a `graph.Graph`,
mostly by computing with `arithmetic.Numbers` as it would with NumPy. The converter of a net is in
`nets`, and leaves the model to `torch_export`. At the end, `check` runs the graph and compares it
with the estimator.
"""
