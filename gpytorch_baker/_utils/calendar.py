"""The calendar, in arithmetic that a graph can hold. Times are float64 seconds since 1970."""

from torch import Tensor

DAY = 86_400
WEEK, YEAR = 7 * DAY, 365.2425 * DAY
MONTH = YEAR / 12
PERIODS = {"day": DAY, "week": WEEK, "year": YEAR}
MARCH_OF_YEAR_ZERO = -719_468  # in days. In years that begin in March, the leap day comes last


def month_and_day(seconds: Tensor) -> tuple[Tensor, Tensor]:
    """The months since January 1970, and the day of the month from 0.

    >>> import torch
    >>> month_and_day(torch.tensor(365.0 * DAY + 40 * DAY).double())
    (tensor(13., dtype=torch.float64), tensor(9., dtype=torch.float64))
    """
    days, years = ((seconds + 0.5) / DAY).floor() - MARCH_OF_YEAR_ZERO, 0
    for length, count, most in ((146_097, 400, None), (36_524, 100, 3), (1461, 4, None), (365, 1, 3)):
        whole = (days / length).floor()
        whole = whole if most is None else whole.clamp_max(most)  # the last of them has a leap day more
        days, years = days - whole * length, years + whole * count  # type: ignore[assignment]
    month = ((5 * days + 2) / 153).floor()
    return 12 * (years - 1970) + month + 2, days - ((153 * month + 2) / 5).floor()
