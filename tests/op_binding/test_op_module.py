"""DeepSpeed's single op classes under `install(ops=True)`, and what installing changes."""

import pytest
import torch
from deepspeed.ops.transformer.inference import DeepSpeedInferenceConfig, DeepSpeedTransformerInference, op_binding
from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention
from deepspeed.ops.transformer.inference.ds_mlp import DeepSpeedMLP
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp
from deepspeed.ops.transformer.inference.op_binding.bias_add import BiasAddOp
from deepspeed.ops.transformer.inference.op_binding.bias_gelu import BiasGeluOp
from deepspeed.ops.transformer.inference.op_binding.bias_relu import BiasReluOp
from deepspeed.ops.transformer.inference.op_binding.bias_residual import BiasResidualOp
from deepspeed.ops.transformer.inference.op_binding.einsum_sec_sm_ecm import EinsumSecSmEcmOp
from deepspeed.ops.transformer.inference.op_binding.gated_activation import GatedActivationOp
from deepspeed.ops.transformer.inference.op_binding.layer_norm import LayerNormOp
from deepspeed.ops.transformer.inference.op_binding.moe_res_matmul import MoEResMatmulOp
from deepspeed.ops.transformer.inference.op_binding.pad_transform import PadTransformOp
from deepspeed.ops.transformer.inference.op_binding.pre_rms_norm import PreRMSNormOp
from deepspeed.ops.transformer.inference.op_binding.rms_norm import RMSNormOp
from deepspeed.ops.transformer.inference.op_binding.vector_add import VectorAddOp
from deepspeed.ops.transformer.inference.op_binding.workspace import InferenceContext, WorkspaceOp
from deepspeed.utils.types import ActivationFuncType, NormType

import ds_ops
from tests import oracle
from tests.op_binding.conftest import ExtensionBuilt
from tests.op_binding.deepspeed_layers import ACTIVATIONS, normalized
from tests.op_binding.rig import on_the_kernels, usual_dtype

WIDTH = 128
GELU, GATED_GELU, GATED_SILU = ActivationFuncType.GELU, ActivationFuncType.GATED_GELU, ActivationFuncType.GATED_SILU


def config_of(dtype, **settings):
    return DeepSpeedInferenceConfig(WIDTH, heads=2, dtype=dtype, **settings)


def gated(x, kind):
    return x[..., : WIDTH // 2] * ACTIVATIONS[kind](x[..., WIDTH // 2 :])


# A class, a call of its op, and the definition. x and y are [B, S, width], and w and b are [width].
POINTWISE = {
    "bias": (BiasAddOp, lambda op, x, y, w, b: op(x, b), lambda x, y, w, b: x + b),
    "gelu": (BiasGeluOp, lambda op, x, y, w, b: op(x, b), lambda x, y, w, b: ACTIVATIONS[GELU](x + b)),
    "relu": (BiasReluOp, lambda op, x, y, w, b: op(x, b), lambda x, y, w, b: (x + b).clamp(min=0)),
    "residual": (BiasResidualOp, lambda op, x, y, w, b: op(x, y, b), lambda x, y, w, b: x + b + y),
    "residual, no bias": (BiasResidualOp, lambda op, x, y, w, b: op(x, y, torch.ones(1)), lambda x, y, w, b: x + y),
    "vector": (VectorAddOp, lambda op, x, y, w, b: op(x, y, 0.3), lambda x, y, w, b: 0.3 * x + y),
    "gated gelu": (
        GatedActivationOp,
        lambda op, x, y, w, b: op(x, b, GATED_GELU),
        lambda x, y, w, b: gated(x + b, GATED_GELU),
    ),
    "gated silu": (
        GatedActivationOp,
        lambda op, x, y, w, b: op(x, b, GATED_SILU),
        lambda x, y, w, b: gated(x + b, GATED_SILU),
    ),
    "layer norm": (LayerNormOp, lambda op, x, y, w, b: op(x, w, b, 0.1), lambda x, y, w, b: normalized(x, w, b, 0.1)),
    "rms norm of rows": (
        RMSNormOp,
        lambda op, x, y, w, b: op(x[0], w, 0.1),
        lambda x, y, w, b: normalized(x[0], w, None, 0.1, centred=False),
    ),
    "rms norm of a sum": (
        PreRMSNormOp,
        lambda op, x, y, w, b: torch.stack(op(x, y, w, 0.1)),
        lambda x, y, w, b: torch.stack([normalized(x + y, w, None, 0.1, centred=False), x + y]),
    ),
}


def random_inputs(device, dtype):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype) for shape in ((2, 9, WIDTH), (2, 9, WIDTH), WIDTH, WIDTH)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_op_follows_its_definition_and_leaves_its_arguments(ops_installed, device, name, dtype):
    kind, call, defined = POINTWISE[name]
    with on_the_kernels(device.type == "cuda" and "norm" in name):
        output = call(kind(config_of(dtype)), *(inputs := random_inputs(device, dtype)))
    assert all(map(torch.equal, inputs, random_inputs(device, dtype)))
    oracle.assert_accurate(output, lambda dtype: defined(*(tensor.to(dtype) for tensor in inputs)))


