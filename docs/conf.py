"""Sphinx settings for `make docs`."""

from skorch_keras_accel import __version__

project, release = "skorch_keras_accel", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
strip_signature_backslash = True  # Else `module_` would lose its underscore.
napoleon_use_ivar = True
napoleon_use_rtype = False
