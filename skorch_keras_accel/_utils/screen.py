"""Whether somebody is watching the output."""

import sys


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def has_screen() -> bool:
    """Tell whether `print` writes to a terminal or a notebook, and not to a file or a pipe."""
    return in_notebook() or getattr(sys.stdout, "isatty", bool)()
