"""Spreads a job over Ray actors that each hold one model."""

import itertools
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from freesam.errors import FreesamError, SettingError, first_line
from freesam.jobs.cluster.session import session
from freesam.jobs.cluster.worker import Attempts, Worker
from freesam.jobs.work import Item, Outcome, RunOptions, Settings, TrackSettings

_QUEUED = 2  # chunks per worker, so that it never waits for the driver
_CORES_PER_WORKER = 8  # on CPUs, unless --workers says otherwise
_MAX_PER_GPU, _MAX_PER_CORE = 8, 2  # workers
_PATIENCE = 30  # seconds before a warning says what the job is waiting for
_LOOKAHEAD = 1024  # items

Resources = dict[str, float]


def outcomes(
    items: Iterator[Item], settings: Settings, options: RunOptions
) -> Generator[Outcome, None, None]:
    """What `Engine(settings, options).outcomes(items)` gives, in any order."""
    if (options.device or "").startswith("cuda:"):
        raise SettingError(
            f"Ray gives each worker its GPU, so --device {options.device} cannot apply: "
            "use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    first = list(itertools.islice(items, _LOOKAHEAD))
    if not first:
        return
    with session(options.ray):
        import ray

        requests = _resources(_nodes(), options, len(first))
        on_gpus = "num_gpus" in requests[0]
        if options.ray is not None and options.device is None and not on_gpus:
            options = replace(options, device="cpu")
        size, queued = _chunk_size(settings, first[0]) if on_gpus else 2, _QUEUED
        if isinstance(settings, TrackSettings):  # no video should wait behind another while a worker is idle
            size = queued = 1
        chunks = _chunks(itertools.chain(first, items), len(requests) * queued, size)
        attempts, workers = _actors(requests, settings, options)
        try:
            yield from _spread(chunks, attempts, workers, queued)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, FreesamError | OSError):
                raise cause from None
            # A worker's own error is the last line of Ray's message.
            reason = first_line(cause) if cause else str(error).strip().rpartition("\n")[2]
            raise FreesamError(f"the job failed on Ray: {reason}") from error
        finally:
            for worker in workers:  # otherwise Ray retries their chunks during shutdown, and logs it
                ray.kill(worker)


def _nodes() -> list[Resources]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _resources(nodes: list[Resources], options: RunOptions, items: int) -> list[Resources]:
    """The resources to request for each worker. Ray gives a worker one thread per core."""
    cores = [int(node.get("CPU", 0)) for node in nodes]
    gpus = int(sum(node.get("GPU", 0) for node in nodes)) if options.device in (None, "cuda") else 0
    if options.device == "cuda" and not gpus:
        raise SettingError("device cuda is not available: Ray finds no GPU")
    most, present = (
        (gpus * _MAX_PER_GPU, f"{gpus} GPUs") if gpus else (sum(cores) * _MAX_PER_CORE, f"{sum(cores)} cores")
    )
    wanted = options.workers or gpus or sum(-(-count // _CORES_PER_WORKER) for count in cores) or 1
    if wanted > most:
        raise SettingError(f"Ray has {present}, enough for {most} workers at most, not {wanted}")
    workers = min(wanted, items)
    if not gpus:
        fitting = (n for n in range(max(cores), 0, -1) if sum(count // n for count in cores) >= workers)
        return [{"num_cpus": next(fitting, 1 / _MAX_PER_CORE)}] * workers
    each, extra = divmod(workers, gpus)
    per_gpu = [each] * (each * (gpus - extra)) + [each + 1] * ((each + 1) * extra)  # on each worker's GPU
    cores_per_gpu = min(node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU"))
    # Ray counts resources in ten-thousandths, so round the GPU fraction down.
    return [{"num_gpus": 10_000 // n / 10_000, "num_cpus": min(4, int(cores_per_gpu / n))} for n in per_gpu]


def _chunk_size(settings: Settings, item: Item) -> int:
    """A GPU idles while a chunk's first image is read and its last encoded, and results wait in memory."""
    if settings.format == "embedding":
        return 32
    return 8 if item.prompts is None or settings.tile else 64


def _chunks(items: Iterator[Item], places: int, size: int) -> Iterator[list[Item]]:
    """Chunks shrink towards the end, so that the workers finish together."""
    ahead: list[Item] = []
    while ahead := ahead + list(itertools.islice(items, places * size - len(ahead))):
        count = max(1, len(ahead) // places)
        yield ahead[:count]
        del ahead[:count]


def _actors(requests: list[Resources], settings: Settings, options: RunOptions) -> tuple[Any, list[Any]]:
    """The handles of an Attempts and of the Workers."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    restartable: dict[str, Any] = {"max_restarts": -1, "max_task_retries": -1}
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    attempts = ray.remote(Attempts).options(num_cpus=0, scheduling_strategy=here, **restartable).remote()
    actor: Any = ray.remote(Worker)
    return attempts, [
        actor.options(**request, **restartable).remote(number, settings, options, os.getcwd())
        for number, request in enumerate(requests)
    ]


def _spread(
    chunks: Iterator[list[Item]], attempts: Any, workers: list[Any], queued: int
) -> Iterator[Outcome]:
    import ray
    from ray.util import ActorPool

    # A worker joins the pool only once it runs, so no chunk waits for one that Ray cannot schedule.
    pool, starting = ActorPool([]), {worker.ready.remote(): worker for worker in workers}
    warn, machines, since = _once(), len(_nodes()), time.monotonic()
    chunk = next(chunks, None)
    while chunk or pool.has_next():
        for ready in ray.wait(list(starting), num_returns=len(starting), timeout=0)[0] if starting else ():
            ray.get(ready)
            worker = starting.pop(ready)
            for place in range(queued):
                pool.push((worker, place))  # type: ignore[arg-type]  # it refuses the same entry twice
        while chunk and pool.has_free():
            pool.submit(lambda entry, one: entry[0].run.remote(one, attempts), chunk)  # type: ignore[index]
            chunk = next(chunks, None)
        if time.monotonic() - since > _PATIENCE:
            since = time.monotonic()
            if starting:
                warn(f"{len(starting)} of {len(workers)} workers are waiting for Ray to free a GPU or cores")
            if len(_nodes()) < machines:
                warn("the cluster has lost a machine: if the job stalls, stop it and run it again to resume")
        if not pool.has_next():
            ray.wait(list(starting), timeout=1)
            continue
        try:
            finished, raised = pool.get_next_unordered(timeout=0.2)
        except TimeoutError as error:
            if isinstance(error, ray.exceptions.RayError):  # a worker's, and not the pool's
                raise
            continue
        for message, category in raised:
            warn(message, category)
        yield from finished


def _once() -> Callable[..., None]:
    seen = set()

    def warn(message: str, category: type[Warning] = UserWarning) -> None:
        if message not in seen:
            seen.add(message)
            warnings.warn(message, category, stacklevel=2)

    return warn
