"""Values whose pickles differ between versions of NumPy and pandas. Hosts import this too."""

import numpy as np
import pandas as pd


def samples():
    days = pd.date_range("2024-03-30", periods=3, name="day")
    table = pd.DataFrame({"run": ["a", None, "c"], "loss": [0.5, 0.25, None], "at": days})
    table["zoned"] = days.tz_localize("Europe/Paris")
    table.attrs["seed"] = 3
    pairs = pd.DataFrame({"x": ["a", "b"], "y": ["u", "v"], "z": [1, 2]})
    return {
        "array": np.arange(6.0).reshape(2, 3),
        "transposed": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
        "scalar": np.float32(2),
        "table": table,
        "twin columns": pd.DataFrame([["a", "b", 1]], columns=["x", "x", "y"]),
        "grouped": pairs.groupby(["x", "y"]).agg(["sum", "max"]),
        "empty": pd.DataFrame(),
        "labelled": pd.Series([1.0, 2.0], ["a", "b"], name="n"),
        "text": pd.Series(["a", "b"]),
        "nullable text": pd.Series(["a", None], dtype="string"),
        "nullable": pd.Series([1, None], dtype="Int64"),
        "categories": pd.Series(["a", None, "b"], dtype="category"),
        "bins": pd.cut(pd.Series([1, 5, 9]), 2),
        "daily": pd.Series(1, days),
        "utc": pd.Series(1, days.tz_localize("UTC")),
        "spans": pd.Series(days - days[0], pd.timedelta_range("1D", periods=3)),
        "periods": pd.DataFrame({"month": days.to_period("M")}),
        "moments": pd.Series([days[0], pd.NaT, table["zoned"][0]], dtype=object),
    }


def described(value):
    """What a value says, whichever way a version holds it."""
    if isinstance(value, pd.DataFrame):
        columns = [described(value.iloc[:, n]) for n in range(value.shape[1])]
        return [columns, value.attrs]
    if isinstance(value, pd.Series):
        cells = [None if pd.isna(each) else str(each) for each in value]
        labels = [str(each) for each in value.index]
        return [cells, labels, list(value.index.names), value.name, value.dtype.kind]
    return [value.tolist(), value.dtype.name]


def descriptions(values):
    return {name: described(each) for name, each in values.items()}
