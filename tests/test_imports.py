"""The package's layout: imports run one way."""

import ast
import graphlib
import pickle
import pkgutil
import subprocess
import sys

import pytest
from places import ROOT

import freesam
from freesam import moved

# A part may import those on later lines, and those on its own.
ORDER = [
    "__main__",
    "cli",
    "patching sam2 registry automatic_mask_generator predictor embeddings modeling utils",
    "freesam int8_ops explanation",
    "server",
    "jobs",
    "accuracy",
    "tracking",
    "segmentation",
    "optimization",
    "loader",
    "models",
    "checkpoints",
    "quantize",
    "layers",
    "kernels",
    "io",
    "masks",
    "__init__ data errors memory moved processes torch_state",
]
RANKS = {part: rank for rank, line in enumerate(ORDER) for part in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "freesam").rglob("*.py")
}


def imports_of(path):
    """Also those inside functions, and those for type checkers."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: set(imports_of(path)) for name, path in FILES.items()}
del IMPORTS["freesam.models.graph_pass"]  # forwards an import that older programs have


def rank(module):
    return RANKS[[*module.split("."), "__init__"][1]]


def test_imports_run_down_the_list():
    pairs = [(one, other) for one in IMPORTS for other in IMPORTS[one] & FILES.keys()]
    assert pairs and [(one, other) for one, other in pairs if rank(other) < rank(one)] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({name: found & FILES.keys() for name, found in IMPORTS.items()}).prepare()


@pytest.mark.parametrize(
    "part", ["server", "jobs", "accuracy", "segmentation", "loader", "checkpoints", "quantize"]
)
def test_what_is_for_any_family_imports_none(part):
    found = {other for one in IMPORTS if one.split(".")[1:2] == [part] for other in IMPORTS[one]}
    families = "freesam.models.sam", "segment_anything.modeling"
    assert found and not [name for name in found if name.startswith(families) or name == "segment_anything"]


def test_the_package_uses_no_mocks_and_no_test_imports_another():
    assert not [name for name, found in IMPORTS.items() if any(one.startswith("unittest") for one in found)]
    tests = (ROOT / "tests").rglob("*.py")
    assert not [path for path in tests if any(one.startswith("test_") for one in imports_of(path))]


def test_no_module_shares_a_name_with_a_public_function():
    assert not {module.name for module in pkgutil.iter_modules(freesam.__path__)} & set(freesam.__all__)


@pytest.mark.slow
def test_a_new_process_finds_everything_that_older_pickles_name():
    names = [(f"freesam.{module}", name) for module, names in moved._MOVED.items() for name in names]
    assert ("freesam.models.vit.blocks", "refuse_attentions") in names
    pickles = [
        pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP for module, name in reversed(names)
    ]
    code = f"import pickle; assert all(callable(pickle.loads(one)) for one in {pickles})"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.slow
def test_the_older_import_of_the_graph_pass_registers_its_backend():
    code = "import sys, freesam.models.graph_pass; sys.modules['freesam.optimization.graph_pass.backend']"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
