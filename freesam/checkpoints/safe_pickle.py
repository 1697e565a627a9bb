"""Reading a file from `torch.save` without importing or calling anything that its pickle names.

Every name in the pickle becomes a new, empty class that only records its arguments. The tensors are built
afterwards from those records.

It reads what torch's `weights_only` and `safe_globals` cannot. Before torch 2.10 a crafted file corrupts
their memory (CVE-2026-24747), and from 2.16 they refuse the format of torch 1.5 and earlier.
"""

import functools
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from freesam.errors import FreesamError, first_line

_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DEPTH = 4  # of dictionaries around a tensor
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
    """Whether ordinary data pickles to this call. Safety does not depend on it: nothing is ever called."""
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


class _Storage(NamedTuple):
    key: str
    kind: str  # the name of its class
    elements: int


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")  # of Python 2's strings, as in torch.load
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        return type("Record", (_Record,), {"origin": (_PYTHON_2.get(module, module), name)})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # before the zip format, a module's class came with its source
            return pid[1]
        _, kind, key, _, elements, *view = pid
        if any(view):
            raise ValueError("it is in the format of torch 0.3 or earlier")
        storage = _Storage(key, kind.origin[1], elements)
        self.storages.setdefault(key, storage)
        return storage


class _Tensors:
    """Builds the tensors that records describe. `read` returns a storage's bytes."""

    def __init__(self, read: Callable[[str], torch.Tensor]) -> None:
        self._read = functools.cache(read)  # tensors may share a storage

    def _tensor(self, storage: _Storage, offset: int, size: Any, stride: Any) -> torch.Tensor | None:
        if storage.kind not in _DTYPES:
            return None
        if 0 in size:
            return torch.empty(size, dtype=_DTYPES[storage.kind], device="cpu")
        values = self._read(storage.key).view(_DTYPES[storage.kind])
        last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        if offset < 0 or last >= len(values):
            raise ValueError("a tensor extends beyond its data")
        return values.as_strided(size, stride, int(values.storage_offset()) + offset)

    def resolve(self, thing: Any, depth: int = 0) -> Any:
        """`thing` with its dictionaries and tensors rebuilt, down to a depth of `_DEPTH`."""
        if isinstance(thing, _Record):
            origin, args = thing.origin, thing.args
            if origin == ("torch._tensor", "_rebuild_from_type_v2"):  # a tensor that has attributes
                origin, args = args[0].origin, args[2]
            if origin == ("torch._utils", "_rebuild_tensor_v2"):
                return self._tensor(*args[:4])
            if origin[0] == "torch._utils" and origin[1].startswith("_rebuild_parameter"):
                return self.resolve(args[0], depth)
            if isinstance(thing.state, dict) and "_modules" in thing.state:
                return PickledModule()
            thing = thing.entries or thing
        if isinstance(thing, dict) and depth < _DEPTH:
            return {key: self.resolve(value, depth + 1) for key, value in thing.items()}
        return thing


class PickledModule:
    """A placeholder for a pickled nn.Module, whose code is not in the file."""


def _mapped(path: Path) -> torch.Tensor:
    """The file's bytes, copied on write."""
    return torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8, device="cpu")


def load_archive(path: Path) -> object:
    """What `torch.load` gives for a zip archive, with placeholders for all but dictionaries, tensors and
    plain values."""
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        root, whole = name.removesuffix("data.pkl"), _mapped(path)
        if f"{root}byteorder" in archive.namelist() and archive.read(f"{root}byteorder") != b"little":
            raise FreesamError("it was saved on a big-endian machine: save its weights as safetensors")

        def read(key: str) -> torch.Tensor:
            entry = archive.getinfo(f"{root}data/{key}")
            # An entry's header is 30 bytes, which end with the lengths of the two fields that follow it.
            fields = entry.header_offset + 30
            start = fields + sum(struct.unpack("<HH", bytes(whole[fields - 4 : fields].tolist())))
            if entry.compress_type != zipfile.ZIP_STORED or start % 16:  # another program has repacked it
                return torch.frombuffer(bytearray(archive.read(entry)), dtype=torch.uint8)
            return whole[start : start + entry.file_size]

        with archive.open(name) as file:
            return _Tensors(read).resolve(_Unpickler(file).load())


def load_legacy(path: Path) -> object:
    """As `load_archive`, for torch's format before 1.6. Raises EOFError if the file is cut short.

    That format is five pickles: a magic number, a version, the machine, the content and the storages' keys.
    Each storage follows, as its number of elements in eight bytes and then those elements.
    """
    places, size = {}, path.stat().st_size
    with path.open("rb") as file:
        try:
            if _Unpickler(file).load() != _LEGACY_MAGIC:
                raise FreesamError("it is a pickle that torch.save did not write")
            for _ in range(2):
                _Unpickler(file).load()
            unpickler = _Unpickler(file)
            content, keys = unpickler.load(), _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            if "truncated" in str(error):
                raise EOFError from error
            raise FreesamError(f"the pickle is damaged: {first_line(error)}") from error
        for key in keys:
            storage, start = unpickler.storages[key], file.tell() + 8
            places[key] = slice(start, start + storage.elements * _element_size(storage.kind))
            if places[key].stop > size:
                raise EOFError
            if int.from_bytes(file.read(8), "little") != storage.elements:
                raise FreesamError("the file is damaged: a tensor's data has the wrong length")
            file.seek(places[key].stop)

        def read(key: str) -> torch.Tensor:  # not mapped, since this format aligns nothing
            values = torch.empty(places[key].stop - places[key].start, dtype=torch.uint8, device="cpu")
            file.seek(places[key].start)
            file.readinto(values.numpy().data)
            return values

        return _Tensors(read).resolve(content)


def _element_size(kind: str) -> int:
    if kind in _DTYPES:
        return _DTYPES[kind].itemsize
    return 4 if kind == "QInt32Storage" else 1  # quantized, or untyped and counted in bytes
