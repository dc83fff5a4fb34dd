"""Small EAGLE-3 checkpoints for a given target, and their arithmetic as the published description has it."""

import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, linear, silu

LAYOUTS = ("original", "speculators")
HEADS, KV_HEADS, HEAD_SIZE, MLP_WIDTH, EPS = 4, 2, 64, 160, 1e-5


@dataclass(frozen=True, kw_only=True)
class Eagle:
    """A drafter's settings and weights. `eagle_for` makes one."""

    taps: tuple[int, ...] | None = None  # the target's layers whose inputs it reads
    width: int | None = None  # by default the target's
    layers: int = 1
    draft_vocabulary: int | None = 80  # None for all the target's tokens
    own_embedding: bool = False
    own_head: bool = True
    biases: bool = False
    head_norms: bool = False  # of Q and K, as in Qwen3
    window: int | None = None
    theta: float = 10000.0
    slowdown: float = 1.0  # the factor of linear rope scaling
    rotated: float = 1.0  # the share of a head's channels
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    weights: dict = field(default_factory=dict, repr=False)  # with the embedding and the head, own or not

    @property
    def tokens(self):
        """The target's token for each row of the head."""
        rows = torch.arange(len(self.weights["lm_head.weight"]))
        return rows + self.weights.get("d2t", 0)

    def to(self, dtype):
        cast = {key: each.to(dtype) if each.is_floating_point() else each for key, each in self.weights.items()}
        return replace(self, weights=cast)

    def merge(self, tapped):
        if self.fc_norm:
            parts = tapped.chunk(len(self.taps), -1)
            tapped = torch.cat([self._norm(f"fc_norm.{tap}", part) for tap, part in enumerate(parts)], -1)
        return self._linear("fc", self._norm("input_norm", tapped) if self.norm_before_fc else tapped)

    def __call__(self, states, tokens, positions=None, sees=None):
        """The next states and the logits of the entries (states [B, S, width], tokens [B, S]), from no cache."""
        order = torch.arange(tokens.shape[1])
        positions = order if positions is None else positions
        sees = order[:, None] >= order if sees is None else sees
        if self.window:
            sees = sees & (positions[:, None] - positions < self.window)
        hidden = states
        for layer in (f"layers.{index}" for index in range(self.layers)):
            if layer == "layers.0":
                normed = self._norm(f"{layer}.hidden_norm", hidden)
                hidden = normed if self.norm_before_residual else hidden
                embedded = self._norm(f"{layer}.input_layernorm", self.weights["embed_tokens.weight"][tokens])
                normed = torch.cat([embedded, normed], -1)
            else:
                normed = self._norm(f"{layer}.input_layernorm", hidden)
            hidden = hidden + self._attention(f"{layer}.self_attn", normed, positions, sees)
            normed = self._norm(f"{layer}.post_attention_layernorm", hidden)
            gate, up = (self._linear(f"{layer}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            hidden = hidden + self._linear(f"{layer}.mlp.down_proj", silu(gate) * up)
        normed = self._norm("norm", hidden)
        return normed if self.norm_output else hidden, linear(normed, self.weights["lm_head.weight"])

    def drafts(self, target, sequence, count, unseen=0):
        """The greedy drafts that follow a list of tokens, the last of which the target has not read yet.

        The drafter has no entries for the target's first `unseen` states.
        """
        eagle, ids = self.to(torch.float64), torch.tensor([sequence])
        states, tokens = eagle.merge(tapped_states(target, ids[:, :-1], self.taps).double()), ids[:, 1:]
        states, tokens = states[:, unseen:], tokens[:, unseen:]
        for _ in range(count):
            following, logits = eagle(states, tokens)
            states = torch.cat([states, following[:, -1:]], 1)
            tokens = torch.cat([tokens, self.tokens[logits[:, -1:].argmax(-1)]], 1)
        return tokens[0, tokens.shape[1] - count :].tolist()

    def _attention(self, stem, x, positions, sees):
        q, k, v = (self._linear(f"{stem}.{part}_proj", x).unflatten(2, (-1, HEAD_SIZE)) for part in "qkv")
        if self.head_norms:
            q, k = self._norm(f"{stem}.q_norm", q), self._norm(f"{stem}.k_norm", k)
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        k, v = (each.repeat_interleave(HEADS // KV_HEADS, 2) for each in (k, v))
        scores = torch.einsum("bshd,bthd->bhst", q, k) / HEAD_SIZE**0.5
        shares = scores.masked_fill(~sees, -torch.inf).softmax(-1)
        return self._linear(f"{stem}.o_proj", torch.einsum("bhst,bthd->bshd", shares, v).flatten(2))

    def _rotate(self, x, positions):
        pairs = int(HEAD_SIZE * self.rotated) // 2
        frequencies = self.theta ** -(torch.arange(pairs, dtype=torch.float64) / pairs) / self.slowdown
        angles = positions[:, None, None] * frequencies
        first, second, rest = x.split([pairs, pairs, HEAD_SIZE - 2 * pairs], -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def _norm(self, stem, x):
        return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weights[f"{stem}.weight"]

    def _linear(self, stem, x):
        return linear(x, self.weights[f"{stem}.weight"], self.weights.get(f"{stem}.bias"))

    def config(self, layout):
        """The original layout is written as transformers 4 did, and that of `speculators` as 5 does."""
        vocabulary, width = self.weights["embed_tokens.weight"].shape
        layer = {
            "model_type": "qwen3" if self.head_norms else "llama",
            "vocab_size": vocabulary,
            "hidden_size": width,
            "intermediate_size": MLP_WIDTH,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "hidden_act": "silu",
            "rms_norm_eps": EPS,
            "attention_bias": self.biases,
            "mlp_bias": self.biases,
            "sliding_window": self.window or 4,  # published configs state one that is switched off
            "use_sliding_window": bool(self.window),
        }
        rope = {"rope_type": "linear", "factor": self.slowdown} if self.slowdown != 1 else None
        partial = {"partial_rotary_factor": self.rotated} if self.rotated != 1 else {}
        flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        shared = {"draft_vocab_size": len(self.tokens)} | {flag: True for flag in flags if getattr(self, flag)}
        if (target_width := self.weights["fc.weight"].shape[1] // len(self.taps)) != width:
            shared["target_hidden_size"] = target_width
        if layout == "original":
            taps = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps], "use_aux_hidden_state": True}
            own = {"architectures": ["LlamaForCausalLM"], "rope_theta": self.theta, "rope_scaling": rope}
            return layer | shared | own | partial | {"eagle_config": taps}
        layer["rope_parameters"] = {"rope_type": "default", "rope_theta": self.theta} | (rope or {}) | partial
        layer["layer_types"] = ["sliding_attention" if self.window else "full_attention"] * self.layers
        return shared | {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": None},
            },
            "eagle_aux_hidden_state_layer_ids": list(self.taps),
            "transformer_layer_config": layer,
        }

    def save(self, folder, layout="original"):
        """Returns the folder's name."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(layout), indent=2))
        borrowed = {"embed_tokens.weight": not self.own_embedding, "lm_head.weight": not self.own_head}
        stored = {key: tensor.contiguous() for key, tensor in self.weights.items() if not borrowed.get(key)}
        if layout == "speculators":
            save_file(stored, folder / "model.safetensors", {"format": "pt"})
        else:
            stored = {key.replace("layers.0.", "midlayer."): tensor for key, tensor in stored.items()}
            torch.save(stored, folder / "pytorch_model.bin")
        return str(folder)


def write_eagle(folder, target, layout="original", **options):
    """Writes `eagle_for(target, **options)`, and returns the folder's name."""
    return eagle_for(target, **options).save(folder, layout)


def eagle_for(target, *, taught=(), new_tokens=32, seed=0, **settings):
    """A drafter for a transformers model that is not injected, with the `settings` of `Eagle`.

    Its weights are random, so it is almost never right. With prompts in `taught`, as lists of tokens, it is trained
    for a few seconds on the target's first `new_tokens` greedy tokens after each, and is then mostly right on those.
    """
    target = copy.deepcopy(target).to("cpu", torch.float32)
    layers = target.config.num_hidden_layers
    eagle = Eagle(**{"taps": (2, layers // 2, layers - 3) if layers > 3 else (0, 1, layers)} | settings)
    with torch.inference_mode(False), torch.device("cpu"):
        eagle = replace(eagle, weights=_random_weights(eagle, target, torch.Generator().manual_seed(seed)))
        if len(taught):
            _teach(eagle, target, [torch.as_tensor(prompt).tolist() for prompt in taught], new_tokens)
    return eagle


@torch.no_grad()
def tapped_states(target, ids, taps):
    """The inputs of these layers side by side, on the CPU. The number of layers stands for the last one's result."""
    body = getattr(target.base_model, "decoder", target.base_model)
    results = []
    last = (body.layers if hasattr(body, "layers") else body.h)[-1]
    # transformers reports the last state only after the final norm.
    with last.register_forward_hook(lambda *call: results.append(call[2] if torch.is_tensor(call[2]) else call[2][0])):
        states = [*target(ids.to(target.device), output_hidden_states=True).hidden_states[:-1], *results]
    return torch.cat([states[tap] for tap in taps], -1).cpu()


def _random_weights(eagle, target, generator):
    table, head = target.get_input_embeddings().weight.detach(), target.get_output_embeddings().weight.detach()
    vocabulary, target_width = len(table), target.config.hidden_size
    width, taps, weights = eagle.width or target_width, len(eagle.taps), {}

    def matrix(stem, outputs, inputs, has_bias=eagle.biases):
        weights[f"{stem}.weight"] = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
        if has_bias:
            weights[f"{stem}.bias"] = 0.3 * torch.randn(outputs, generator=generator)

    def norm(stem, size=width):
        weights[f"{stem}.weight"] = 1 + 0.2 * torch.randn(size, generator=generator)

    matrix("fc", width, taps * target_width, has_bias=False)
    for tap in range(taps * eagle.fc_norm):
        norm(f"fc_norm.{tap}", target_width)
    if eagle.norm_before_fc:
        norm("input_norm", taps * target_width)
    for index in range(eagle.layers):
        stem = f"layers.{index}"
        for part, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
            matrix(f"{stem}.self_attn.{part}_proj", heads * HEAD_SIZE, width if index else 2 * width)
        matrix(f"{stem}.self_attn.o_proj", width, HEADS * HEAD_SIZE)
        matrix(f"{stem}.mlp.gate_proj", MLP_WIDTH, width)
        matrix(f"{stem}.mlp.up_proj", MLP_WIDTH, width)
        matrix(f"{stem}.mlp.down_proj", width, MLP_WIDTH)
        norm(f"{stem}.input_layernorm")
        norm(f"{stem}.post_attention_layernorm")
        for part in "qk" * eagle.head_norms:
            norm(f"{stem}.self_attn.{part}_norm", HEAD_SIZE)
    norm("layers.0.hidden_norm")
    norm("norm")

    tokens = torch.randperm(vocabulary, generator=generator)[: eagle.draft_vocabulary].sort().values
    if len(tokens) < vocabulary:
        weights |= {"d2t": tokens - torch.arange(len(tokens)), "t2d": torch.isin(torch.arange(vocabulary), tokens)}
    weights |= {"embed_tokens.weight": table.clone(), "lm_head.weight": head[tokens]}
    if eagle.own_embedding:
        matrix("embed_tokens", vocabulary, width, has_bias=False)
    if eagle.own_head:
        matrix("lm_head", len(tokens), width, has_bias=False)
    return weights


def _teach(eagle, target, prompts, new_tokens, steps=80, depth=3):
    """As EAGLE-3 is trained: `depth` passes, each on the drafter's own states from the one before."""
    lessons = []
    for prompt in prompts:
        options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
        ids = torch.tensor([prompt])
        ids = target.generate(ids, attention_mask=torch.ones_like(ids), **options)
        rows = torch.full((len(eagle.weights["embed_tokens.weight"]),), -100)  # cross_entropy passes over that
        labels = rows.index_put((eagle.tokens,), torch.arange(len(eagle.tokens)))[ids]
        labels[:, : len(prompt)] = -100
        lessons.append((ids, labels, tapped_states(target, ids, eagle.taps)))
    length = max(ids.shape[1] for ids, _, _ in lessons)

    def padded(tensors, value):
        rows = [each[0] for each in tensors] + [tensors[0].new_zeros(length + depth + 1, *tensors[0].shape[2:])]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)[:-1]

    ids, labels, tapped = map(padded, zip(*lessons, strict=True), (0, -100, 0))
    # An entry of a later pass sees the target's entries up to its start, and its own chain.
    level, start = torch.arange(depth).repeat_interleave(length), torch.arange(length).repeat(depth)
    sees = torch.where(level == 0, start[:, None] >= start, (start[:, None] == start) & (level[:, None] >= level))
    positions = start + level
    fixed = {"embed_tokens.weight", "d2t", "t2d"} | (set() if eagle.own_head else {"lm_head.weight"})
    trained = [tensor.requires_grad_() for key, tensor in eagle.weights.items() if key not in fixed]
    optimizer = torch.optim.Adam(trained, 4e-3)
    with torch.enable_grad():
        for step in range(steps):
            states = eagle.merge(tapped[:, :length])
            for end in range(length, depth * length + 1, length):
                following, logits = eagle(states, ids[:, positions[:end] + 1], positions[:end], sees[:end, :end])
                states = torch.cat([states, following[:, -length:]], 1)
            loss = cross_entropy(logits.transpose(1, 2), labels[:, positions + 2])
            # It would learn the tokens by heart. So it also learns to be wrong with states that are a place off.
            _, misled = eagle(eagle.merge(tapped.roll(1 - 2 * (step % 2), 1)[:, :length]), ids[:, 1 : length + 1])
            loss = loss + cross_entropy(misled.transpose(1, 2), labels[:, 2 : length + 2].clamp(max=0))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    for tensor in trained:
        tensor.requires_grad_(False).grad = None
