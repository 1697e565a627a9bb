"""Writing prompt files, and reading them as a job does, without a model."""

import json
from dataclasses import replace
from types import SimpleNamespace

from freesam.errors import FreesamError
from freesam.jobs.inputs.catalogue import Catalogue
from freesam.jobs.inputs.fitting import fit_prompts


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def read(folder, files, given=None, *, images=("a.png",), size=(128, 64), format=None):
    """files: contents by path. given: the one of them, or the folder, that is the prompts; else the first.
    size: every image's width and height."""
    for name, content in {**{f"images/{image}": b"" for image in images}, **files}.items():
        write(folder / name, content)
    prompts = folder / (given or next(iter(files)))
    with Catalogue([folder / "images"], folder / "out", prompts, None, prompts_format=format) as catalogue:
        found = SimpleNamespace(
            items=list(catalogue),
            problems=list(catalogue.problems()),
            warnings=list(catalogue.warnings()),
            categories={one["id"]: one["name"] for one in catalogue.header["categories"]},
            prompts={},
        )
    for item in found.items:
        try:
            prompts, errors = fit_prompts(item, size[1], size[0])
        except FreesamError as error:
            found.problems.append(f"{item.path}: {error}")
        else:
            found.problems += errors
            found.prompts[item.name] = [replace(prompt, origin="") for prompt in prompts]
    found.all = [prompt for prompts in found.prompts.values() for prompt in prompts]
    found.boxes = [prompt.box and tuple(round(value, 6) for value in prompt.box) for prompt in found.all]
    return found
