"""The parts of `to_onnx`. Importing any of them needs the extra `onnx`.

`steps` walks through an estimator and finds a converter for each step in the tables of `supported`.
A converter takes the fitted step and its input, a `data.Flow`. It adds nodes to a `graph.Graph`,
mostly by computing with `arithmetic.Numbers` as it would with NumPy. torch exports the nets, in
`nets`. At the end, `check` runs the graph and compares it with the estimator.
"""
