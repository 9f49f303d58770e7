"""Fills a folder with the papers' data sets."""

import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from counterpoint.datasets.arrow import load_dataset
from counterpoint.datasets.output import json_line, write_text
from counterpoint.errors import CounterpointError, InputError, warn
from counterpoint.evaluation.builders.recipes import RECIPES, HubSet


def build_papers(names: Sequence[str], folder: Path, mirror: Path | None) -> None:
    """Write each named set, or else all, to `folder` as NAME.jsonl.

    A file that is there already stays, and a set that fails does not stop the others. `mirror` is a folder
    with copies of the hub's data sets, to read in their place.
    """
    if unknown := [name for name in names if name not in RECIPES]:
        raise InputError(f"There is no data set {unknown[0]!r}. They are: {', '.join(RECIPES)}.")
    failed = []
    for name in dict.fromkeys(names or RECIPES):
        path = folder / f"{name}.jsonl"
        if path.exists():
            print(f"Kept {path}.", file=sys.stderr)
            continue
        try:
            lines = _lines(name, mirror)
        except InputError as error:
            warn(f"{name} was not built. {str(error).splitlines()[0]}")
            failed.append(name)
        else:
            write_text(path, "".join(lines))
            print(f"Wrote {len(lines)} rows to {path}.", file=sys.stderr)
    if failed:
        raise CounterpointError(f"Not built: {', '.join(failed)}. The same command tries these again.")


def _lines(name: str, mirror: Path | None) -> list[str]:
    def load(source: HubSet) -> Any:
        if mirror and not (mirror / source.name).is_dir():
            raise InputError(f"The mirror has no folder {mirror / source.name}.")
        return load_dataset(str(mirror / source.name) if mirror else source.name, source.subset, source.split)

    recipe = RECIPES[name]
    # Shuffled, so that the first rows of a file are a fair sample of it.
    sources = [load(recipe.source).shuffle(seed=0), *([load(recipe.corpus)] if recipe.corpus else [])]
    try:
        rows = list(islice(recipe.rows(*sources), recipe.size))
    except KeyError as error:
        raise InputError(f"{recipe.source.name} has no field {error}, so its layout has changed.") from None
    if not rows:
        raise InputError(f"No row of {recipe.source.name} passed its filter.")
    if recipe.size and len(rows) < recipe.size:
        warn(f"{name} should have {recipe.size} rows, and only {len(rows)} passed its filter.")
    return [json_line({"id": f"{name}-{index}"} | row).decode() for index, row in enumerate(rows)]