@pytest.mark.parametrize("mlp_after_attn", [True, False])
def test_the_ranks_shares_of_a_layers_output_add_up_to_it(ops_installed, device, mlp_after_attn):
    x, attended, attention_bias, final_bias = random_inputs(device, torch.float32)
    op = op_binding.ResidualAddOp(config_of(torch.float32, mp_size=2, mlp_after_attn=mlp_after_attn))
    mlp = torch.randn(2, *x.shape).to(x)
    # Only attention that the MLP reads has been summed over the ranks by now.
    seen = (attended, attended) if mlp_after_attn else (attended * 0.25, attended * 0.75)
    shares = [op(mlp[rank], x.clone(), True, seen[rank], None, attention_bias, final_bias) for rank in range(2)]
    torch.testing.assert_close(sum(shares), x + attended + attention_bias + mlp.sum(0) + final_bias)


def test_deepspeeds_attention_ops_and_its_context_are_ours(ops_installed, device):
    config = config_of(usual_dtype(device))
    workspace = WorkspaceOp()  # its config says float16
    workspace.allocate_workspace(WIDTH, 2, 5, 4, 1, 1, False, 0, 16, 1)
    qkv = torch.randn(2, 5, 3 * WIDTH).to(device, config.dtype)
    with on_the_kernels(device.type == "cuda"):
        output, keys, _ = op_binding.SoftmaxContextOp(config)(
            qkv, None, 2, -1, 64**-0.25, True, 0, 1, None, True, None, None
        )
    q, k, v = qkv.unflatten(2, (3, 2, 64)).unbind(2)
    oracle.assert_accurate(output, lambda dtype: oracle.attention(q.to(dtype), k, v, causal=True).flatten(2))
    assert torch.equal(keys, k.transpose(1, 2))

    context = InferenceContext.Instance()
    assert context is ds_ops.InferenceContext.Instance() and context.current_tokens() == 6
    assert torch.equal(workspace.repeat_kv_cache(2, 2)[0], k.transpose(1, 2).repeat_interleave(2, 0))
    workspace.release_workspace()
    assert context.get_kv_cache() is None and workspace.retake_workspace()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("pad_transform_fp16", lambda x, w: PadTransformOp()(x, x, x, 2, False)),
        ("einsum_sec_sm_ecm_fp32", lambda x, w: EinsumSecSmEcmOp(config_of(x.dtype))(x, w)),
        ("moe_res_matmul", lambda x, w: MoEResMatmulOp()(x, x, x)),
        ("vector_matmul_int8", lambda x, w: op_binding.VectorMatMulOp(config_of(torch.int8))(x, w)),
        ("fused_gemm_gelu_int8", lambda x, w: op_binding.GELUGemmOp(config_of(torch.int8))(x, w, w[0], w)),
        ("qkv_gemm for int8", lambda x, w: DeepSpeedTransformerInference(config_of(torch.int8))(x)),
        ("mlp_gemm for int8", lambda x, w: op_binding.MLPGemmOp(config_of(torch.int8))(x, x, w, w)),
        ("linear_layer for int8", lambda x, w: op_binding.LinearOp(config_of(torch.int8))(x, w.char(), w, 0, 0, 2)),
        ("linear_layer with do_flash_attn", lambda x, w: op_binding.LinearOp(config_of(x.dtype))(x, w, w, 0, True, 2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_op_that_is_not_provided_raises_by_name(ops_installed, device, name, call):
    with pytest.raises(NotImplementedError, match=f"ds_ops does not provide DeepSpeed's (op )?{name}"):
        call(torch.ones(1, 2, WIDTH, device=device), torch.ones(WIDTH, WIDTH, device=device))


def test_bad_input_is_named(ops_installed, device):
    x, _, w, b = random_inputs(device, torch.float32)
    with pytest.raises(ValueError, match=r"input of vector_matmul must be \[B, S, width\], and is \[9, 128\]"):
        op_binding.VectorMatMulOp(config_of(x.dtype))(x[0], w.diag())
    with pytest.raises(ValueError, match="gated_activation takes GATED_GELU or GATED_SILU"):
        GatedActivationOp()(x, b, GELU)
    unknown = op_binding.MLPGemmOp(config_of(x.dtype, mlp_act_func_type=ActivationFuncType.UNKNOWN))
    with pytest.raises(ValueError, match="ActivationFuncType must be GELU, ReLU, GATED_GELU or GATED_SILU"):
        unknown(x, x, w.diag(), w.diag(), b, b, w, b)


@pytest.mark.parametrize("kind", [op_binding.MLPGemmOp, op_binding.ResidualAddOp])
def test_a_subclass_of_an_op_keeps_its_own_forward(ops_installed, kind):
    class Doubling(kind):
        def forward(self, x):
            return 2 * x

    assert Doubling(config_of(torch.float32, norm_type=NormType.RMSNorm))(3) == 6


def deepspeeds_state():
    classes = BaseOp, InferenceContext, DeepSpeedTransformerInference, DeepSpeedSelfAttention, DeepSpeedMLP
    return [dict(vars(each)) for each in (*classes, op_binding.MLPGemmOp, op_binding.ResidualAddOp)]


def test_a_plain_install_neither_takes_the_ops_nor_gives_them_back(fresh_deepspeed):
    before = deepspeeds_state()
    ds_ops.install()
    assert deepspeeds_state() == before
    ds_ops.install(ops=True)
    ds_ops.install()
    assert torch.equal(VectorAddOp()(torch.ones(2), torch.ones(2), 2.0), torch.full((2,), 3.0))


def test_one_uninstall_gives_deepspeed_its_own_ops_back(fresh_deepspeed):
    before = deepspeeds_state()
    ds_ops.install(ops=True)
    ds_ops.install(ops=True)
    WorkspaceOp()
    ds_ops.uninstall()
    assert deepspeeds_state() == before
    with pytest.raises(ExtensionBuilt):
        VectorAddOp()


def test_an_extension_and_a_workspace_that_were_in_use_are_set_aside_and_restored(fresh_deepspeed, monkeypatch):
    extension, workspace = object(), object()
    monkeypatch.setattr(BaseOp, "inference_module", extension)
    monkeypatch.setattr(DeepSpeedTransformerInference, "workspace", workspace)
    ds_ops.install(ops=True)
    DeepSpeedTransformerInference(config_of(torch.float32, max_out_tokens=7)).allocate_workspace((1, 3))
    assert ds_ops.InferenceContext.Instance().get_max_tokens_num() == 7
    ds_ops.uninstall()
    assert BaseOp.inference_module is extension and DeepSpeedTransformerInference.workspace is workspace
