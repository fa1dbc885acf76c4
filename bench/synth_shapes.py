"""The tensors and settings of the real models that synth_model.py imitates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

END_TOKEN = 257
DELTA_KEY_HEADS, DELTA_HEAD_DIM = 16, 128
STREAMS = 4  # of hyper-connections
INDEX_HEAD_DIM = 128
INDEX_GROUP = 4  # tokens that an indexer scores as one
NGRAM_TABLE = "per_layer_token_embd.weight"


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    weight_type: str
    output_type: str
    experts: int = 0
    head_dim: int = 128
    delta_heads: int = 0  # value heads of the gated delta nets, in three layers of four
    context: int = 1 << 20
    experts_used: int = 8
    mixed_experts: bool = False  # Q6_K for every third layer's ffn_down_exps, as in Q4_K_M files
    expert_type: str = "Q4_K"


SHAPES = {
    "moe-30b": Shape("qwen3moe", 48, 2048, 32, 4, 768, 151936, "Q4_K", "Q6_K", experts=128),  # Qwen3-30B-A3B
    "dense-32b": Shape("qwen3", 64, 5120, 64, 8, 25600, 151936, "Q4_0", "Q6_K"),  # Qwen3-32B
    "f16-20b": Shape("llama", 48, 6144, 48, 8, 16384, 92544, "F16", "F16"),  # InternLM2.5-20B
    "long-8b": Shape("llama", 32, 4096, 32, 8, 14336, 128256, "Q4_0", "Q6_K"),  # Llama-3.1-8B
    "hybrid-35b": Shape("qwen35moe", 40, 2048, 16, 2, 512, 248320, "Q8_0", "Q6_K", 256, 256, 32),  # Qwen3.6-35B-A3B
    "hybrid-27b": Shape("qwen35", 64, 5120, 24, 4, 17408, 248320, "Q4_0", "Q6_K", 0, 256, 48),  # Qwen3.5-27B
}
SHAPES["hybrid-35b-mixed"] = replace(SHAPES["hybrid-35b"], context=262144, mixed_experts=True)
SHAPES["hybrid-35b-coarse"] = replace(SHAPES["hybrid-35b-mixed"], experts=64, experts_used=2, ffn=2048)
SHAPES |= {
    # Qwen3.8-Flash-Next, DeepSeek-V4-Flash and GLM-5.3-Flash
    "flash-next": Shape("qwen4exp", 48, 2560, 24, 2, 640, 248320, "Q3_K", "Q5_K", 512, 256, 48, 262144, 10),
    "deepseek-v4": Shape("deepseek4", 43, 4096, 64, 1, 2048, 129280, "Q8_0", "Q8_0", 256, 512, experts_used=6),
    "glm5-flash": Shape("glm5-next", 45, 4096, 64, 1, 2048, 154880, "Q8_0", "Q6_K", 288, 512),
}
SHAPES["flash-next"] = replace(SHAPES["flash-next"], expert_type="Q2_0")
SHAPES["deepseek-v4"] = replace(SHAPES["deepseek-v4"], expert_type="MXFP4")
# Drafters for those, by their models. This is Qwen3.5-27B's DFlash model, in Q8_0.
DRAFTERS = {"dflash-hybrid-27b": Shape("dflash", 5, 5120, 32, 8, 17408, 248320, "Q8_0", "Q8_0", context=262144)}
DFLASH_TARGET_LAYERS, DFLASH_MASK_TOKEN = [2, 17, 32, 47, 62], 248070

Tensor = tuple[str, tuple[int, ...], str]  # name, dimensions (innermost first), type


def attention(s: Shape) -> Iterator[Tensor]:
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    yield "attn_q.weight", (s.width, 2 * q if s.delta_heads else q), s.weight_type  # hybrids add a gate
    yield "attn_k.weight", (s.width, kv), s.weight_type
    yield "attn_v.weight", (s.width, kv), s.weight_type
    yield "attn_output.weight", (q, s.width), s.weight_type
    if s.arch.startswith(("qwen", "dflash")):
        yield "attn_q_norm.weight", (s.head_dim,), "F32"
        yield "attn_k_norm.weight", (s.head_dim,), "F32"


def delta_net(s: Shape) -> Iterator[Tensor]:
    values = s.delta_heads * DELTA_HEAD_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_DIM + values
    yield "attn_qkv.weight", (s.width, channels), s.weight_type
    yield "attn_gate.weight", (s.width, values), s.weight_type
    yield "ssm_conv1d.weight", (4, channels), "F32"
    yield "ssm_alpha.weight", (s.width, s.delta_heads), s.weight_type
    yield "ssm_beta.weight", (s.width, s.delta_heads), s.weight_type
    yield "ssm_dt.bias", (s.delta_heads,), "F32"
    yield "ssm_a", (s.delta_heads,), "F32"
    yield "ssm_norm.weight", (DELTA_HEAD_DIM,), "F32"
    yield "ssm_out.weight", (values, s.width), s.weight_type


def gated(s: Shape, suffix: str, kind: str, down_kind: str, *stack: int) -> Iterator[Tensor]:
    yield f"ffn_gate{suffix}.weight", (s.width, s.ffn, *stack), kind
    yield f"ffn_up{suffix}.weight", (s.width, s.ffn, *stack), kind
    yield f"ffn_down{suffix}.weight", (s.ffn, s.width, *stack), down_kind


def feed_forward(s: Shape, layer: int) -> Iterator[Tensor]:
    if not s.experts:
        yield from gated(s, "", s.weight_type, s.weight_type)
        return
    yield "ffn_gate_inp.weight", (s.width, s.experts), "F32"
    down_kind = "Q6_K" if s.mixed_experts and layer % 3 == 0 else s.expert_type
    yield from gated(s, "_exps", s.expert_type, down_kind, s.experts)
    if s.delta_heads:
        yield "ffn_gate_inp_shexp.weight", (s.width,), "F32"
        yield from gated(s, "_shexp", s.weight_type, s.weight_type)


def plain_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    for norm in ("attn_norm", "post_attention_norm" if s.delta_heads else "ffn_norm"):
        yield f"{norm}.weight", (s.width,), "F32"
    yield from delta_net(s) if s.delta_heads and is_recurrent(layer) else attention(s)
    yield from feed_forward(s, layer)


def is_recurrent(layer: int) -> bool:
    return layer % 4 != 3


# Qwen3.8-Flash-Next. Its most downloaded Q2_0 file has a type of its own for each dense matrix. Here each kind of
# matrix has the type that it most often has there.
QWEN4_TYPES = {
    "attn_output.weight": "IQ4_XS",
    "ssm_out.weight": "IQ4_XS",
    "ffn_down_shexp.weight": "Q2_0",
    "ffn_gate_inp.weight": "BF16",
    "ssm_alpha.weight": "BF16",
    "ssm_beta.weight": "BF16",
}
QWEN4_MIX_RANK, QWEN4_INDEX_HEADS = 320, 4
NGRAM_LAYER, NGRAM_ROWS, NGRAM_COLUMNS = 1, 320_001_536, 160
# The rows of each hash are the first primes after 20 million.
NGRAM_SIZES = [20_000_000 + n for n in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]
NGRAM_MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]


def qwen4_mix(s: Shape, prefix: str) -> Iterator[Tensor]:
    yield f"{prefix}_norm.weight", (STREAMS * s.width,), "F32"
    yield f"{prefix}_down.weight", (STREAMS * s.width, QWEN4_MIX_RANK), "BF16"
    yield f"{prefix}_up.weight", (QWEN4_MIX_RANK, STREAMS * s.width), "BF16"


def qwen4_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    for prefix in ("hc_attn", "hc_ffn"):
        yield from qwen4_mix(s, prefix)
        yield f"{prefix}_inject.weight", (STREAMS * s.width, STREAMS), "BF16"
    for name, dims, kind in (*(delta_net(s) if is_recurrent(layer) else attention(s)), *feed_forward(s, layer)):
        yield name, dims, QWEN4_TYPES.get(name, kind)
    if not is_recurrent(layer):
        for part, heads in (("q", QWEN4_INDEX_HEADS), ("k", 1)):
            yield f"indexer.{part}_proj.weight", (s.width, heads * INDEX_HEAD_DIM), "BF16"
            yield f"indexer.{part}_norm.weight", (INDEX_HEAD_DIM,), "F32"
    if layer == min(NGRAM_LAYER, s.layers - 1):
        yield "ple_key.weight", (s.width, STREAMS * s.width), "Q2_0"
        yield "ple_value.weight", (s.width, s.width), "BF16"
        yield "ple_conv1d.weight", (4, STREAMS * s.width), "F32"
        for part in ("key", "query", "conv"):
            yield f"ple_norm_{part}.weight", (STREAMS * s.width,), "F32"


def qwen4_settings(s: Shape) -> dict[str, object]:
    ratios = [0 if is_recurrent(layer) else INDEX_GROUP for layer in range(s.layers)]
    return {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": QWEN4_MIX_RANK,
        **indexer_settings(QWEN4_INDEX_HEADS, 2048),
        "attention.compress_ratios": [*ratios, INDEX_GROUP],  # with the multi-token block's
        "embedding_length_per_layer_input": NGRAM_COLUMNS,
        "ple.layers": [min(NGRAM_LAYER, s.layers - 1)],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": END_TOKEN,
        "ple.layer_multipliers": np.array(NGRAM_MULTIPLIERS, "<u8"),
        "ple.head_offsets": np.array([0, *accumulate(NGRAM_SIZES[:-1])], "<u8"),
        "ple.head_vocab_sizes": np.array(NGRAM_SIZES, "<u8"),
    }


def indexer_settings(heads: int, budget: int) -> dict[str, object]:
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": INDEX_HEAD_DIM,
        "attention.indexer.top_k": budget,
    }


def sinkhorn_mix(s: Shape, prefix: str, outputs: int, scales: int) -> Iterator[Tensor]:
    yield f"{prefix}_fn.weight", (STREAMS * s.width, outputs), "F32"
    yield f"{prefix}_base.weight", (outputs,), "F32"
    yield f"{prefix}_scale.weight", (scales,), "F32"


def sinkhorn_layer(s: Shape) -> Iterator[Tensor]:
    """What every layer of DeepSeek V4 and GLM-5.3 has."""
    for part in ("attn", "ffn"):
        yield f"{part}_norm.weight", (s.width,), "F32"
        yield from sinkhorn_mix(s, f"hc_{part}", (2 + STREAMS) * STREAMS, 3)


def sinkhorn_settings(s: Shape, expert_scale: float, gating: int) -> dict[str, object]:
    return {
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "expert_shared_count": 1,
        "expert_weights_scale": expert_scale,
        "expert_weights_norm": True,
        "expert_gating_func": gating,
        "swiglu_clamp_exp": [10.0] * s.layers,
        "swiglu_clamp_shexp": [10.0] * s.layers,
    }


def low_rank_queries(s: Shape, rank: int, head_dim: int) -> Iterator[Tensor]:
    yield "attn_q_a.weight", (s.width, rank), s.weight_type
    yield "attn_q_a_norm.weight", (rank,), "F32"
    yield "attn_q_b.weight", (rank, s.heads * head_dim), s.weight_type


def index_queries(s: Shape, rank: int, heads: int) -> Iterator[Tensor]:
    yield "indexer.attn_q_b.weight", (rank, heads * INDEX_HEAD_DIM), s.weight_type
    yield "indexer.proj.weight", (s.width, heads), "F32"


# DeepSeek-V4-Flash, with the types that llama.cpp's converter gives it.
DEEPSEEK4_RANK, DEEPSEEK4_OUTPUT_GROUPS, DEEPSEEK4_INDEX_HEADS, DEEPSEEK4_HASH_LAYERS = 1024, 8, 64, 3


def compress_ratio(layer: int) -> int:
    return 0 if layer < 2 else 128 if layer % 2 else INDEX_GROUP


def compressor(s: Shape, prefix: str, ratio: int, head_dim: int) -> Iterator[Tensor]:
    outputs = 2 * head_dim if ratio == INDEX_GROUP else head_dim  # the small groups overlap
    yield f"{prefix}_compressor_kv.weight", (s.width, outputs), "BF16"
    yield f"{prefix}_compressor_gate.weight", (s.width, outputs), "BF16"
    yield f"{prefix}_compressor_ape.weight", (outputs, ratio), "F32"
    yield f"{prefix}_compressor_norm.weight", (head_dim,), "F32"


def deepseek4_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    yield from sinkhorn_layer(s)
    yield from low_rank_queries(s, DEEPSEEK4_RANK, s.head_dim)
    yield "attn_kv.weight", (s.width, s.head_dim), s.weight_type
    yield "attn_kv_a_norm.weight", (s.head_dim,), "F32"
    yield "attn_sinks.weight", (s.heads,), "F32"
    outputs = DEEPSEEK4_OUTPUT_GROUPS * DEEPSEEK4_RANK
    yield "attn_output_a.weight", (s.heads * s.head_dim // DEEPSEEK4_OUTPUT_GROUPS, outputs), s.weight_type
    yield "attn_output_b.weight", (outputs, s.width), s.weight_type
    if ratio := compress_ratio(layer):
        yield from compressor(s, "attn", ratio, s.head_dim)
    if ratio == INDEX_GROUP:
        yield from compressor(s, "indexer", ratio, INDEX_HEAD_DIM)
        yield from index_queries(s, DEEPSEEK4_RANK, DEEPSEEK4_INDEX_HEADS)
    if layer < DEEPSEEK4_HASH_LAYERS:
        yield "ffn_gate_tid2eid.weight", (s.experts_used, s.vocab), "I32"
    else:
        yield "exp_probs_b.bias", (s.experts,), "F32"
    yield from feed_forward(s, layer)
    yield from gated(s, "_shexp", s.weight_type, s.weight_type)


def deepseek4_settings(s: Shape) -> dict[str, object]:
    return {
        **sinkhorn_settings(s, expert_scale=1.5, gating=4),
        **indexer_settings(DEEPSEEK4_INDEX_HEADS, 512),
        "hash_layer_count": min(DEEPSEEK4_HASH_LAYERS, s.layers),
        "attention.q_lora_rank": DEEPSEEK4_RANK,
        "attention.output_lora_rank": DEEPSEEK4_RANK,
        "attention.output_group_count": DEEPSEEK4_OUTPUT_GROUPS,
        "attention.sliding_window": 128,
        "attention.compress_ratios": [compress_ratio(layer) for layer in range(s.layers)],
        "attention.compress_rope_freq_base": 160000.0,
        "rope.freq_base": 10000.0,
        "rope.dimension_count": 64,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536,
    }


# GLM-5.3-Flash. The shape's `head_dim` is that of the latent.
GLM5_RANK, GLM5_HEAD_DIM, GLM5_INDEX_HEADS, GLM5_DENSE_LAYERS, GLM5_DENSE_FFN = 1536, 256, 32, 3, 12288


def kimi_delta_attention(s: Shape) -> Iterator[Tensor]:
    values = s.heads * DELTA_HEAD_DIM
    for part in "qkv":
        yield f"attn_{part}.weight", (s.width, values), s.weight_type
        yield f"ssm_conv1d_{part}.weight", (4, 1, values), "F32"
    for gate in "fg":
        yield f"ssm_{gate}_a.weight", (s.width, DELTA_HEAD_DIM), s.weight_type
        yield f"ssm_{gate}_b.weight", (DELTA_HEAD_DIM, values), s.weight_type
    yield "ssm_beta.weight", (s.width, s.heads), s.weight_type
    yield "ssm_dt.bias", (values,), "F32"
    yield "ssm_a", (s.heads,), "F32"
    yield "ssm_norm.weight", (DELTA_HEAD_DIM,), "F32"
    yield "attn_output.weight", (values, s.width), s.weight_type


def indexed_latent_attention(s: Shape) -> Iterator[Tensor]:
    yield from low_rank_queries(s, GLM5_RANK, GLM5_HEAD_DIM)
    yield "attn_kv_a_mqa.weight", (s.width, s.head_dim), s.weight_type
    yield "attn_kv_a_norm.weight", (s.head_dim,), "F32"
    yield "attn_k_b.weight", (GLM5_HEAD_DIM, s.head_dim, s.heads), s.weight_type
    yield "attn_v_b.weight", (s.head_dim, GLM5_HEAD_DIM, s.heads), s.weight_type
    yield "attn_output.weight", (s.heads * GLM5_HEAD_DIM, s.width), s.weight_type
    yield from index_queries(s, GLM5_RANK, GLM5_INDEX_HEADS)
    yield "indexer.attn_k.weight", (s.width, INDEX_HEAD_DIM), s.weight_type
    yield "indexer.k_norm.weight", (INDEX_HEAD_DIM,), "F32"
    yield "indexer.k_norm.bias", (INDEX_HEAD_DIM,), "F32"
    yield "indexer_compressor_gate.weight", (s.width, INDEX_HEAD_DIM), "F32"
    yield "indexer_compressor_ape.weight", (INDEX_HEAD_DIM, INDEX_GROUP), "F32"


def glm5_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    yield from sinkhorn_layer(s)
    yield from kimi_delta_attention(s) if is_recurrent(layer) else indexed_latent_attention(s)
    if layer < GLM5_DENSE_LAYERS:
        yield from gated(replace(s, ffn=GLM5_DENSE_FFN), "", s.weight_type, s.weight_type)
        return
    yield "exp_probs_b.bias", (s.experts,), "F32"
    yield from feed_forward(s, layer)
    yield from gated(s, "_shexp", s.weight_type, s.weight_type)


def glm5_settings(s: Shape) -> dict[str, object]:
    return {
        **sinkhorn_settings(s, expert_scale=2.5, gating=2),
        **indexer_settings(GLM5_INDEX_HEADS, 2048),
        "attention.indexer.kpool": INDEX_GROUP,
        "attention.indexer.kpool_select_tail": True,
        "attention.head_count_kv": [0 if is_recurrent(layer) else 1 for layer in range(s.layers)],
        "attention.q_lora_rank": GLM5_RANK,
        "attention.kv_lora_rank": s.head_dim,
        "attention.key_length_mla": GLM5_HEAD_DIM,
        "attention.value_length_mla": GLM5_HEAD_DIM,
        "attention.layer_norm_epsilon": 1e-6,
        "rope.dimension_count": 0,
        "ssm.conv_kernel": 4,
        "kda.head_dim": DELTA_HEAD_DIM,
        "kda.gate_lower_bound": -5.0,
        "leading_dense_block_count": min(GLM5_DENSE_LAYERS, s.layers),
        "feed_forward_length": GLM5_DENSE_FFN,
    }


OWN_LAYERS = {"qwen4exp": qwen4_layer, "deepseek4": deepseek4_layer, "glm5-next": glm5_layer}
OWN_SETTINGS = {"qwen4exp": qwen4_settings, "deepseek4": deepseek4_settings, "glm5-next": glm5_settings}


def has_block(s: Shape) -> bool:
    """Qwen's hybrids have a multi-token block."""
    return s.delta_heads > 0


