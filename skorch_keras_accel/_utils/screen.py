"""Whether somebody is watching the output."""

import sys


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def has_screen(stream: object = None) -> bool:
    """Tell whether a stream, or else `print`, writes to a terminal or a notebook."""
    return in_notebook() or getattr(stream or sys.stdout, "isatty", bool)()
