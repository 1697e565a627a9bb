"""The formats whose files are JSON objects. Each module `recognises` an object, and gives its `entries`."""

from itertools import islice, product

from freesam.errors import FreesamError
from freesam.io.prompts import amg, createml, grounded_sam, json_files, label_studio, labelme, roboflow, rows
from freesam.io.prompts.entries import Source

# The first that recognises an object has it. Roboflow's and Label Studio's objects can pass for our own rows,
# and our rows may have any other format's fields beside their own.
MODULES = {
    "roboflow": roboflow,
    "label-studio": label_studio,
    "jsonl": rows,
    "coco-results": rows,
    "labelme": labelme,
    "createml": createml,
    "grounded-sam": grounded_sam,
    "amg": amg,
}
_SAMPLE = 100  # the first objects may be damaged, or have no prompts


def detect(source: Source) -> str:
    records = [record for _, record in islice(json_files.records(source), _SAMPLE)]
    for record, (name, module) in product(records, MODULES.items()):
        if isinstance(record, dict) and module.recognises(record):
            return name
    if records:
        cause = f"it is JSON in no known format; freesam's own objects have {rows.NEEDED}"
        raise FreesamError(f"{source.path}: not a prompt file: {cause}")
    return "jsonl"
