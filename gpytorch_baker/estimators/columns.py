"""The one reader of the user's tables. It turns a frame or an array into float64 numbers, with NaN for the unknown.

A category becomes the index of its level, a date the seconds since 1970 (in UTC if it has a time zone), and a duration
its seconds.
"""

import datetime
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import is_into_dataframe
from sklearn.utils import check_array

from .._utils.checks import warn
from .arrays import as_weights

NUMBERS, DATES, ZONED_DATES, DURATIONS, CATEGORIES = (
    "numbers",
    "dates without a time zone",
    "dates with a time zone",
    "durations",
    "categories",
)
MAX_LEVELS = 12  # of more, only the common ones get an indicator, and a level that occurs once counts as unseen
MIN_LOOKALIKES = 0.9  # the share of a text column's distinct values that must look like numbers, or like dates
SECOND = np.timedelta64(1, "s")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_MONTH_NUMBER, _TIME = r"(0?[1-9]|1[0-2])", r"\d\d?:\d\d.*"
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
LIKE_A_DATE = re.compile(
    rf"([a-z]+,? )?(\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}[-/]{_MONTH_NUMBER}"
    rf"|{_MONTH_NUMBER}[-/]\d{{4}}|\d{{4}}[- ]?(q[1-4]|w\d\d)|(\d\d?[-. ]+)?{_MONTH}[- ]+(\d\d?,? )?\d\d?(\d\d)?)"
    rf"([ T,]+{_TIME})?|{_TIME}",
    re.IGNORECASE,
)
LIKE_A_NUMBER = re.compile(
    r"[-+\u2212(]?[$\u20ac\u00a3]? ?-?[.,]?\d+([\s.,']\d{3})*([.,]\d+)?(e[-+]?\d+)?[-)]?(\s?[%$\u20ac\u00a3])?"
)
LIKE_AN_AMOUNT = re.compile(r"-?\d.*[a-z].*", re.IGNORECASE)  # such as "12 kg", which may also be a label


class Column(NamedTuple):
    """What a column held in training.

    :param name: Its name in a frame, or its index in an array.
    :param kind: None if it held nothing to learn from.
    :param levels: Of categories, in the order of their indices.
    """

    name: Any
    kind: str | None
    levels: tuple[Any, ...] = ()

    @property
    def is_date(self) -> bool:
        return self.kind in (DATES, ZONED_DATES)


class _Values(NamedTuple):
    """One column as the user gave it.

    :param kind: None for text and other objects, which have yet to be looked at.
    :param values: float64 with NaN, or for categories and for objects, objects with None.
    """

    name: Any
    kind: str | None
    values: np.ndarray


def learn_columns(X: Any, sample_weight: Any = None) -> tuple[list[Column], np.ndarray]:
    """The columns of a training table, and its numbers, ``n x d``.

    >>> columns, numbers = learn_columns(np.array([["red", 1.5], ["blue", None], ["red", 3]], dtype=object))
    >>> columns[0].levels, numbers.tolist()
    (('blue', 'red'), [[1.0, 1.5], [0.0, nan], [1.0, 3.0]])
    """
    columns, numbers = [], []
    for given in _columns_of(X):
        name, kind, values = parsed = _parsed(given)
        if given.kind is None and kind != CATEGORIES and any(isinstance(value, str) for value in given.values):
            warn(f"Column {name!r} of X is text, and was read as {kind}. {_how_to_parse(kind != NUMBERS)}")
        levels = _levels(given, as_weights(sample_weight, len(values))) if kind == CATEGORIES else ()
        numbers.append(_numbers(parsed, Column(name, kind, levels)))
        columns.append(Column(name, None if np.isnan(numbers[-1]).all() else kind, levels))
    return columns, np.column_stack(numbers)


def _levels(given: _Values, weight: np.ndarray) -> tuple[Any, ...]:
    counts: dict[Any, float] = defaultdict(float)
    for value, count in zip(given.values, weight, strict=True):
        if value is not None and count:
            counts[value] += max(count, 1)
    is_varied_text = given.kind is None and len(counts) > MAX_LEVELS
    if is_varied_text and (shown := _lookalikes(LIKE_AN_AMOUNT, set(map(str, counts)))):
        warn(
            f"Column {given.name!r} of X is text that starts with numbers ({shown}), and was read as labels. Parse it "
            'with pd.to_numeric, without its unit, or with pd.to_timedelta. Or convert it with astype("category").'
        )
    return tuple(sorted((level for level in counts if counts[level] >= 2 or len(counts) <= MAX_LEVELS), key=str))


def read_columns(X: Any, columns: list[Column]) -> np.ndarray:
    """The numbers of a further table with these ``columns``."""
    return np.column_stack([_numbers(*pair) for pair in zip(_columns_of(X), columns, strict=True)])


def _numbers(given: _Values, column: Column) -> np.ndarray:
    if column.kind is None:
        return np.full(len(given.values), np.nan)
    if column.kind == CATEGORIES and given.kind in (None, CATEGORIES, NUMBERS):
        indices = {key(level): i for key in (_as_number, lambda x: x) for i, level in enumerate(column.levels)}
        values = given.values.tolist()
        return np.array([indices[v] if v in indices else indices.get(_as_number(v), np.nan) for v in values], float)
    _, kind, values = _parsed(given._replace(kind=None) if given.kind == CATEGORIES else given)
    # Zeros and gaps mean the same in any unit. MAPIE predicts a row of zeros to see whether an estimator is fitted.
    if kind != column.kind and (kind == CATEGORIES or np.nan_to_num(values).any()):
        raise ValueError(f"Column {column.name!r} of X held {column.kind} in fit, but now holds {kind}. Convert it.")
    if np.isinf(values).any():
        raise ValueError(f"Column {column.name!r} of X contains infinity. Clip it, or mark it as missing with NaN.")
    return values


