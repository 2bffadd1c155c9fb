"""Callbacks for nets. Those of skorch and Keras work as they are, in one list."""

__all__: list[str] = []
