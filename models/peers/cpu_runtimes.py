"""The CPU runtimes that freesam is measured against: OpenVINO and ONNX Runtime, from the extra `peers`.

Like the baselines, each maps fp32 images to an fp32 embedding, or to a tuple of SAM 2's levels. It converts
the stock encoder in its first call, for a fixed shape of one image, and runs on as many threads as torch.
"""

import copy
import hashlib
import importlib.metadata
import importlib.util
import os
import tempfile
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from freesam import FreesamError

# These tools report their use over the network, from the moment of their import, unless told not to.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")

Infer = Callable[[np.ndarray], np.ndarray | Sequence[np.ndarray]]  # one output, or all of them


class Peer(ABC):
    """An encoder that another tool converts and runs.

    encoder: a module whose `img_size` is S. calibration: inputs, each 1 x 3 x S x S.
    """

    packages: tuple[str, ...]
    calibrates = False

    def __init__(self, encoder: Any, calibration: Sequence[Tensor] = (), cache: Path | None = None) -> None:
        if missing := self.missing():
            raise FreesamError(f"needs {' and '.join(missing)}: pip install 'freesam[peers]'")
        self.encoder, self.calibration, self.cache = encoder, calibration, cache
        self.infer: Infer | None = None
        self.settings = ""  # known after the first call
        self.saved_s = 0.0  # what the conversion took, if an earlier run made it

    @classmethod
    def missing(cls) -> list[str]:
        return [name for name in cls.packages if importlib.util.find_spec(name) is None]

    @abstractmethod
    def convert(self, folder: Path) -> None:
        """Write the converted model into an empty folder."""

    @abstractmethod
    def open(self, folder: Path, threads: int) -> Infer:
        """Load what `convert` wrote, and fill in `settings`."""

    def recipe(self) -> dict[str, object]:
        """The converter's arguments, which are part of the cache's key."""
        return {}

    def __call__(self, images: Tensor) -> Any:
        if self.infer is None:
            self.infer = self._prepare()
        each = [self.infer(one.numpy()) for one in images.contiguous().split(1)]
        outputs = zip(*([x] if isinstance(x, np.ndarray) else x for x in each), strict=True)
        levels = [torch.from_numpy(x[0] if len(x) == 1 else np.concatenate(x)) for x in outputs]
        return levels[0] if len(levels) == 1 else tuple(levels)

    def describe(self) -> str:
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in self.packages)
        cached = f"; the warm-up includes {self.saved_s:.0f} s of cached conversion" if self.saved_s else ""
        return f"{self.settings} ({versions}){cached}"

    def stock(self) -> tuple[torch.nn.Module, Tensor]:
        """A copy of the encoder on the CPU, and an input to trace it with."""
        size = self.encoder.img_size
        return copy.deepcopy(self.encoder).cpu().eval(), torch.zeros(1, 3, size, size)

    def _key(self) -> str:
        versions = [importlib.metadata.version(name) for name in self.packages]
        digest = hashlib.sha256(repr((versions, self.recipe(), self.encoder)).encode())
        for tensor in (*self.encoder.state_dict().values(), *self.calibration):
            digest.update(repr(tensor.shape).encode())
            digest.update(tensor.cpu().contiguous().numpy().data)
        return f"{type(self).__name__}-{digest.hexdigest()[:16]}"

    def _prepare(self) -> Infer:
        if self.cache is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="freesam-peer-")
        cache = self.cache or Path(self._temporary.name)
        cache.mkdir(parents=True, exist_ok=True)
        folder = cache / self._key()
        if folder.exists():
            self.saved_s = float((folder / "seconds").read_text())
        else:
            # Renamed when whole, so that an interrupted conversion leaves no entry.
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                partial, start = Path(scratch) / "partial", time.perf_counter()
                partial.mkdir()
                self.convert(partial)
                (partial / "seconds").write_text(f"{time.perf_counter() - start}\n")
                partial.rename(folder)
        return self.open(folder, torch.get_num_threads())


