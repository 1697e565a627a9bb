"""Runs a job: unfinished items go to an engine or a cluster, and their results to the ledger."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path

from freesam.checkpoints.sources import identify
from freesam.io.scratch import Scratch, encode
from freesam.jobs.claim import Claim, Description
from freesam.jobs.engine import Engine
from freesam.jobs.helpers import helpers_for
from freesam.jobs.inputs.catalogue import Catalogue
from freesam.jobs.inputs.reading import with_pixels
from freesam.jobs.ledger import Ledger
from freesam.jobs.options import checking
from freesam.jobs.records import Records, checksum_of
from freesam.jobs.rendering import whole_job_files
from freesam.jobs.report import JobReport, Progress, log, note_error, note_outcome
from freesam.jobs.videos.engine import VideoEngine
from freesam.jobs.work import Inputs, Item, Job, JobPrompts, Outcome, Settings
from freesam.models.family import Model, hub_ids

# Each of these is part of every image's stamp, in this order. A later setting must be recorded only where it
# differs from its default, or no version 1 job could be resumed.
_SETTINGS_V1 = ("format", "model", "precision", "polygons", "overlay", "bands", "tile", "tile_overlap")


def describe(
    settings: Settings, inputs: Inputs, prompts: JobPrompts, page: int | str | None, model: Model = None
) -> Description:
    """The settings as the ledger compares them."""
    record: Description = {name: getattr(settings, name) for name in _SETTINGS_V1}
    record["model"] = settings.model and model_identity(settings.model, model)
    record["page"] = page + 1 if isinstance(page, int) else page
    if isinstance(prompts, Path):  # by name only, so that a correction redoes only the images it changes
        record["prompts"] = os.path.basename(os.path.abspath(prompts))
    elif isinstance(prompts, dict):
        record["prompts"] = "masks"
    else:
        record["prompts"] = prompts and [prompt.box or prompt.points for prompt in prompts]
    if settings.stretch != "auto":
        record["stretch"] = settings.stretch
    record |= {name: value for name, value in vars(settings.cleaning).items() if value}
    if settings.text:
        record["text"] = list(settings.text)
    if settings.val_fraction is not None:
        record["val_fraction"] = settings.val_fraction
    # Their one file would lose the images, or the classes, that a later run does not list.
    if settings.format in ("coco", "yolo-dataset"):
        names = sorted(inputs if isinstance(inputs, Mapping) else map(os.path.abspath, inputs))
        record["inputs"] = names if len(names) < 5 else hashlib.sha256(repr(names).encode()).hexdigest()
    # points_per_batch changes only the memory.
    return record | {name: value for name, value in settings.generator.items() if name != "points_per_batch"}


def model_identity(source: str, model: Model) -> str:
    return _model_by_source(source) if model is None else _model_by_weights(model)


def _model_by_source(source: str) -> str:
    """A file is identified by its content, not its path."""
    if isinstance(found := identify(source, hub_ids()), str):
        return found
    return f"sha256:{checksum_of(found)}"


def _model_by_weights(model: Model) -> str:
    """A loaded model may have been trained since it was read."""
    import torch

    digest = hashlib.sha256()
    for name in ("pixel_mean", "pixel_std", "mask_threshold", "image_format"):  # not in a state dict
        value = getattr(model, name, None)
        digest.update(repr(value.tolist() if isinstance(value, torch.Tensor) else value).encode())
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return f"weights:{digest.hexdigest()}"


def run(job: Job, progress: Progress | None) -> JobReport:
    files = [] if isinstance(job.inputs, Mapping) else job.inputs
    # Trying new prompts on a few named images should replace their earlier results.
    has_folder = any(map(os.path.isdir, files))
    prompts = job.prompts if isinstance(job.prompts, Path) else None
    replace_existing = job.settings.format == "png" and prompts is None and not has_folder
    with checking():
        record = describe(job.settings, job.inputs, job.prompts, job.page, job.model)
        ledger = Ledger(
            job.output, record, replace_existing=replace_existing, overwrite=job.overwrite, prompts=prompts
        )
    with (
        contextlib.closing(ledger),
        _catalogue(job, ledger.claim) as catalogue,
        contextlib.closing(_Parts("CREATE TABLE parts (name PRIMARY KEY, part)")) as parts,
    ):
        ledger.guard.list_inputs = lambda: _input_files(job, catalogue)
        report = JobReport(total=len(catalogue))
        for problem in catalogue.problems():
            note_error(report, problem)
        for warning in catalogue.warnings():
            log.warning("%s", warning)
        ledger.require_free(
            name for name, _ in whole_job_files(job.settings, catalogue.header, lambda: iter(()))
        )

        def notify(outcome: Outcome, earlier: bool) -> None:
            parts.add(outcome)
            result = note_outcome(report, outcome, job.output, earlier=earlier)
            if progress is not None:
                progress(result, report)

        engine, items = (
            Engine(job.settings, job.options, job.model, helpers_for(len(catalogue))),
            remaining(job, catalogue, ledger, notify),
        )
        # Close it first: its threads must stop writing before the ledger's lock is released.
        with contextlib.closing(outcomes(job, items, ledger, engine)) as stored:
            for outcome in stored:
                notify(outcome, False)
        if (prompts or report.errors) and not replace_existing:
            _point_out_leftovers(job.output, sum(not parts.has(name) for name in ledger.earlier_names()))
        if report.done or report.skipped:
            whole = whole_job_files(job.settings, catalogue.header, lambda: parts.of(catalogue))
            report.files = [ledger.store_whole(name, pieces) for name, pieces in whole]
    return report


def _catalogue(job: Job, claim: Claim) -> Catalogue:
    # It must not take its own results for prompts, unless an earlier job's were given as such.
    is_result = Records(job.output).is_result if claim.has_written_among_prompts() else lambda path: False
    given = job.inputs, job.output, job.prompts, job.page, job.prompts_format
    settings = job.settings
    return Catalogue(
        *given,
        bands=settings.bands,
        is_result=is_result,
        version_1=claim.version == 1,
        min_score=settings.cleaning.min_score,
        class_names=job.class_names,
        val_fraction=settings.val_fraction,
    )


def _input_files(job: Job, catalogue: Catalogue) -> Iterator[Path]:
    if not isinstance(job.inputs, Mapping):
        yield from catalogue.image_files()
    yield from catalogue.prompt_files()
    yield from filter(None, [job.names_file])


def _point_out_leftovers(output: Path, count: int) -> None:
    if count:
        images = f"{count} image{'s' * (count != 1)} that this run left out or could not use"
        log.warning(
            "%s still holds earlier results for %s; --overwrite drops the unchanged ones", output, images
        )


def remaining(
    job: Job, items: Iterable[Item], ledger: Ledger, notify: Callable[[Outcome, bool], None]
) -> Iterator[Item]:
    """The items that need the model. The others go to `notify`."""
    for item in items:
        found = with_pixels(item, job.inputs) if isinstance(job.inputs, Mapping) else item
        if isinstance(found, Outcome):
            notify(found, False)
        elif (earlier := ledger.recall(found)) is not None:
            notify(earlier, True)
        else:
            yield found


def outcomes(
    job: Job, items: Iterator[Item], ledger: Ledger, engine: Engine | VideoEngine
) -> Generator[Outcome, None, None]:
    """Once they are stored. With Ray, each worker has an engine of its own instead."""
    if not job.options.uses_ray:
        helped = (ledger.delegate,) if isinstance(engine, Engine) else ()
        yield from engine.outcomes(items, ledger.commit, *helped)
        return
    from freesam.jobs.cluster import driver

    with contextlib.closing(driver.outcomes(items, job.settings, job.options)) as finished:
        yield from map(ledger.commit, finished)


class _Parts(Scratch):
    """The finished items' parts, which come in any order."""

    def add(self, outcome: Outcome) -> None:
        if outcome.summary is not None:
            self.run("INSERT INTO parts VALUES (?, ?)", encode(outcome.item.name), outcome.part)

    def has(self, name: str) -> bool:
        return bool(self.all("SELECT 1 FROM parts WHERE name = ?", encode(name)))

    def of(self, items: Iterable[Item]) -> Iterator[tuple[Item, str]]:
        for item in items:
            for (part,) in self.all("SELECT part FROM parts WHERE name = ?", encode(item.name)):
                yield item, part
