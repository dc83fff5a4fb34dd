"""The kernel variants: what each is compiled from, and which are built ahead of time."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

HOPPER = (9, 0)
DTYPES = ("float16", "bfloat16", "float32")
NARROW_HEAD_SIZE, WIDE_HEAD_SIZE = 256, 512  # heads above the first are wide: several warps share their channels
DELTA_HEAD_SIZE, LATENT_RANK = 128, 512
_USUAL_GROUPS = {"fp8": (0, 128), "int8": (0,), "int4": (128,)}  # of each format of quantised weights
# What a build ahead of time can add.
FEATURES = (
    *("softcap", "alibi", "tree", "paged", "ragged", "fp8_cache", *_USUAL_GROUPS),
    *("experts", "mxfp4", "adapters", "delta", "latent"),
)

_STEP_KERNELS = ("embed", "normalize", "activate", "choose", "project", "project_hopper", "project_tiles_hopper")
_LAYER_KERNELS = (*_STEP_KERNELS, "offer", "tree", "move", "expand", "round_tokens", "gate")
_FOLDERS = dict.fromkeys(_LAYER_KERNELS, "layers") | {"mix": "experts", "score": "experts", "adapt": "adapters"}
_FOLDERS |= {"delta_step": "delta", "delta_chunks": "delta"}
_C_TYPES = {"float16": "half", "bfloat16": "nv_bfloat16", "float32": "float", "bool": "bool", None: "void"}


class Variant(NamedTuple):
    """One compiled kernel. Whatever is not a field here is a run-time parameter."""

    kernel: str  # the stem of a .cu file in a folder of csrc
    dtype: str
    head_size: int = 0  # as `padded_head_size` gives it; 0 where the kernel serves every size
    rows: int = 0  # decode only: the query rows (heads of a group x new tokens) that share one pass over K and V
    softcap: bool = False
    alibi: bool = False
    mask: str | None = None  # the mask's dtype
    key_bias: str | None = None  # the key bias's dtype
    paged: bool = False
    tree: bool = False  # the new tokens form a tree
    ragged: bool = False  # each sequence brings its own number of tokens
    weights: str | None = None  # the format of a projection's quantised weights
    group: int = 0  # the inputs that share a scale of those; 0 for a whole row
    fp8_cache: bool = False
    teams: bool = False  # decode only: each SM works on several sequences or heads at once
    latent: bool = False  # decode only: a latent is both key and value, and a rotary key lies beside it

    @property
    def source(self) -> str:
        """The source file, relative to csrc."""
        return f"{_FOLDERS.get(self.kernel, 'attention')}/{self.kernel}.cu"

    @property
    def name(self) -> str:
        """A readable name that no other variant has, such as `decode-bfloat16-d128-rows16-mask_bool`."""
        parts = [
            self.kernel,
            self.dtype,
            self.head_size and f"d{self.head_size}",
            self.rows and f"rows{self.rows}",
            self.softcap and "softcap",
            self.alibi and "alibi",
            self.mask and f"mask_{self.mask}",
            self.key_bias and f"bias_{self.key_bias}",
            self.paged and "paged",
            self.tree and "tree",
            self.ragged and "ragged",
            self.fp8_cache and "fp8_cache",
            self.teams and "teams",
            self.latent and "latent",
            self.weights,
            self.group and f"g{self.group}",
        ]
        return "-".join(str(part) for part in parts if part)

    @property
    def defines(self) -> dict[str, str | int]:
        """The macros that csrc/runtime/variant.cuh reads."""
        return {
            "DS_OPS_ELEMENT": _C_TYPES[self.dtype],
            "DS_OPS_HEAD_SIZE": self.head_size,
            "DS_OPS_ROWS": self.rows,
            "DS_OPS_SOFTCAP": int(self.softcap),
            "DS_OPS_ALIBI": int(self.alibi),
            "DS_OPS_MASK": _C_TYPES[self.mask],
            "DS_OPS_KEY_BIAS": _C_TYPES[self.key_bias],
            "DS_OPS_PAGED": int(self.paged),
            "DS_OPS_TREE": int(self.tree),
            "DS_OPS_RAGGED": int(self.ragged),
            "DS_OPS_FP8_CACHE": int(self.fp8_cache),
            "DS_OPS_TEAMS": int(self.teams),
            "DS_OPS_LATENT": int(self.latent),
            "DS_OPS_WEIGHTS": f"k{(self.weights or 'plain').title()}",
            "DS_OPS_GROUP": self.group,
        }

    def runs_on(self, arch: tuple[int, int]) -> bool:
        """Whether this variant can be compiled for a compute capability."""
        return arch == HOPPER if self.kernel.endswith("_hopper") else arch >= (8, 0)


def padded_head_size(head_size: int) -> int:
    """The `Variant.head_size` that serves a head size: a matrix instruction takes 16 channels at a time."""
    return -(-head_size // 16) * 16 if head_size <= NARROW_HEAD_SIZE else WIDE_HEAD_SIZE


def decode_rows(head_size: int, has_tables: bool = False, fp8_cache: bool = False) -> tuple[int, ...]:
    """The choices for `Variant.rows`. Above a head size of 128, or 64 on an FP8 cache, the largest lacks registers.

    A paged, tree or ragged variant `has_tables` of its own in shared memory.
    """
    if head_size > (192 if has_tables else NARROW_HEAD_SIZE) or (fp8_cache and head_size > 128):
        return (16,)  # more would not fit the shared memory of the smallest Ampere parts
    return (16, 32, 64) if head_size <= 128 >> fp8_cache else (16, 32)


def fitting_rows(rows: int, head_size: int, has_tables: bool, fp8_cache: bool = False) -> int:
    """The smallest of `decode_rows` that holds that many, or else the largest."""
    tiles = decode_rows(head_size, has_tables, fp8_cache)
    return next((tile for tile in tiles if tile >= rows), tiles[-1])


def has_teams(arch: tuple[int, int], head_size: int, rows: int) -> bool:
    """Whether decode on an FP8 cache has a variant with `teams`, each with one warp's rows and its own stages."""
    return arch == HOPPER and head_size <= 128 and 0 < rows <= 16