def _as_number(label: Any) -> Any:
    """A label such as "01234" may come as a number from the next file, or a number as text."""
    with suppress(TypeError, ValueError):
        return float(label)
    return label


def _columns_of(X: Any) -> Iterator[_Values]:
    if is_into_dataframe(X):
        frame = nw.from_native(X, eager_only=True)
        check_array(np.empty(frame.shape, bool), input_name="X")  # it must have a row and a column
        yield from map(_of_series, frame.iter_columns())
        return
    array = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    is_masked = np.broadcast_to(np.ma.getmask(X), array.shape)
    yield from map(_of_array, range(array.shape[1]), array.T, is_masked.T)


def _of_series(series: Any) -> _Values:
    dtype, is_missing = series.dtype, series.is_null().to_numpy()
    if dtype.is_nested():
        raise TypeError(
            f"Column {series.name!r} of X holds a {dtype} in each row. Give each entry a column of its own."
        )
    if dtype == nw.Datetime and dtype.time_zone is not None:
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _of_series(instants)._replace(kind=ZONED_DATES)
    values = (series.cast(nw.Float64) if dtype.is_numeric() and not is_missing.any() else series).to_numpy()
    if dtype in (nw.Categorical, nw.Enum):
        return _of_array(series.name, values.astype(object), is_missing)._replace(kind=CATEGORIES)
    return _of_array(series.name, values, is_missing)


def _of_array(name: Any, values: np.ndarray, is_missing: np.ndarray) -> _Values:
    if values.dtype.kind in "Mm":
        is_date = values.dtype.kind == "M"
        seconds = (values.astype("datetime64[us]") - np.datetime64(0, "us") if is_date else values) / SECOND
        return _Values(name, DATES if is_date else DURATIONS, np.where(is_missing, np.nan, seconds))
    if values.dtype.kind in "biuf":
        return _Values(name, NUMBERS, np.where(is_missing, np.nan, values.astype(np.float64)))
    objects = np.where(is_missing, None, values.astype(object))  # type: ignore[call-overload]
    return _Values(name, None, np.frompyfunc(_simplified, 1, 1)(objects))


def _simplified(value: Any) -> Any:
    """Text is stripped, a period becomes its start, a time of day a duration, and whatever marks a gap None."""
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    is_there = (value == value) is True or (value == value) is np.True_  # not NaN, NaT or pandas' NA
    return getattr(value, "start_time", value) if is_there else None


def _parsed(given: _Values) -> _Values:
    """Objects as what they all are. No format is guessed: of text, only plain numbers and ISO 8601 dates are read."""
    name, kind, values = given
    if kind is not None:
        return given
    is_missing = np.equal(values, None)  # type: ignore[call-overload]
    present = values[~is_missing]
    if len(present) and all(isinstance(value, (datetime.timedelta, np.timedelta64)) for value in present):
        return _of_array(name, values.astype("timedelta64[us]"), is_missing)
    if len(present) and all(getattr(value, "tzinfo", None) and hasattr(value, "timestamp") for value in present):
        return _Values(name, ZONED_DATES, np.array([np.nan if v is None else v.timestamp() for v in values]))
    if len(present) and all(map(_is_plain_date, present)):
        with suppress(ValueError):  # such as a 13th month
            return _of_array(name, values.astype("datetime64[us]"), is_missing)
    try:
        return _Values(name, NUMBERS, np.where(is_missing, np.nan, values).astype(np.float64))
    except (TypeError, ValueError) as error:
        if not all(isinstance(value, Hashable) for value in present):
            fix = "Convert it to numbers, text, categories, dates or durations."
            raise TypeError(f"Column {name!r} of X cannot be read: {error}. {fix}") from error
    for pattern, kind in ((LIKE_A_DATE, "dates"), (LIKE_A_NUMBER, "numbers")):
        if shown := _lookalikes(pattern, set(map(str, present))):
            fix = _how_to_parse(kind == "dates")
            raise ValueError(f"Column {name!r} of X is text that looks like {kind} ({shown}). {fix}")
    return _Values(name, CATEGORIES, values)


def _is_plain_date(value: Any) -> bool:
    if isinstance(value, str):
        return ISO_DATE.fullmatch(value) is not None
    return isinstance(value, (datetime.date, np.datetime64)) and getattr(value, "tzinfo", None) is None


def _lookalikes(pattern: re.Pattern[str], texts: set[str]) -> str:
    """If nearly all ``texts`` match: the longest that does, and up to two that do not."""
    others = sorted(text for text in texts if not pattern.fullmatch(text))
    if len(others) > (1 - MIN_LOOKALIKES) * len(texts) + 1e-9:
        return ""
    return ", ".join(map(repr, [max(texts.difference(others), key=lambda text: (len(text), text)), *others[:2]]))


def _how_to_parse(is_date: bool) -> str:
    how = (
        "pd.to_datetime(column, format=...), or polars' str.to_datetime"
        if is_date
        else "pd.to_numeric, or give read_csv its decimal=, thousands= and na_values="
    )
    return f'Parse it with {how}. If its values are labels, convert it with astype("category").'
