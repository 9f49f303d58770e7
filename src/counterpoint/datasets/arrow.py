"""Reads Parquet files and Hugging Face data sets, whose values are stored in Arrow's types."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from counterpoint.datasets.columns import Columns
from counterpoint.datasets.records import Record
from counterpoint.errors import InputError, first_line, needing_extra

BATCH_ROWS = 256
BUFFER_BYTES = 2**20
_NARROW_FLOATS = {"float": "float32", "halffloat": "float16"}


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    """Yield the records of a Parquet file."""
    with needing_extra("eval", "Reading Parquet"):
        import pyarrow
        import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(BATCH_ROWS) for row in batch.to_pylist())
            yield from _records(rows, file.schema_arrow, columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def read_dataset(dataset: Any, columns: Columns) -> Iterator[Record]:
    """Yield the records of a `datasets.Dataset`, in Python's types whatever format it was saved with."""
    return _records(dataset.with_format(None), dataset.features.arrow_schema, columns)


def load_dataset(name: str, subset: str | None, split: str | None) -> Any:
    """Load one split of a data set on the hub, or of a folder laid out as one, as a `datasets.Dataset`."""
    with _datasets_library(name) as datasets:
        found = (
            datasets.load_from_disk(name)
            if _is_saved(name)
            else datasets.load_dataset(name, subset, split=split)
        )
    if not isinstance(found, datasets.DatasetDict):
        return found
    return found[_choose_split(name, list(found), split)]


def fetch_text_files(name: str, subset: str | None, split: str | None) -> list[tuple[str, Path]]:
    """Fetch the files of a split that is kept as CSV or JSON. Each comes as its name and its local path.

    The list is empty for other data sets. The `datasets` library would guess types for such files, and turn
    `007` into 7 and `NA` into nothing.
    """
    if _is_saved(name):
        return []
    with _datasets_library(name) as datasets:
        builder = datasets.load_dataset_builder(name, subset)
        splits = builder.config.data_files
        has_no_header = getattr(builder.config, "names", None)
        if builder.name not in ("csv", "json") or has_no_header:
            return []
        addresses = list(splits[_choose_split(name, list(splits), split)])
        paths = map(Path, datasets.DownloadManager().download_and_extract(addresses))
        files = [(Path(address).name, path) for address, path in zip(addresses, paths, strict=True)]
    return files if all(path.is_file() for _, path in files) else []


@contextmanager
def _datasets_library(name: str) -> Iterator[Any]:
    """Yield the `datasets` module, and turn its many kinds of error into one message."""
    with needing_extra("eval", f"{name} is not a file. Reading it as a Hugging Face data set"):
        import datasets

    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} is neither a file nor a data set that loads: {' '.join(str(error).split())[:400]}\n"
            "Check the path or the name, --subset and --split."
        ) from error


def _is_saved(name: str) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json"))


def _choose_split(name: str, splits: list[str], split: str | None) -> str:
    if split not in splits and (split or len(splits) > 1):
        raise InputError(f"{name} has the splits {', '.join(map(str, splits))}. Choose one with --split.")
    return split or splits[0]


def _records(rows: Iterable[dict[str, Any]], schema: Any, columns: Columns) -> Iterator[Record]:
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = notes.get("info", {}).get("features", {})
    # An unread column of lists may hold thousands of numbers a row, as embeddings do.
    restored = [column for column in schema if columns.field_of(column.name) or not column.type.num_fields]
    for number, row in enumerate(rows, 1):
        choices = next((cell for name, cell in row.items() if columns.field_of(name) == "choices"), None)
        for column in restored:
            feature = features.get(column.name)
            if not (columns.field_of(column.name) == "answer" and _counts_choices(feature, choices)):
                row[column.name] = _as_written(row[column.name], column.type, feature)
        yield Record(f"row {number}", row)


def _counts_choices(feature: Any, choices: object) -> bool:
    """Whether a `ClassLabel` has a class for each place in a list of choices, so that its index is meant."""
    names = feature.get("names") if isinstance(feature, dict) else None
    if not (isinstance(names, list) and isinstance(choices, list)):
        return False
    return len(names) == len(choices) and not all(name in choices for name in names)


def _as_written(value: Any, arrow_type: Any, feature: Any) -> Any:
    """Undo what storing a value did: a class's name became an index, and 0.1 became the nearest float32.

    `feature` is what the `datasets` library noted of the value, if anything.
    """
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    feature = feature or {}
    if isinstance(value, float) and str(arrow_type) in _NARROW_FLOATS:
        import numpy as np  # here, so that --help does not wait for it

        return float(str(np.dtype(_NARROW_FLOATS[str(arrow_type)]).type(value)))
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        names = feature.get("names") or []
        return names[value] if 0 <= value < len(names) else None
    if isinstance(value, list) and hasattr(arrow_type, "item_field"):  # a map, which comes as pairs
        return {str(key): _as_written(item, arrow_type.item_type, None) for key, item in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_field"):
        return [_as_written(item, arrow_type.value_type, feature.get("feature")) for item in value]
    if isinstance(value, dict) and arrow_type.num_fields:
        return {
            part.name: _as_written(value[part.name], part.type, feature.get(part.name)) for part in arrow_type
        }
    return value
