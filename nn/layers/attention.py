"""Multi-head attention and the transformer's layers.

Sequences are (L, N, E), with `batch_first` (N, L, E), or alone (L, E). A mask is added to the
scores or, if boolean, is true where a position may *not* look.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import numpy as np
from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.functional._shared import refuse_options
from nn.functional.noise import check_probability
from nn.layers.containers import ModuleList
from nn.layers.linear import Linear
from nn.layers.noise import Dropout
from nn.layers.normalization import LayerNorm
from nn.module import Module
from tinygrad_ko import Value

__all__ = [
    "MultiheadAttention", "Transformer", "TransformerDecoder", "TransformerDecoderLayer",
    "TransformerEncoder", "TransformerEncoderLayer",
]  # fmt: skip


class MultiheadAttention(Module):
    """`output, weights = attention(query, key, value)`, for L queries and S keys and values.

    The output has the query's shape. The weights are (N, L, S), the mean over the heads, or None.
    `key_padding_mask` is (N, S), and `attn_mask` (L, S) or (N * num_heads, L, S). `is_causal`
    makes the causal mask if none is given.

    Each of the `num_heads` heads computes softmax(q @ k.T / sqrt(d)) @ v from its own projections,
    of width d = embed_dim / num_heads. Inputs are (L, N, E), or (N, L, E) with `batch_first`.

    >>> attention = nn.MultiheadAttention(16, num_heads=4, batch_first=True)
    >>> x = tk.randn(2, 5, 16)
    >>> output, weights = attention(x, x, x, is_causal=True)
    >>> output.shape, weights.shape
    ((2, 5, 16), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        refuse_options("MultiheadAttention", add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"A width of {embed_dim} does not split into {num_heads} heads.")
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.dropout, self.batch_first = check_probability(dropout), batch_first
        widths = (embed_dim, kdim or embed_dim, vdim or embed_dim)
        self.in_proj_weight = None
        if len(set(widths)) == 1:
            self.in_proj_weight = init.parameter(weight_init, (3 * embed_dim, embed_dim), dtype)
        else:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                init.parameter(weight_init, (embed_dim, width), dtype) for width in widths
            )
        self.in_proj_bias = init.parameter(bias_init, (3 * embed_dim,), dtype) if bias else None
        self.out_proj = Linear(
            embed_dim, embed_dim, bias, weight_init=weight_init, bias_init=bias_init, dtype=dtype
        )

    def forward(
        self,
        query: Value,
        key: Value,
        value: Value,
        key_padding_mask: Value = None,
        need_weights: bool = True,
        attn_mask: Value = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Value]:
        single = np.ndim(query) == 2

        def with_batch_first(x: Value) -> Value:
            x = tk.as_array(x)
            return x[None] if single else x if self.batch_first else x.swapaxes(0, 1)

        q = with_batch_first(query)
        k, v = (q if x is query else with_batch_first(x) for x in (key, value))
        if single and key_padding_mask is not None:
            key_padding_mask = with_batch_first(key_padding_mask)
        projection: Value = self.in_proj_weight
        if projection is None:
            projection = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        out, weights = F.multi_head_attention(
            q,
            k,
            v,
            self.num_heads,
            projection,
            self.in_proj_bias,
            self.out_proj.weight,
            self.out_proj.bias,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            is_causal=is_causal,
            dropout_p=self.dropout if self.training else 0.0,
            need_weights=need_weights,
        )
        if need_weights:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights[0] if single else weights
        return out[0] if single else with_batch_first(out), weights


