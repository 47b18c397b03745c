"""Tensor parallelism for PyTorch that hides its communication behind the matmuls."""

from fusedtp import functional, plan
from fusedtp._core.layout import Layout
from fusedtp.compare import compare_with_dense
from fusedtp.convert.user_hooks import local_hook
from fusedtp.grid import Grid
from fusedtp.hf.lm.log_probs import token_log_probs
from fusedtp.models import derive_plan, parallelize
from fusedtp.nn.classifier import Classifier, VocabClassifier
from fusedtp.nn.dropout import Dropout
from fusedtp.nn.embedding import Embedding, VocabEmbedding
from fusedtp.nn.fused_loss import LinearCrossEntropyLoss
from fusedtp.nn.intercept import intercept
from fusedtp.nn.linear import ColumnLinear, RowLinear
from fusedtp.nn.loss import CrossEntropyLoss
from fusedtp.nn.norm import LayerNorm, RMSNorm
from fusedtp.nn.patches import PatchEmbedding
from fusedtp.pretrained import from_pretrained
from fusedtp.storage import full_state_dict, load, load_full_state_dict, save

__version__ = "0.1.0"

__all__ = [
    "Classifier",
    "ColumnLinear",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Grid",
    "LayerNorm",
    "Layout",
    "LinearCrossEntropyLoss",
    "PatchEmbedding",
    "RMSNorm",
    "RowLinear",
    "VocabClassifier",
    "VocabEmbedding",
    "compare_with_dense",
    "derive_plan",
    "from_pretrained",
    "full_state_dict",
    "functional",
    "intercept",
    "load",
    "load_full_state_dict",
    "local_hook",
    "parallelize",
    "plan",
    "save",
    "token_log_probs",
]