def multi_token_block(s: Shape) -> Iterator[Tensor]:
    """One more layer of attention, behind a matrix over a token's embedding and the hidden state."""
    of_attention = 3
    yield "nextn.eh_proj.weight", (2 * s.width, s.width), s.weight_type
    yield "nextn.enorm.weight", (s.width,), "F32"
    if s.arch == "qwen4exp":
        yield "nextn.hnorm.weight", (STREAMS * s.width,), "F32"
        yield from qwen4_mix(s, "nextn.hc_head")
        yield from qwen4_layer(s, of_attention)
    else:
        yield "nextn.hnorm.weight", (s.width,), "F32"
        yield "nextn.shared_head_norm.weight", (s.width,), "F32"
        yield from plain_layer(s, of_attention)


def dflash_tensors(s: Shape) -> Iterator[Tensor]:
    """It uses its model's embeddings and output matrix."""
    yield "fc.weight", (len(DFLASH_TARGET_LAYERS) * s.width, s.width), s.weight_type
    for norm in ("enc.output_norm", "output_norm"):
        yield f"{norm}.weight", (s.width,), "F32"
    for layer in range(s.layers):
        yield from ((f"blk.{layer}.{name}", dims, kind) for name, dims, kind in plain_layer(s, layer))


def tensors(s: Shape) -> Iterator[Tensor]:
    if s.arch == "dflash":
        yield from dflash_tensors(s)
        return
    embedding = "token_embd.weight", (s.width, s.vocab), "F16"
    if s.arch not in OWN_LAYERS:
        yield embedding
    if s.arch == "qwen4exp":
        yield from qwen4_mix(s, "output_hc")
    else:
        yield "output_norm.weight", (s.width,), "F32"
    if s.arch == "deepseek4":
        yield from sinkhorn_mix(s, "output_hc", STREAMS, 1)
    yield "output.weight", (s.width, s.vocab), s.output_type
    for layer in range(s.layers):
        for name, dims, kind in OWN_LAYERS.get(s.arch, plain_layer)(s, layer):
            yield f"blk.{layer}.{name}", dims, kind
    if s.arch in OWN_LAYERS:
        yield embedding  # which is slow to make, so in these large files the layers are written meanwhile
    if has_block(s):
        yield from ((f"blk.{s.layers}.{name}", dims, kind) for name, dims, kind in multi_token_block(s))
    if s.arch == "qwen4exp":
        yield NGRAM_TABLE, (NGRAM_COLUMNS, NGRAM_ROWS), "IQ4_NL"


def settings(s: Shape) -> dict[str, object]:
    """By their keys after the architecture's name."""
    model: dict[str, object] = {
        "block_count": s.layers,
        "context_length": s.context,
        "embedding_length": s.width,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if s.experts:
        model |= {"expert_count": s.experts, "expert_used_count": s.experts_used, "expert_feed_forward_length": s.ffn}
    if has_block(s):
        model |= {"block_count": s.layers + 1, "nextn_predict_layers": 1}
    if s.arch == "dflash":
        model |= {"block_size": 16, "target_layers": DFLASH_TARGET_LAYERS}
    if s.experts and s.delta_heads:
        model["expert_shared_feed_forward_length"] = s.ffn
    if s.delta_heads:
        model |= {
            "full_attention_interval": 4,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": DELTA_HEAD_DIM,
            "ssm.group_count": DELTA_KEY_HEADS,
            "ssm.time_step_rank": s.delta_heads,
            "ssm.inner_size": s.delta_heads * DELTA_HEAD_DIM,
        }
    return model | (OWN_SETTINGS[s.arch](s) if s.arch in OWN_SETTINGS else {})
