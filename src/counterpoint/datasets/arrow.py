"""Parquet files and Hugging Face data sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from counterpoint.datasets.records import Record
from counterpoint.errors import InputError, first_line, needing_extra

BATCH_ROWS = 256
BUFFER_BYTES = 2**20


def read_parquet(path: Path) -> Iterator[Record]:
    with needing_extra("eval", "Reading Parquet"):
        import pyarrow
        import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(BATCH_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"row {number}", row)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def load_hub(name: str, subset: str | None, split: str | None) -> Any:
    """A data set from the hub, or from a folder laid out as one."""
    with needing_extra("eval", f"{name} is not a file. Reading it as a Hugging Face data set"):
        import datasets

    try:
        if any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise InputError(
            f"{name} is neither a file nor a data set that loads: {' '.join(str(error).split())[:400]}\n"
            "Check the path or the name, --subset and --split."
        ) from error
    if not isinstance(found, datasets.DatasetDict):
        return found
    if split not in found and (split or len(found) > 1):
        raise InputError(f"{name} has the splits {', '.join(map(str, found))}. Choose one with --split.")
    return found[split or next(iter(found))]


def read_hub(dataset: Any) -> Iterator[Record]:
    return (Record(f"row {number}", row) for number, row in enumerate(dataset, 1))
