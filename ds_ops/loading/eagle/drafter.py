"""Builds the `Drafter` of an EAGLE-3 checkpoint, for a target that it fits."""

from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ds_ops.cache.store import LayerSpec, StoreSpec
from ds_ops.loading.eagle.checkpoint import EagleCheckpoint
from ds_ops.loading.rope import ModuleRope
from ds_ops.loading.weights import read_activation
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter, check_fit
from ds_ops.models.eagle import EagleDecoder
from ds_ops.models.embedding import Embedding
from ds_ops.models.layer import Branch, Layer
from ds_ops.models.linear import Head, Linear
from ds_ops.models.mixers import SelfAttention
from ds_ops.options import Norm, Projection


def read_eagle(checkpoint: EagleCheckpoint, target: Decoder, target_head: Head) -> Drafter:
    """Its weights are copies, dense and in the target's dtype and device. What it lacks, it takes from the target."""
    with torch.inference_mode(False), torch.no_grad():
        return _Builder(checkpoint, target, target_head).drafter()


class _Builder:
    def __init__(self, checkpoint: EagleCheckpoint, target: Decoder, target_head: Head) -> None:
        self._name, self._config = checkpoint.name, checkpoint.config
        self._unread = dict(checkpoint.tensors)
        self._target, self._target_head = target, target_head

    def drafter(self) -> Drafter:
        config, target = self._config, self._target
        check_fit(self._name, "a vocabulary of {} tokens", config.vocabulary, self._target_head.vocabulary)
        taps = self._taps()
        merger, tap_norm, merger_norm = self._merger(len(taps))
        token_input, first = self._first_layer()
        layers = (first, *map(self._later_layer, range(1, len(config.windows))))
        norm = self._norm("norm", config.width)
        decoder = EagleDecoder(
            name="EAGLE-3",
            embedding=Embedding(self._table(), None, None, None, None, 0, None),
            layers=tuple(map(Layer.before, layers, (*layers[1:], None))),
            final_norm=norm if config.norm_output else None,
            output_projection=None,
            ropes={None: self._rope()},
            keeps=StoreSpec(
                tuple(each.mixer.attention.keeps for each in layers if each.mixer.attention),
                target.dtype,
                target.device,
                target.keeps.context,
            ),
            taps=taps,
            merger=merger,
            tap_norm=tap_norm,
            merger_norm=merger_norm,
            token_input=token_input,
            token_norm=self._norm("layers.0.input_layernorm", config.width),
            normed_residual=config.norm_before_residual,
        )
        head, vocabulary = self._head()
        if self._unread:
            raise ValueError(
                f"{self._name} holds {min(self._unread)}, for which an EAGLE-3 drafter with its config.json has no "
                "place: use the config that it was trained with, or another drafter"
            )
        return Drafter(decoder, head, vocabulary, None if config.norm_output else norm)

    def _taps(self) -> tuple[int, ...]:
        layers = len(self._target.layers)
        taps = self._config.taps or (2, layers // 2, layers - 3)
        if (needed := max(taps) if self._config.taps else 3) > layers:
            check_fit(self._name, "{} layers", f"at least {needed}", layers)
        return taps

    def _merger(self, taps: int) -> tuple[Linear, Norm | None, Norm | None]:
        """`fc`, the norm of each tapped state, and the norm of them all."""
        config, stored = self._config, self._unread.get("fc.weight")
        width = config.target_width or (stored.shape[-1] // taps if stored is not None else config.width)
        check_fit(self._name, "a hidden size of {}", width, self._target.layers[0].mixer_branch.output.outputs)
        weight, bias = self._matrix("fc", config.width, taps * width)
        merger_norm = self._norm("input_norm", taps * width) if config.norm_before_fc else None
        if not config.fc_norm:
            return self._linear([(weight, bias)]), None, merger_norm
        # With their weights moved into `fc`, the norms are one launch.
        scales = torch.cat([self._take(f"fc_norm.{tap}.weight", width) for tap in range(taps)])
        return self._linear([(weight.float() * scales, bias)]), Norm(False, None, None, config.eps), merger_norm

    def _first_layer(self) -> tuple[Linear, Layer]:
        """Its Q, K and V read a token and a state side by side. Each half becomes a projection with its own norm."""
        width = self._config.width
        weights, biases = zip(*self._qkv(0, 2 * width), strict=True)
        of_token, of_state = torch.cat(weights).split(width, 1)
        bias = None
        if any(each is not None for each in biases):
            filled = (w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True))
            bias = torch.cat(list(filled))
        return self._linear([(of_token, None)]), self._layer(0, self._linear([(of_state, bias)]), "hidden_norm")

    def _later_layer(self, index: int) -> Layer:
        return self._layer(index, self._linear(self._qkv(index, self._config.width)), "input_layernorm")

    def _qkv(self, index: int, inputs: int) -> list[tuple[Tensor, Tensor | None]]:
        config = self._config
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        stem = f"layers.{index}.self_attn"
        return [self._matrix(f"{stem}.{part}_proj", count * config.head_size, inputs) for part, count in heads.items()]

    def _layer(self, index: int, qkv: Linear, norm: str) -> Layer:
        config, stem = self._config, f"layers.{index}"
        width, head_size = config.width, config.head_size
        norms_heads = f"{stem}.self_attn.q_norm.weight" in self._unread  # as Qwen3 does
        attention = SelfAttention(
            layer=index,
            heads=config.heads,
            keeps=LayerSpec(config.kv_heads, head_size, config.windows[index]),
            scale=head_size**-0.5,
            rope=None,
            softcap=None,
            alibi_slopes=None,
            query_norm=self._norm(f"{stem}.self_attn.q_norm", head_size) if norms_heads else None,
            key_norm=self._norm(f"{stem}.self_attn.k_norm", head_size) if norms_heads else None,
            qkv_by_head=False,
        )
        output = self._linear(
            [self._matrix(f"{stem}.self_attn.o_proj", width, config.heads * head_size)], is_output=True
        )
        inputs = [self._matrix(f"{stem}.mlp.{part}_proj", config.mlp_width, width) for part in ("gate", "up")]
        mlp = Branch(
            self._linear(inputs, activation=read_activation(ACT2FN[config.activation]), gated=True),
            self._linear([self._matrix(f"{stem}.mlp.down_proj", width, config.mlp_width)], is_output=True),
            input_norm=self._norm(f"{stem}.post_attention_layernorm", width),
        )
        return Layer(attention, Branch(qkv, output, input_norm=self._norm(f"{stem}.{norm}", width)), mlp)

    def _table(self) -> Tensor:
        """Drafters are trained on the target's bare table, without the scale that Gemma gives it."""
        config, theirs = self._config, self._target.embedding.table
        if "embed_tokens.weight" not in self._unread:
            check_fit(self._name, "an embedding of width {}", config.width, theirs.shape[1])
            return theirs
        own = self._placed(self._take("embed_tokens.weight", config.vocabulary, config.width))
        return theirs if torch.equal(own, theirs) else own  # most are copies, and larger than the rest together

    def _head(self) -> tuple[Head, Tensor | None]:
        """The head, and the rising tokens of its rows if it has only some."""
        config, theirs = self._config, self._target_head
        tokens = self._draft_tokens()
        if "lm_head.weight" in self._unread:
            weight, bias = self._matrix("lm_head", config.vocabulary if tokens is None else len(tokens), config.width)
            if tokens is not None:
                tokens, order = tokens.sort()
                weight, bias = weight[order], None if bias is None else bias[order]
            head = Head(self._linear([(weight, bias)]), None)
        else:
            check_fit(self._name, "a head of width {}", config.width, theirs.linear.whole_inputs)
            head = theirs._replace(softcap=None)
            if tokens is not None:
                tokens = tokens.sort().values
                rows, [bias] = tokens.to(self._target.device), theirs.linear.projection.biases
                linear = self._linear([(theirs.weight[rows], None if bias is None else bias[rows])])
                head = Head(linear._replace(shard=theirs.linear.shard), None)
        if tokens is None or len(tokens) == config.vocabulary:
            return head, None
        return head, tokens.to(self._target.device, torch.int32)

    def _draft_tokens(self) -> Tensor | None:
        """The target's token for each row of the head. `d2t` holds their offsets, and `t2d` marks them."""
        config, unread = self._config, self._unread
        size = config.draft_vocabulary or (unread["d2t"].numel() if "d2t" in unread else None)
        marks = self._take("t2d", config.vocabulary).cpu() if "t2d" in unread else None
        marked = None if marks is None else marks.nonzero()[:, 0]
        if "d2t" not in unread and size in (None, config.vocabulary) and (size or marked is None):
            return None
        if "d2t" not in unread and marked is not None and size in (None, len(marked)):
            return marked
        offsets = self._take("d2t", size or 0).cpu()
        tokens = offsets.long() + torch.arange(len(offsets), device="cpu")
        faults = {
            f"is of {offsets.dtype}, which rounds offsets": offsets.is_floating_point() and offsets.itemsize < 4,
            f"leads outside the {config.vocabulary} tokens": tokens.min() < 0 or tokens.max() >= config.vocabulary,
            "leads to a token twice": len(tokens.unique()) < len(tokens),
            "disagrees with its t2d": marked is not None
            and size != config.vocabulary
            and not torch.equal(tokens.sort().values, marked),
        }
        for fault, is_found in faults.items():
            if is_found:
                raise ValueError(f"the d2t of {self._name} {fault}: save it with the mapping that it was trained on")
        return tokens

    def _rope(self) -> ModuleRope:
        config, parameters = self._config, dict(self._config.rope)
        try:
            channels = int(config.head_size * min(parameters.pop("partial_rotary_factor"), 1))
            sizes: dict[str, Any] = {"hidden_size": channels, "head_dim": channels, "num_attention_heads": 1}
            settings = LlamaConfig(**sizes, max_position_embeddings=config.positions, rope_parameters=parameters)
            with torch.device("cpu"):
                rotary = LlamaRotaryEmbedding(settings)
        except Exception as error:  # transformers has no one class for a bad setting
            raise ValueError(
                f"transformers cannot compute the rope of {self._name}, {config.rope}: correct its config.json\n{error}"
            ) from error
        return ModuleRope(rotary.to(self._target.device), None)

    def _norm(self, stem: str, width: int) -> Norm:
        return Norm(False, self._placed(self._take(f"{stem}.weight", width)), None, self._config.eps)

    def _linear(self, matrices: list[tuple[Tensor, Tensor | None]], **options: Any) -> Linear:
        weights = tuple(self._placed(weight) for weight, _ in matrices)
        biases = tuple(None if bias is None else self._placed(bias) for _, bias in matrices)
        return Linear(Projection(weights, biases, **options))

    def _matrix(self, stem: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor | None]:
        """The tensors say whether there is a bias, since configs have several fields for that."""
        weight = self._take(f"{stem}.weight", outputs, inputs)
        return weight, self._take(f"{stem}.bias", outputs) if f"{stem}.bias" in self._unread else None

    def _take(self, key: str, *shape: int) -> Tensor:
        if (tensor := self._unread.pop(key, None)) is None:
            raise ValueError(f"{self._name} lacks {key}: give a whole EAGLE-3 drafter, with layers like Llama's")
        if tensor.shape != shape:
            raise ValueError(
                f"{key} of {self._name} is {list(tensor.shape)}, and its config.json makes that {list(shape)}: "
                "use the config that it was trained with"
            )
        return tensor

    def _placed(self, tensor: Tensor) -> Tensor:
        """A copy, so that the file may change or go."""
        return tensor.to(self._target.device, self._target.dtype, copy=True, memory_format=torch.contiguous_format)
