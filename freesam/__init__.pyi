from . import automatic_mask_generator as automatic_mask_generator
from . import modeling as modeling
from . import predictor as predictor
from . import utils as utils
from .accuracy.compare import check as check
from .accuracy.report import CheckReport as CheckReport
from .automatic_mask_generator import SamAutomaticMaskGenerator as SamAutomaticMaskGenerator
from .embeddings import load_embedding as load_embedding
from .embeddings import save_embedding as save_embedding
from .errors import FreesamError as FreesamError
from .explanation import explain as explain
from .io.images import read_image as read_image
from .jobs.api import embed as embed
from .jobs.api import segment as segment
from .jobs.report import JobReport as JobReport
from .loader import load as load
from .loader import save as save
from .optimization.graph_pass.rewrite import fuse_attention as fuse_attention
from .optimization.swap import optimize as optimize
from .patching import patch as patch
from .predictor import SamPredictor as SamPredictor
from .registry import build_sam as build_sam
from .registry import build_sam_vit_b as build_sam_vit_b
from .registry import build_sam_vit_h as build_sam_vit_h
from .registry import build_sam_vit_l as build_sam_vit_l
from .registry import sam_model_registry as sam_model_registry

__version__: str
