"""DeepSpeed's op classes. Their long argument lists end here."""

from ds_ops.op_binding.softmax import SoftmaxOp
from ds_ops.op_binding.softmax_context import SoftmaxContextOp
from ds_ops.op_binding.workspace import WorkspaceOp

__all__ = ["SoftmaxContextOp", "SoftmaxOp", "WorkspaceOp"]
