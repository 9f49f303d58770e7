"""Spreads rows over a Ray cluster. Ray Data schedules the blocks, and retries those of a worker that dies."""

import logging
import math
import os
import pickle
import socket
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

from counterpoint.batch.identity import method_identity, model_identity
from counterpoint.errors import CounterpointError, GenerationError, InputError, needing_extra, warn
from counterpoint.llm import LLM
from counterpoint.methods import parse_method
from counterpoint.methods.registry import load_method_sources, method_sources

MOST_BLOCK_ROWS = 256
BLOCKS_PER_WORKER = 4
# A block that kills every worker must end the run.
RETRIES = 3
CONNECT_SECONDS = 10

Answer = Callable[[LLM, Sequence[Any]], Iterable[Any]]
"""Gives one result for each item, in order."""


@dataclass(frozen=True)
class Assignment:
    """What each worker loads, and what it does with a block."""

    model: str
    loading: Mapping[str, Any]
    """The other arguments of `LLM`."""
    specs: Sequence[str]
    """The methods to prepare as the model loads."""
    answer: Answer

    def load(self) -> LLM:
        """Load the model, and whatever its methods need beside it."""
        llm = LLM(self.model, **self.loading)
        for spec in self.specs:
            llm.prepare(spec)
        return llm

    def identity(self) -> dict[str, object]:
        """Return what must be the same on the driver and on every worker."""
        return {
            "release of Counterpoint": version("counterpoint"),
            "model": model_identity(self.model, self.loading),
            "method": [method_identity(parse_method(spec)) for spec in self.specs],
        }


@dataclass(frozen=True)
class Cluster:
    """A running Ray cluster, and the workers to start on it. What is `None` is worked out from its nodes."""

    address: str
    workers: int | None = None
    worker_cpus: float | None = None
    worker_gpus: float | None = None

    def connect(self) -> None:
        """Join the cluster, unless this process has already. It never starts one."""
        with needing_extra("ray", "--ray-address"):
            import ray
        if ray.is_initialized():
            return
        if self.address != "auto":
            _check_listens(self.address)
        # Ray reports a worker's death on stdout, which is for results, and has no setting for that.
        report = ray._private.worker.print_to_stdstream
        ray._private.worker.print_to_stdstream = lambda data, **more: report(data | {"is_err": True}, **more)
        try:
            ray.init(self.address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"Cannot join the Ray cluster at {self.address}: {' '.join(str(error).split()):.300}\n"
                "Run this on one of its nodes, with the same Ray and Python."
            ) from None

    def spread(self, assignment: Assignment, items: Iterable[Any]) -> Iterator[Any]:
        """Return the workers' result for each item, in order.

        This waits for the first result, so that a worker's refusal is met before anything is written.
        """
        self.connect()
        results = self._sized(assignment.loading)._results(assignment, iter(items))
        return chain(list(islice(results, 1)), results)

    def _sized(self, loading: Mapping[str, Any]) -> "Cluster":
        """Return a copy with the number of workers and their resources filled in."""
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpus = self.worker_gpus
        if gpus is None:
            has_gpus = loading.get("device") != "cpu" and any(node.get("GPU") for node in nodes)
            gpus = loading.get("engine_args", {}).get("tensor_parallel_size", 1) if has_gpus else 0
        cpus = self.worker_cpus or (1 if gpus else min((node["CPU"] for node in nodes), default=1))
        places = sum(
            int(min(node["CPU"] // cpus, node.get("GPU", 0) // gpus if gpus else math.inf)) for node in nodes
        )
        if not places:
            shortage = f"No node of the cluster has {cpus:g} CPUs and {gpus:g} GPUs for a worker."
            if self.workers is None:
                raise InputError(
                    f"{shortage} Lower --worker-cpus or --worker-gpus, or give --workers to wait."
                )
            warn(f"{shortage} Waiting for one to join.")
        return replace(self, workers=self.workers or places, worker_cpus=cpus, worker_gpus=gpus)

    def _results(self, assignment: Assignment, items: Iterator[Any]) -> Iterator[Any]:
        import pyarrow
        import ray.data

        assert self.workers is not None
        shares = BLOCKS_PER_WORKER * self.workers
        first = list(islice(items, shares * MOST_BLOCK_ROWS))
        items, size = chain(first, items), math.ceil(len(first) / shares)
        # Each block goes to the object store at once, which spills to disk, so the driver stays small.
        blocks = [
            ray.put(pyarrow.table({"block": pyarrow.array([pickle.dumps(block)], pyarrow.large_binary())}))
            for block in iter(lambda: list(islice(items, size)), [])
        ]
        if not blocks:
            return
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        # A block of long answers can take hours, and by default Ray gives up after 30 minutes with no result.
        context.execution_no_progress_timeout_s = -1
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        workers = min(self.workers, len(blocks))
        print(f"Ray: {len(blocks)} blocks of up to {size} rows, on {workers} workers", file=sys.stderr)
        # Ray has no other way to bound its retries, so the extra stops short of the release that drops this.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        answered = ray.data.from_arrow_refs(blocks).map_batches(
            _BlockWorker,
            fn_constructor_args=(assignment, assignment.identity(), method_sources(), Path.cwd()),
            batch_size=1,  # a row of the table is a whole block
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_cpus=self.worker_cpus,
            num_gpus=self.worker_gpus,
            max_task_retries=RETRIES,
        )
        try:
            for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for results in map(pickle.loads, batch["block"].to_pylist()):
                    if isinstance(results, CounterpointError):
                        raise type(results)(f"On a worker: {results}")
                    yield from results
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise GenerationError(
                f"Ray gave up on a block: {cause}\nRun the command again to resume."
            ) from None


class _BlockWorker:
    """The Ray actor. It loads the model at its first block, and returns our errors as results."""

    def __init__(
        self, assignment: Assignment, identity: dict[str, object], sources: dict[str, bytes], folder: Path
    ) -> None:
        self._assignment, self._identity, self._sources, self._folder = assignment, identity, sources, folder
        self._llm: LLM | None = None

    def __call__(self, batch: Any) -> Any:
        import pyarrow

        results: list[bytes] = []
        for block in batch["block"].to_pylist():
            try:
                self._llm = self._llm or self._load()
                answers = self._assignment.answer(self._llm, pickle.loads(block))
                results.append(pickle.dumps(list(answers)))
            except CounterpointError as error:
                results.append(pickle.dumps(error))
        return pyarrow.table({"block": pyarrow.array(results, pyarrow.large_binary())})

    def _load(self) -> LLM:
        if self._folder.is_dir():
            os.chdir(self._folder)  # a spec may hold a relative path
        load_method_sources(self._sources)
        for name, value in self._assignment.identity().items():
            if value != self._identity[name]:
                host = socket.gethostname()
                raise InputError(f"The {name} on {host} differs from the driver's. Use one copy.")
        return self._assignment.load()


def _check_listens(address: str) -> None:
    """Given another word, Ray starts a cluster. Given a dead address, it retries for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()) or "/" in host:
        raise InputError(f"--ray-address takes a running cluster's HOST:PORT, or auto, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address}: {error}. Start one with `ray start`."
        ) from None
