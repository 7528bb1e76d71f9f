"""Sphinx's settings. Build the manual with ``python run.py docs``."""

import gpytorch_baker

project = "gpytorch_baker"
author = copyright = "The gpytorch_baker contributors"
release = gpytorch_baker.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
html_theme = "furo"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