class OpenVino(Peer):
    """bf16 where the CPU has it, and fp32 elsewhere."""

    packages: tuple[str, ...] = ("openvino",)
    allows_bf16 = True

    def convert(self, folder: Path) -> None:
        import openvino

        encoder, example = self.stock()
        # The trace fixes the shapes, as intended.
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            model = openvino.convert_model(encoder, example_input=example, input=list(example.shape))
        if self.calibrates:
            import nncf

            images = nncf.Dataset([image.cpu().contiguous().numpy() for image in self.calibration])
            model = nncf.quantize(model, images, subset_size=len(self.calibration), **self.recipe())
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    def open(self, folder: Path, threads: int) -> Infer:
        import openvino

        core = openvino.Core()
        has_bf16 = self.allows_bf16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            # Without this, LATENCY takes at most one thread per core, however many it is given.
            "ENABLE_HYPER_THREADING": True,
        }
        model = core.compile_model(folder / "model.xml", "CPU", options)
        if (used := model.get_property("INFERENCE_NUM_THREADS")) != threads:
            raise FreesamError(f"OpenVINO took {used} threads, and torch has {threads}")
        floats = model.get_property("INFERENCE_PRECISION_HINT").get_type_name().replace("f32", "fp32")
        self.settings = f"{floats}, {used} threads"
        if self.calibrates:
            self.settings = (
                f"{_int8_name()}, {len(self.calibration)}-image calibration, the rest {self.settings}"
            )
        request = model.create_infer_request()
        return lambda image: request.infer([image], share_inputs=True).to_tuple()


class OpenVinoFp32(OpenVino):
    allows_bf16 = False


class OpenVinoInt8(OpenVino):
    """NNCF's static quantization for transformers: SmoothQuant, and the overflow fix where needed."""

    packages = ("openvino", "nncf")
    calibrates = True

    def recipe(self) -> dict[str, object]:
        import nncf

        fix = nncf.OverflowFix.ENABLE if _int8_saturates() else nncf.OverflowFix.DISABLE
        advanced = nncf.AdvancedQuantizationParameters(overflow_fix=fix)
        return {"model_type": nncf.ModelType.TRANSFORMER, "advanced_parameters": advanced}


class OnnxRuntimeInt8(Peer):
    """Dynamic quantization of the linear layers, which is ONNX Runtime's advice for transformers."""

    packages = ("onnxruntime", "onnx", "onnxscript")

    def recipe(self) -> dict[str, object]:
        return {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": _int8_saturates()}

    def convert(self, folder: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        encoder, example = self.stock()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            exported = Path(scratch) / "float.onnx"
            # The exporter folds constants and infers shapes, and opset 20 keeps LayerNorm and GELU whole.
            torch.onnx.export(encoder, (example,), exported, dynamo=True, opset_version=20, verbose=False)
            quantize_dynamic(exported, folder / "model.onnx", **self.recipe())

    def open(self, folder: Path, threads: int) -> Infer:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads still spin between operators, which is fastest, but sleep as soon as a call returns.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self.settings = f"dynamic {_int8_name()}, the rest fp32, {threads} threads"
        name = session.get_inputs()[0].name
        return lambda image: session.run(None, {name: image})


def _int8_saturates() -> bool:
    """x86 without VNNI sums pairs of products in 16 bits. Both tools then use 7-bit weights, as fast as 8."""
    cpu = torch.cpu.get_capabilities()
    return cpu["architecture"] == "x86_64" and not (cpu["avx512_vnni"] or cpu["avx_vnni"])


def _int8_name() -> str:
    return "int8 with 7-bit weights" if _int8_saturates() else "int8"


PEERS: dict[str, type[Peer]] = {
    "openvino": OpenVino,
    "openvino-int8": OpenVinoInt8,
    "onnxruntime-int8": OnnxRuntimeInt8,
}
