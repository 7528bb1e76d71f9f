"""Switches, in the manner of :mod:`gpytorch.settings`, and the category of this package's warnings."""

from ._utils.host import FeatureFlag, ValueSetting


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


class max_frozen_bytes(ValueSetting):
    """The most memory that :func:`~gpytorch_baker.freeze` keeps in the factorizations of its draws (default: 2 GB).

    Beyond that it keeps none. Each prediction then factorizes one draw at a time, which is slower.

    >>> with max_frozen_bytes(8e9):
    ...     max_frozen_bytes.value()
    8000000000.0
    """

    _global_value = 2e9
