"""Uses of other libraries' private API, each with a test of what it assumes.

A module is named after its library, and a large library has further ones by topic. Those for torch
and accelerate import no Keras, so that the mixin can use them.

ATen operators whose names start with an underscore are not here. They are the vocabulary of a
recorded graph, so `_tracing/` names them where it reads or rewrites one.
"""
