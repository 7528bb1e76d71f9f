"""Sphinx's settings. Build the manual with ``python run.py docs``."""

import shutil
from pathlib import Path

import gpytorch_baker

HERE = Path(__file__).parent  # Sphinx reads only this folder, so it gets a copy of the notebooks
shutil.rmtree(HERE / "tutorials", ignore_errors=True)
shutil.copytree(HERE.parent / "tutorials", HERE / "tutorials", ignore=shutil.ignore_patterns(".*"))

project = "gpytorch_baker"
author = copyright = "The gpytorch_baker contributors"
release = gpytorch_baker.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
nb_execution_mode = "off"  # the notebooks are stored with their outputs
html_theme = "furo"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
