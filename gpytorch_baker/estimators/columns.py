"""The one reader of the user's tables. It turns a frame or an array into float64 numbers, with NaN for the unknown.

A category becomes the index of its level, a date the seconds since 1970 (in UTC if it has a time zone), and a duration
its seconds.
"""

import datetime
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import is_into_dataframe
from sklearn.utils import check_array

from .._utils.checks import warn
from .arrays import as_weights, is_gap
from .dates import Clock
from .labels import indices_of

NUMBERS, DURATIONS, CATEGORIES = "numbers", "durations", "categories"
DATES, ZONED_DATES = "dates without a time zone", "dates with a time zone"
MAX_LEVELS = 12  # of more, only the common ones get an indicator, and most rows must share theirs with another
MIN_LOOKALIKES = 0.9  # the share of a text column's values, or distinct values, that must look like numbers or dates
SECOND = np.timedelta64(1, "s")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_MONTH_NUMBER, _TIME = r"(0?[1-9]|1[0-2])", r"\d\d?:\d\d.*"
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
LIKE_A_DATE = re.compile(
    rf"([a-z]+,? )?(\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}[-/]{_MONTH_NUMBER}"
    rf"|{_MONTH_NUMBER}[-/]\d{{4}}|\d{{4}}[- ]?(q[1-4]|[mw]\d\d?|{_MONTH}([- ]\d\d?)?)"
    rf"|(\d\d?[-. ]+)?{_MONTH}[- ]+(\d\d?,? )?\d\d?(\d\d)?)"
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
    :param clock: The time zone of dates.
    """

    name: Any
    kind: str | None
    levels: tuple[Any, ...] = ()
    clock: Clock | None = None

    @property
    def is_date(self) -> bool:
        return self.kind in (DATES, ZONED_DATES)


class _Values(NamedTuple):
    """One column as the user gave it.

    :param kind: None for text and other objects, which have yet to be looked at.
    :param values: float64 with NaN, or for categories and for objects, objects with None.
    :param exact: Integers or dates as they came, since float64 would merge long ones.
    """

    name: Any
    kind: str | None
    values: np.ndarray
    exact: np.ndarray | None = None
    zone: datetime.tzinfo | None = None


def learn_columns(X: Any, sample_weight: Any = None) -> tuple[list[Column], np.ndarray]:
    """The columns of a training table, and its numbers, ``n x d``.

    >>> columns, numbers = learn_columns(np.array([["red", 1.5], ["blue", None], ["red", 3]], dtype=object))
    >>> columns[0].levels, numbers.tolist()
    (('blue', 'red'), [[1.0, 1.5], [0.0, nan], [1.0, 3.0]])
    """
    columns, numbers = [], []
    for given in _columns_of(X):
        name, kind, values, _, zone = parsed = _parsed(given)
        if given.kind is None and kind != CATEGORIES and any(isinstance(value, str) for value in given.values):
            warn(f"Column {name!r} of X is text, and was read as {kind}. {_how_to_parse(kind != NUMBERS)}")
        levels = _levels(given, as_weights(sample_weight, len(values))) if kind == CATEGORIES else ()
        numbers.append(_numbers(parsed, Column(name, kind, levels), None, is_first=True))
        clock = None if zone is None else Clock.of(zone)
        columns.append(Column(name, None if np.isnan(numbers[-1]).all() else kind, levels, clock))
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
    repeated = {level: count for level, count in counts.items() if count >= 2}
    is_identifier = len(counts) > MAX_LEVELS and 2 * sum(repeated.values()) < sum(counts.values())
    return tuple(sorted(repeated if is_identifier else counts, key=str))


def read_columns(X: Any, columns: list[Column], new_levels: dict[int, dict[Any, int]] | None = None) -> np.ndarray:
    """The numbers of a further table with these ``columns``.

    :param new_levels: Gets the labels that a column has not seen, by its index. They are then numbered on from its
        levels, and otherwise NaN.
    """
    numbers = []
    for j, (given, column) in enumerate(zip(_columns_of(X), columns, strict=True)):
        if isinstance(given.name, str) and isinstance(column.name, str) and given.name != column.name:
            raise ValueError(f"X has the column {given.name!r} where fit had {column.name!r}. Use the same order.")
        numbers.append(_numbers(given, column, None if new_levels is None else new_levels.setdefault(j, {})))
    return np.column_stack(numbers)


def _numbers(given: _Values, column: Column, new: dict[Any, int] | None, is_first: bool = False) -> np.ndarray:
    if column.kind is None:
        return np.full(len(given.values), np.nan)
    has_dates = any(isinstance(level, (datetime.date, np.datetime64)) for level in column.levels[:1])
    if column.kind == CATEGORIES and (given.kind in (None, CATEGORIES, NUMBERS) or (given.kind == DATES and has_dates)):
        labels = given.values if given.exact is None else given.exact
        present = (v if v == v else None for v in given.values)
        return indices_of(
            [v if v is None else label for v, label in zip(present, labels, strict=True)], column, new, is_first
        )
    _, kind, values, *_ = _parsed(given._replace(kind=None) if given.kind == CATEGORIES else given)
    # Zeros and gaps mean the same in any unit. MAPIE predicts a row of zeros to see whether an estimator is fitted.
    if kind != column.kind and (kind == CATEGORIES or np.nan_to_num(values).any()):
        raise ValueError(f"Column {column.name!r} of X held {column.kind} in fit, but now holds {kind}. Convert it.")
    if np.isinf(values).any():
        raise ValueError(f"Column {column.name!r} of X contains infinity. Clip it, or mark it as missing with NaN.")
    return values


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
        zone = None if is_missing.all() else series.drop_nulls()[0].tzinfo
        return _of_series(instants)._replace(kind=ZONED_DATES, zone=zone)
    if dtype in (nw.Categorical, nw.Enum):
        return _of_array(series.name, np.array(series.to_list(), object), is_missing)._replace(kind=CATEGORIES)
    if dtype.is_integer():
        return _of_array(series.name, series.fill_null(0).to_numpy(), is_missing)
    values = (series.cast(nw.Float64) if dtype.is_numeric() and not is_missing.any() else series).to_numpy()
    return _of_array(series.name, values, is_missing)


def _of_array(name: Any, values: np.ndarray, is_missing: np.ndarray) -> _Values:
    if values.dtype.kind in "Mm":
        is_date = values.dtype.kind == "M"
        seconds = (values.astype("datetime64[us]") - np.datetime64(0, "us") if is_date else values) / SECOND
        return _Values(name, DATES if is_date else DURATIONS, np.where(is_missing, np.nan, seconds), values)
    if values.dtype.kind in "biuf":
        return _Values(name, NUMBERS, np.where(is_missing, np.nan, values.astype(np.float64)), values)
    objects = np.where(is_missing, None, values.astype(object))  # type: ignore[call-overload]
    return _Values(name, None, np.frompyfunc(_simplified, 1, 1)(objects))


def _simplified(value: Any) -> Any:
    """Text is stripped, a period becomes its start, a time of day a duration, and whatever marks a gap None."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).strip() or None
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    return None if is_gap(value) else getattr(value, "start_time", value)


def _parsed(given: _Values) -> _Values:
    """Objects as what they all are. No format is guessed: of text, only plain numbers and ISO 8601 dates are read."""
    name, kind, values, *_ = given
    if kind is not None:
        return given
    is_missing = np.equal(values, None)  # type: ignore[call-overload]
    present = values[~is_missing]
    if len(present) and all(isinstance(value, (datetime.timedelta, np.timedelta64)) for value in present):
        return _of_array(name, values.astype("timedelta64[us]"), is_missing)
    if len(present) and all(getattr(value, "tzinfo", None) and hasattr(value, "timestamp") for value in present):
        seconds = np.array([np.nan if v is None else v.timestamp() for v in values])
        return _Values(name, ZONED_DATES, seconds, zone=present[0].tzinfo)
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
        if shown := _lookalikes(pattern, set(map(str, present))) or _lookalikes(pattern, list(map(str, present))):
            fix = _how_to_parse(kind == "dates")
            raise ValueError(f"Column {name!r} of X is text that looks like {kind} ({shown}). {fix}")
    return _Values(name, CATEGORIES, values)


def _is_plain_date(value: Any) -> bool:
    if isinstance(value, str):
        return ISO_DATE.fullmatch(value) is not None
    return isinstance(value, (datetime.date, np.datetime64)) and getattr(value, "tzinfo", None) is None


def _lookalikes(pattern: re.Pattern[str], texts: Collection[str]) -> str:
    """If nearly all ``texts`` match: the longest that does, and up to two that do not."""
    others = sorted(text for text in texts if not pattern.fullmatch(text))
    if len(others) > (1 - MIN_LOOKALIKES) * len(texts) + 1e-9:
        return ""
    longest = max(set(texts).difference(others), key=lambda text: (len(text), text))
    return ", ".join(map(repr, [longest, *list(dict.fromkeys(others))[:2]]))


def _how_to_parse(is_date: bool) -> str:
    how = (
        "pd.to_datetime(column, format=...), or polars' str.to_datetime"
        if is_date
        else "pd.to_numeric, or give read_csv its decimal=, thousands= and na_values="
    )
    return f'Parse it with {how}. If its values are labels, convert it with astype("category").'
