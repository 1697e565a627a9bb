"""How the files beside this one were made, with a checkout of version 0.1.0 first on PYTHONPATH.

Never make them again: every later release must pass with what that one wrote.
"""

import contextlib
import hashlib
import importlib
import inspect
import io
import json
import os
import shutil
import sys
import tempfile
import zipfile
from functools import partial
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import typer
from PIL import Image

import freesam

HERE = Path(__file__).parent
MODEL = HERE.parent / "fixtures" / "format_v1.safetensors"
MODULES = [
    "freesam",
    *("freesam.freesam", "freesam.int8_ops", "freesam.predictor", "freesam.automatic_mask_generator"),
    *("freesam.utils", "freesam.utils.amg", "freesam.utils.onnx", "freesam.utils.transforms"),
    *("freesam.modeling", "freesam.modeling.common", "freesam.modeling.image_encoder"),
    *("freesam.modeling.mask_decoder", "freesam.modeling.prompt_encoder", "freesam.modeling.sam"),
    "freesam.modeling.transformer",
]
EVERY_MASK = "--points-per-side 2 --pred-iou-thresh 0 --stability-score-thresh 0"
JOBS = {
    "png": "segment --box 4,4,30,20 --point 9,9 --point 20,5,0",
    "rle": f"segment --convert-to-rle {EVERY_MASK} --points-per-batch 3",
    "coco": "segment --format coco --prompts boxes.json",
    "polygons": f"segment --format coco --polygons {EVERY_MASK}",
    "yolo": "segment --format yolo --prompts points.csv",
    "labels": "segment --format labels --prompts boxes --tile 32 --bands 3,2,1",
    "embedding": "embed --page 1",
}
PROMPTS = {
    "boxes.json": json.dumps(
        {
            "images": [
                {"id": i, "file_name": f"{n}.png", "width": 40, "height": 24} for i, n in enumerate("ab")
            ],
            "categories": [{"id": 3, "name": "cup"}],
            "annotations": [
                {"id": 7 + i, "image_id": i, "category_id": 3, "bbox": [4, 4, 26, 16], "score": 0.5}
                for i in range(2)
            ],
        }
    ),
    "points.csv": "image,x,y,category\na.png,9,9,cup\nb.png,9,9,spoon\n",
    "boxes/a.txt": "2 0.5 0.5 0.5 0.25\n",
    "boxes/b.txt": "0 0.5 0.5 0.25 0.5\n",
}
ROOT = "/data"  # stands for the folder of a job, wherever that is
CHANGED = 1_700_000_000  # the images' time of change


def parameters(function):
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def interface(value):
    """The calls that a public object takes. segment-anything's own objects are only named."""
    if inspect.ismodule(value) or not callable(value):
        return {}
    if not value.__module__.startswith("freesam"):
        return {"is": f"{value.__module__}:{value.__name__}"}
    if not inspect.isclass(value):
        return {"calls": {"": parameters(value)}}
    bases = [base for base in value.__mro__ if base.__module__.startswith(("freesam", "segment_anything"))]
    names = sorted({name for base in bases for name in vars(base) if not name.startswith("_")})
    methods = [name for name in ("__init__", *names) if inspect.isfunction(getattr(value, name))]
    return {"attributes": names, "calls": {name: parameters(getattr(value, name)) for name in methods}}


def python_api():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", ["SamPredictor"]):
            found[f"{module.__name__}:{name}"] = interface(getattr(module, name))
    return found


def program():
    (entry,) = metadata.entry_points(group="console_scripts", name="freesam")
    return entry


def command_line():
    """By command and spelling, what each option and argument takes."""
    group, found = typer.main.get_command(importlib.import_module(program().module).app), {}
    for name, command in group.commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        for one in command.params:
            spellings = [*one.opts, *one.secondary_opts]
            for spelling in [f"#{arguments.index(one)}"] if one in arguments else spellings:
                found[f"{name} {spelling}"] = {
                    "values": 0 if getattr(one, "is_flag", False) else one.nargs,
                    "repeats": one.multiple,
                    "required": one.required,
                    "default": repr(one.default),
                }
    return found


def run_job(name):
    """In the current folder. Gives the exit status and what was printed."""
    command, *options = JOBS[name].split()
    words = ["freesam", command, "in", "-o", name, "--model", str(MODEL), "--device", "cpu", *options]
    with mock.patch.object(sys, "argv", words), contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            program().load()()
        except SystemExit as end:
            return end.code, printed.getvalue()


