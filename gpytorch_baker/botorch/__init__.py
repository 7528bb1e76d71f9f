"""Surrogates for BoTorch. This needs the ``botorch`` extra, and importing BoTorch changes GPyTorch's settings.

Importing it also lets BoTorch's ``draw_matheron_paths`` take these models, and any GP with this package's kernels.
"""

from .._utils.checks import check_extra

check_extra("botorch", "botorch")

from . import paths  # noqa: E402, F401
from .cross_validation import loo_cv  # noqa: E402
from .fit import fit_over_draws  # noqa: E402
from .models import DKLBNGP, BaKerGP  # noqa: E402

__all__ = ["DKLBNGP", "BaKerGP", "fit_over_draws", "loo_cv"]