def model_variants(
    arch: tuple[int, int], dtype: str, head_size: int, softcap: bool = False, alibi: bool = False, is_fused: bool = True
) -> list[Variant]:
    """The variants that generation needs for a model, with and without padding."""
    size, is_half = padded_head_size(head_size), dtype != "float32"
    fused = ("append", *_STEP_KERNELS) if is_fused else ()
    variants = [Variant(kernel, dtype) for kernel in fused if is_half or not kernel.startswith("project")]
    variants = [variant for variant in variants if variant.runs_on(arch)]
    prefill = _prefill_kernel(arch, dtype, size)
    for mask in (None, "bool"):
        variants.append(Variant(prefill, dtype, size, 0, softcap, alibi, mask))
        variants += [
            Variant("decode", dtype, size, rows, softcap, alibi, mask) for rows in decode_rows(size) if is_half
        ]
    return variants


def batching_variants(
    arch: tuple[int, int], dtype: str, head_size: int, group: int, softcap: bool = False, alibi: bool = False
) -> list[Variant]:
    """What a `Batcher` needs beyond `model_variants`, for `group` query heads to a KV head."""
    is_half = dtype != "float32"
    prefill = _prefill_kernel(arch, dtype, head_size)
    attention = Variant(prefill, dtype, padded_head_size(head_size), 0, softcap, alibi, paged=True)
    chunks = [Variant("append", dtype, paged=True), attention]
    decode = [attention._replace(kernel="decode", rows=fitting_rows(group, head_size, True))] if is_half else []
    ragged = [variant._replace(ragged=True) for variant in chunks + decode]
    return [*(decode or chunks), *ragged, Variant("partition", "float32"), Variant("choose", "float32")]


def for_cache(plain: Iterable[Variant], arch: tuple[int, int], is_fp8: bool) -> list[Variant]:
    """The variants that do the work of these on a cache that may be FP8."""

    def twin(variant: Variant) -> Variant:
        if variant.kernel == "move":
            return variant._replace(dtype="float16", fp8_cache=True)  # codes are the same in any model
        rows = variant.rows and fitting_rows(variant.rows, variant.head_size, False, True)
        return variant._replace(rows=rows, fp8_cache=bool(variant.head_size) or variant.kernel == "append")

    if not is_fp8:
        return list(dict.fromkeys(plain))
    twins = list(dict.fromkeys(map(twin, plain)))
    chains = (variant for variant in twins if not variant.tree)
    return twins + [each._replace(teams=True) for each in chains if has_teams(arch, each.head_size, each.rows)]


def quantized_variants(arch: tuple[int, int], dtype: str, weights: str, group: int) -> list[Variant]:
    """What weights of one format need beyond `model_variants`."""
    kernels = ["expand"] if dtype == "float32" else ["expand", "project", "project_hopper"]
    variants = [Variant(kernel, dtype, weights=weights, group=group) for kernel in kernels]
    if weights == "fp8" and group in (0, 128) and dtype != "float32" and arch == HOPPER:
        variants += [Variant("round_tokens", dtype), variants[0]._replace(kernel="project_tiles_hopper")]
    return [variant for variant in variants if variant.runs_on(arch)]


