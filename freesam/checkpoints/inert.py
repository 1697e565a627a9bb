"""Reading a torch archive whose pickle holds more than tensors, without importing or calling what it names.

Every name in the pickle becomes a new, empty class that only records its arguments. The tensors are built
afterwards from those records.
"""

import pickle
import struct
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from freesam.errors import FreesamError

_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
}
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg", "commands": "subprocess"}
_DATA_MODULES = {"collections", "copyreg", "datetime", "decimal", "fractions", "re", "types", "uuid"}
_DATA_NAMES = {
    *("bytearray", "bytes", "complex", "dict", "frozenset", "getattr", "list", "range", "set", "slice"),
    *("Namespace", "Path", "PosixPath", "PurePosixPath", "PureWindowsPath", "Random", "WindowsPath"),
    *("array", "device", "dtype", "encode", "getLogger", "partial", "scalar"),
}


def _refusal(what: str) -> FreesamError:
    return FreesamError(f"the pickle wants to run code ({what[:80]!r}), which freesam never does")


def _rebuilds_data(module: str, name: str) -> bool:
    """Whether saving ordinary objects gives this call. Safety does not rest on it: no call is ever made."""
    library = module.partition(".")[0]
    if library in _DATA_MODULES or name in _DATA_NAMES:
        return True
    return library not in sys.stdlib_module_names and not name[:1].islower()


class _Record:
    origin = ("", "")
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Record":
        record = super().__new__(cls)
        record.entries = {}
        return record

    def __init__(self, *args: Any) -> None:  # runs for a call, not for an instance that is only restored
        if not _rebuilds_data(*self.origin):
            raise _refusal(".".join(self.origin))
        self.args = args

    def __call__(self, *args: Any) -> None:
        raise _refusal(f"the result of {'.'.join(self.origin)}")

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        """A list's items are not needed."""

    extend = add = append


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Record", (_Record,), {"origin": (_PYTHON_2.get(module, module), name)})

    def persistent_load(self, pid: Any) -> Any:
        return pid


class _Archive:
    """The tensors that records stand for, mapped from the file (copy on write)."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, root: str) -> None:
        self.archive, self.root = archive, root
        self.file = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)

    def _bytes(self, key: str) -> torch.Tensor:
        entry = self.archive.getinfo(f"{self.root}data/{key}")
        # An entry's header is 30 bytes, which end with the lengths of the two fields that follow it.
        fields = entry.header_offset + 30
        start = fields + sum(struct.unpack("<HH", bytes(self.file[fields - 4 : fields].tolist())))
        if entry.compress_type != zipfile.ZIP_STORED or start % 8:  # another program has repacked it
            return torch.frombuffer(bytearray(self.archive.read(entry)), dtype=torch.uint8)
        return self.file[start : start + entry.file_size]

    def _tensor(self, storage: Any, offset: int, size: Any, stride: Any) -> torch.Tensor | None:
        _, kind, key, _, count = storage
        if kind.origin[1] not in _DTYPES or not count:
            return None
        values = self._bytes(key).view(_DTYPES[kind.origin[1]])
        last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        if offset < 0 or last >= len(values):
            raise ValueError("a tensor reaches beyond its data")
        return values.as_strided(size, stride, int(values.storage_offset()) + offset)

    def resolve(self, thing: Any, depth: int = 0) -> Any:
        """`thing` with its dictionaries and float tensors made real. Weights never lie deep."""
        if isinstance(thing, _Record):
            if thing.origin == ("torch._utils", "_rebuild_tensor_v2"):
                return self._tensor(*thing.args[:4])
            if thing.origin == ("torch._utils", "_rebuild_parameter"):
                return self.resolve(thing.args[0], depth)
            if isinstance(thing.state, dict) and "_modules" in thing.state:
                return PickledModule()
            thing = thing.entries or thing
        if isinstance(thing, dict) and depth < 4:
            return {key: self.resolve(value, depth + 1) for key, value in thing.items()}
        return thing


class PickledModule:
    """Marks the place of a whole nn.Module, whose behaviour lies in code that the file does not hold."""


def load_inertly(path: Path) -> object:
    """What `torch.load` gives, with placeholders for all but dictionaries, float tensors and plain values."""
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            content = _Unpickler(file).load()
        return _Archive(path, archive, name.removesuffix("data.pkl")).resolve(content)