def _record_jobs(archive):
    """Each job as if it had been killed between its two images."""
    for name, text in PROMPTS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    os.mkdir("in")
    for seed, name in enumerate("ab"):
        blocks = np.random.default_rng(seed).integers(0, 256, (3, 5, 3), np.uint8)
        Image.fromarray(blocks.repeat(8, 0).repeat(8, 1)).save(f"in/{name}.png")
        os.utime(f"in/{name}.png", (CHANGED, CHANGED))
    hashing = mock.Mock(wraps=hashlib.sha256)
    with mock.patch.object(hashlib, "sha256", hashing):
        assert all(run_job(name)[0] == 0 for name in JOBS)
    for entry in Path().glob("*/.freesam/done/*/*.json"):
        if (record := json.loads(entry.read_text()))["name"] != "a":
            for file in (entry, *(Path(entry.parts[0], name) for name in record["files"])):
                file.unlink()
    files = {str(file): file.read_bytes() for file in sorted(Path().rglob("*")) if file.is_file()}
    # A COCO job's stamps depend on its folder, so the texts that they are hashes of are kept.
    texts = {hashlib.sha256(*call.args).hexdigest()[:32]: call.args for call in hashing.call_args_list}
    stamps = [json.loads(content)["stamp"] for name, content in files.items() if "/done/" in name]
    files["stamps.json"] = json.dumps({stamp: texts[stamp][0].decode() for stamp in stamps}).encode()
    for name, content in files.items():
        archive.writestr(name, content.replace(os.getcwdb(), ROOT.encode()))


def use(name, thing):
    """What a pickled object gives for a fixed input."""
    numbers = torch.arange(3 * 32 * 32, dtype=torch.float32).sin()
    pixels = (127 + 127 * numbers).view(32, 32, 3).byte().numpy()
    with torch.no_grad():
        if name.startswith("predictor"):
            thing.set_image(pixels)
            return torch.from_numpy(thing.predict(box=[4, 4, 30, 20], return_logits=True)[0])
        if name == "generator":
            return torch.tensor([max(record["predicted_iou"] for record in thing.generate(pixels))])
        if name.endswith("report"):
            return torch.tensor([thing.embedding_error if name == "check report" else len(thing.swapped)])
        shape = (1, 3, 32, 32) if "encoder" in name else (2, 6, 4, 64) if "grid" in name else (2, 24, 64)
        result = thing(numbers.view(shape))
    return result[0] if isinstance(result, tuple) else result


def _objects():
    import timm.layers
    import timm.models
    import transformers

    from freesam.int8_ops import LLMInt8Linear

    sys.path.append(str(HERE.parent))
    from tiny import tiny_sam

    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 64, "depth": 1, "num_heads": 2, "mlp_ratio": 1}
    stock = partial(tiny_sam, **sizes)
    torch.save(stock().state_dict(), "tiny.pth")
    sam, optimized = freesam.load("tiny.pth", device="cpu"), freesam.optimize(stock())
    optimized.prompt_encoder, optimized.mask_decoder = sam.prompt_encoder, sam.mask_decoder  # a smaller file
    gated = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU, "qk_norm": True}
    config = transformers.ViTConfig(
        image_size=32, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    layers = freesam.optimize(transformers.ViTModel(config)).modules()
    block = next(layer for layer in layers if type(layer).__name__ == "OptimizedViTLayer")
    return {
        "predictor": freesam.SamPredictor(sam),
        "predictor of optimize": freesam.SamPredictor(optimized),
        "generator": freesam.SamAutomaticMaskGenerator(sam, 2, pred_iou_thresh=0, stability_score_thresh=0),
        "fp16 encoder": freesam.load("tiny.pth", device="cpu", precision="fp16").image_encoder,
        "timm blocks": freesam.optimize(timm.models.VisionTransformer(**sizes | gated)).blocks,
        "timm grid blocks": freesam.optimize(
            timm.models.VisionTransformerSAM(**sizes, window_size=3, use_rel_pos=True)
        ).blocks,
        "transformers block": block,
        "int8 layer": LLMInt8Linear(torch.nn.Linear(64, 8)),
        "optimize report": optimized.freesam_report,
        "check report": freesam.check(sam, np.zeros((24, 40, 3), np.uint8), reference=stock()),
    }


def _write_table(name, table):
    rows = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    (HERE / name).write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    os.environ["FREESAM_CACHE"] = "off"
    _write_table("python_api.json", python_api())
    _write_table("command_line.json", command_line())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with zipfile.ZipFile(HERE / "jobs.zip", "w", zipfile.ZIP_DEFLATED) as jobs:
            _record_jobs(jobs)
        objects = _objects()
        torch.save(objects, "objects.pickle")
        shutil.copy("objects.pickle", HERE)
    results = {name: use(name, thing).flatten()[:256].tolist() for name, thing in objects.items()}
    _write_table("objects.json", {name: [round(x, 5) for x in row] for name, row in results.items()})