def expert_variants(dtype: str, weights: str | None = None, group: int = 0) -> list[Variant]:
    """What experts of one format need beyond `model_variants`."""
    return [] if dtype == "float32" else [Variant("mix", dtype, weights=weights, group=group), Variant("score", dtype)]


def delta_variants(dtype: str) -> list[Variant]:
    """What a model with gated delta nets needs beyond `model_variants`."""
    kernels = ("delta_step",) if dtype == "float32" else ("delta_step", "delta_chunks")
    return [*(Variant(kernel, dtype, DELTA_HEAD_SIZE) for kernel in kernels), Variant("gate", dtype)]


def latent_variants(dtype: str, paged: bool = False) -> list[Variant]:
    """What the steps of latent attention need: in `generate` with and without padding, or else in a `Batcher`."""
    if dtype == "float32":
        return []
    around = Variant("latent", dtype, paged=paged)
    decode = around._replace(kernel="decode", head_size=LATENT_RANK, rows=16, latent=True)
    if paged:
        return [around, decode, around._replace(ragged=True), decode._replace(ragged=True)]
    return [around, decode, decode._replace(mask="bool")]


def adapter_variants(dtype: str) -> list[Variant]:
    return [] if dtype == "float32" else [Variant("adapt", dtype)]


def speculation_variants(dtype: str) -> list[Variant]:
    """What `generate` needs beyond `model_variants` to draft and check a chain of tokens."""
    return [Variant("offer", dtype), Variant("tree", "float32")]


def prebuilt_variants(arch: tuple[int, int], dtype: str, head_size: int, features: Collection[str]) -> list[Variant]:
    """What `python -m ds_ops build` compiles: a plain model's variants, and those for each of some `FEATURES`."""
    variants = [*model_variants(arch, dtype, head_size), *speculation_variants(dtype)]
    plain = [variant for variant in variants if variant.head_size]
    if "softcap" in features:
        variants += [variant._replace(softcap=True) for variant in plain]
    if "alibi" in features:
        variants += [variant._replace(alibi=True) for variant in plain]
        # Padding that is not on the left is taken out of the distances by a key bias.
        variants += [variant._replace(alibi=True, key_bias="float32") for variant in plain if variant.mask]
    checks_trees = "prefill_portable" if dtype == "float32" or head_size > NARROW_HEAD_SIZE else "decode"
    attention = [variant for variant in variants if variant.head_size and not variant.key_bias]
    attention = [variant for variant in attention if variant.rows in (0, *decode_rows(head_size, True))]
    if "tree" in features:
        variants.append(Variant("move", dtype))
        variants += [variant._replace(tree=True) for variant in attention if variant.kernel == checks_trees]
    cached = [Variant("append", dtype), *attention]
    if "paged" in features:
        paged = [variant._replace(paged=True) for variant in cached]
        variants += paged
        cached += paged
    if "ragged" in features:
        variants.append(Variant("partition", "float32"))
        if dtype != "float32":  # a Batcher's penalties and grammars give scores in float32
            variants.append(Variant("choose", "float32"))
        variants += [variant._replace(ragged=True) for variant in cached]
    if "fp8_cache" in features and head_size <= NARROW_HEAD_SIZE:
        variants += [variant for variant in for_cache(variants, arch, True) if variant.fp8_cache]
    kinds = [(name, group) for name, groups in _USUAL_GROUPS.items() if name in features for group in groups]
    variants += [each for kind in kinds for each in quantized_variants(arch, dtype, *kind)]
    if "experts" in features:
        variants += expert_variants(dtype) + [each for kind in kinds for each in expert_variants(dtype, *kind)]
    if "mxfp4" in features:
        variants += expert_variants(dtype, "mxfp4", 32)
    if "adapters" in features:
        variants += adapter_variants(dtype)
    if "delta" in features:
        variants += delta_variants(dtype)
    if "latent" in features:
        variants += latent_variants(dtype) + (latent_variants(dtype, paged=True) if "paged" in features else [])
    return variants


def _prefill_kernel(arch: tuple[int, int], dtype: str, head_size: int) -> str:
    on_hopper = dtype != "float32" and arch == HOPPER and head_size <= NARROW_HEAD_SIZE
    return "prefill_hopper" if on_hopper else "prefill_portable"