class _TransformerLayer(Module):
    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Value], Value] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        **options: Unpack[init.Options],
    ) -> None:
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise ValueError(f'activation is "relu", "gelu" or a function, not {activation!r}.')
        self.norm_first = norm_first
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, **options
            )
            setattr(self, name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, **options)
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, **options)
        for number in range(1, len(self._attentions) + 2):
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=options.get("dtype"))
            setattr(self, f"norm{number}", norm)
            setattr(self, f"dropout{number}", Dropout(dropout))

    def _residual(self, number: int, x: Value, block: Callable[[Value], Value]) -> Value:
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))

    def _attend(
        self, number: int, x: Value, memory: Value, mask: Value, padding: Value, is_causal: bool
    ) -> Value:
        attention = getattr(self, self._attentions[number - 1])

        def block(query: Value) -> Value:
            source = query if memory is None else memory
            return attention(query, source, source, padding, False, mask, is_causal=is_causal)[0]

        return self._residual(number, x, block)

    def _feed_forward(self, x: Value) -> Value:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention, then a two-layer network, each with a residual connection and a LayerNorm.

    It keeps its input's shape. `norm_first` normalises before each block, as GPT-2 does.

    Inputs are (L, N, d_model), or (N, L, d_model) with `batch_first`. `nhead` is the number of
    heads, and `dim_feedforward` the width of the hidden layer.

    >>> layer = nn.TransformerEncoderLayer(16, nhead=4, dim_feedforward=64, batch_first=True)
    >>> layer(tk.randn(2, 5, 16), is_causal=True).shape
    (2, 5, 16)
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Value,
        src_mask: Value = None,
        src_key_padding_mask: Value = None,
        is_causal: bool = False,
    ) -> Value:
        x = self._attend(1, src, None, src_mask, src_key_padding_mask, is_causal)
        return self._residual(2, x, self._feed_forward)


class TransformerDecoderLayer(_TransformerLayer):
    """A `TransformerEncoderLayer` that also attends to `memory`, the output of an encoder."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Value,
        memory: Value,
        tgt_mask: Value = None,
        memory_mask: Value = None,
        tgt_key_padding_mask: Value = None,
        memory_key_padding_mask: Value = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Value:
        x = self._attend(1, tgt, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._attend(2, x, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        return self._residual(3, x, self._feed_forward)


class _LayerStack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = num_layers
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _through_layers(self, x: Value, *args: Any, **kwargs: Any) -> Value:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_LayerStack):
    """`num_layers` copies of `encoder_layer`, then `norm`."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Value,
        mask: Value = None,
        src_key_padding_mask: Value = None,
        is_causal: bool | None = None,
    ) -> Value:
        return self._through_layers(src, mask, src_key_padding_mask, bool(is_causal))


class TransformerDecoder(_LayerStack):
    """`num_layers` copies of `decoder_layer`, then `norm`. It is called as its layers are."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: Value, memory: Value, *args: Any, **kwargs: Any) -> Value:
        return self._through_layers(tgt, memory, *args, **kwargs)


class Transformer(Module):
    """An encoder and a decoder: `model(src, tgt)` gives an output in the shape of `tgt`.

    It has no embeddings and no output layer. Its matrices start as Xavier's uniform draws.

    >>> model = nn.Transformer(16, 2, 1, 1, dim_feedforward=32, batch_first=True)
    >>> mask = model.generate_square_subsequent_mask(5)
    >>> model(tk.ones(4, 7, 16), tk.ones(4, 5, 16), tgt_mask=mask).shape
    (4, 5, 16)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Value], Value] = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        **options: Unpack[init.Options],
    ) -> None:
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        sizes = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps)

        def stack(kind: Callable[..., Module], layer: Callable[..., Module], count: int) -> Module:
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=options.get("dtype"))
            layers = kind(layer(*sizes, batch_first, norm_first, bias, **options), count, norm)
            for parameter in layers.parameters():  # the copies must not start alike
                if parameter.ndim > 1:
                    init.fill_(parameter, options.get("weight_init", "xavier_uniform"))
            return layers

        self.encoder = custom_encoder or stack(
            TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = custom_decoder or stack(
            TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )

    def forward(
        self,
        src: Value,
        tgt: Value,
        src_mask: Value = None,
        tgt_mask: Value = None,
        memory_mask: Value = None,
        src_key_padding_mask: Value = None,
        tgt_key_padding_mask: Value = None,
        memory_key_padding_mask: Value = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Value:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: object = None, dtype: DTypeLike | None = None
    ) -> tk.Tensor:
        """The causal mask (sz, sz): -inf above the diagonal, and 0 elsewhere."""
        return tk.torch.full((sz, sz), -np.inf, device=device, dtype=dtype).triu(1)
