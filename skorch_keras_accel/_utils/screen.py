"""Whether somebody is watching the output."""

import sys


def in_notebook() -> bool:
    """Tell whether this process is the kernel of a Jupyter notebook."""
    if "IPython" not in sys.modules:
        return False
    shell = sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


def has_screen(stream: object = None) -> bool:
    """Tell whether a stream, by default `sys.stdout`, writes to a terminal or a notebook."""
    if in_notebook():
        return True
    isatty = getattr(stream or sys.stdout, "isatty", None)
    return isatty is not None and isatty()
