"""SAM 1's row of the registry."""

from freesam.checkpoints.tensors import Tensors
from freesam.models.decoder.runner import runner_of
from freesam.models.family import Family, Model
from freesam.models.sam import convert, read, record, sizes
from freesam.models.sam.segmenter import SamSegmenter


class SamFamily(Family):
    read = staticmethod(read.read_sam)
    convert = staticmethod(convert.convert_sam)
    architecture = staticmethod(record.architecture_of)
    blank = staticmethod(record.blank_sam)

    def recognizes(self, tensors: Tensors) -> bool:
        return True  # tried last: `read` reports what else the checkpoint is, or what it lacks

    def owns(self, model: object) -> bool:
        # Not by class: forks such as SAM-HQ and MobileSAM have their own.
        return all(hasattr(model, part) for part in ("image_encoder", "prompt_encoder", "mask_decoder"))

    def segmenter(self, model: Model) -> SamSegmenter:
        return SamSegmenter(model)

    def require_size(self, name: str, source: object, model: Model) -> None:
        encoder = model.image_encoder
        sizes.require_size(name, source, encoder.pos_embed.shape[-1], len(encoder.blocks))

    def slow_decoder_reason(self, model: Model) -> str | None:
        return runner_of(model).unsupported_reason
