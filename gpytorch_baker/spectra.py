r"""The spectra of classic kernels, each written as a Normal frequency times a fixed radial scale.

=============  ==========================================  =================  ==================
Name           Kernel                                      Frequencies        One scale for each
=============  ==========================================  =================  ==================
``rbf``        :math:`\exp(-\|x\|^2 / 2)`                  Normal
``laplacian``  :math:`\exp(-\|x\|_1)`                      Cauchy             coordinate
``cauchy``     :math:`\prod_i 1 / (1 + x_i^2)`             Laplace            coordinate
``matern12``   Matern with :math:`\nu = 1/2`, and so on    Student's t        frequency
=============  ==========================================  =================  ==================

Given its scale a frequency is Normal, so the KL has one closed form for all spectra, and the pathwise gradient has a
finite variance. (That of a Cauchy frequency has no mean.) The copula couples the Normal parts. The paper's Table 2
leaves the Cauchy kernel unnormalized.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ._utils.checks import check_option


class Spectrum(NamedTuple):
    """:param quantile: The quantile function of the radial scale."""

    quantile: Callable[[np.ndarray], np.ndarray]
    per_coordinate: bool


def _student(degrees: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda p: np.sqrt(degrees / stats.chi2.isf(p, degrees))


SPECTRA = {
    "rbf": Spectrum(np.ones_like, False),
    "laplacian": Spectrum(_student(1), True),
    "cauchy": Spectrum(lambda p: np.sqrt(-2 * np.log1p(-p)), True),
    "matern12": Spectrum(_student(1), False),
    "matern32": Spectrum(_student(3), False),
    "matern52": Spectrum(_student(5), False),
}


def spectrum_pair(spectrum: Any) -> tuple[str, str]:
    """The spectra of the two marginals, from one name or two."""
    first, second = spectrum if isinstance(spectrum, (tuple, list)) and len(spectrum) == 2 else (spectrum, spectrum)
    return check_option("spectrum", first, SPECTRA), check_option("spectrum", second, SPECTRA)


def radial_scales(name: str, shape: Sequence[int]) -> Tensor:
    """Scales for ``shape[0]`` frequencies: evenly spaced quantiles in random order, broadcast to ``shape``.

    >>> radial_scales("matern52", (3, 1)).flatten().sort().values
    tensor([0.7998, 1.0719, 1.5384])
    """
    spectrum, count = SPECTRA[name], shape[0]
    scales = torch.tensor(spectrum.quantile((np.arange(count) + 0.5) / count), dtype=torch.get_default_dtype())
    order = torch.rand(*shape) if spectrum.per_coordinate else torch.rand(count, *[1] * (len(shape) - 1))
    return scales[order.argsort(0)].expand(*shape)
