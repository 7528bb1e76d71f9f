"""Switches, in the manner of :mod:`gpytorch.settings`, and the category of this package's warnings."""

from ._utils.host import FeatureFlag


class BaKerWarning(UserWarning):
    """The code runs, but its result is probably not the one that was meant."""


class auto_redraw(FeatureFlag):
    """Whether a step of a :mod:`torch.optim` optimizer ends the current draw (default: on).

    While this is off no optimizer hook is registered, and only :func:`~gpytorch_baker.redraw` changes a draw.

    >>> with auto_redraw(False):
    ...     auto_redraw.on()
    False
    """

    _default = True
