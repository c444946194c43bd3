"""Tiny models of transformers and diffusers, built from their configurations."""

from functools import partial
from typing import Any

import torch
from torch import nn

from scripts.benchmarks.libraries.examples import Builders, in_modes
from scripts.benchmarks.libraries.oracle import Inputs

# A configuration gets those of these settings that it has.
_SMALL = {
    16: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size decoder_hidden_size "
    "intermediate_size d_ff ffn_dim hidden_dim d_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size decoder_intermediate_size projection_dim image_size emb_dim",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers num_attention_heads n_head n_heads num_heads "
    "num_key_value_heads encoder_attention_heads decoder_attention_heads decoder_num_attention_heads "
    "num_experts_per_tok num_conv_pos_embedding_groups mask_time_length eos_token_id",
    1: "encoder_layers decoder_layers decoder_num_hidden_layers num_sparse_encoder_layers num_sparse_decoder_layers "
    "bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    4: "num_experts num_local_experts rotary_dim num_conv_pos_embeddings num_detection_tokens",
    8: "head_dim d_kv d_head patch_size",
    50: "vocab_size decoder_vocab_size",
    64: "max_position_embeddings n_positions",
}
_SPEECH = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2), "mask_time_prob": 0.3}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 2}
_SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm", "unispeech"), _SPEECH),
    **dict.fromkeys(("convnext", "convnextv2", "resnet"), _STAGES),
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 2},
    "xlnet": {"max_position_embeddings": None},
    **{name: {"decoder_start_token_id": 0} for name in ("t5", "switch_transformers")},
    **{name: {"num_labels": 40} for name in ("ernie", "roformer", "megatron-bert", "camembert")},
    "falcon": {"head_dim": None},
    "mixtral": {"output_router_logits": True, "router_jitter_noise": 0.1},
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_sparse_step": 1},
    "vit_mae": {"patch_size": 4},
    "yolos": {"image_size": [16, 16]},
}


def _transformer(model_type: str, head: str, **settings: Any) -> nn.Module:
    import transformers

    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    small = {name: value for value, names in _SMALL.items() for name in names.split()}
    if model_type == "clip":
        settings |= {"text_config": small, "vision_config": small}
    settings = {name: small[name] for name in small.keys() & defaults} | _SETTINGS.get(model_type, {}) | settings
    config = config_class(**{name: value for name, value in settings.items() if value is not None})
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def _text(size: int, labels: str = "", **options: Any) -> Inputs:
    tokens = torch.randint(5, 40, (size, 7))
    mask = (torch.arange(7) < 7 - torch.arange(size)[:, None] % 3).long()
    by_name = {
        "": {},
        "tokens": {"labels": tokens.clone()},
        "unpadded": {"labels": tokens.masked_fill(mask == 0, -100)},
        "classes": {"labels": torch.randint(2, (size,))},
        "spans": {"start_positions": torch.randint(3, (size,)), "end_positions": torch.randint(3, 5, (size,))},
    }
    return (), {"input_ids": tokens, "attention_mask": mask, **by_name[labels], **options}


def _pixels(size: int, labelled: bool = False) -> Inputs:
    labels = {"labels": torch.randint(2, (size,))} if labelled else {}
    return (), {"pixel_values": torch.randn(size, 3, 16, 16), **labels}


def _speech(size: int) -> Inputs:
    return (), {"input_values": torch.randn(size, 96), "labels": torch.randint(5, 40, (size, 3))}


def _captioned(size: int) -> Inputs:
    return (), {**_text(size)[1], **_pixels(size)[1], "return_loss": True}


def transformers_models() -> Builders:
    uncached = partial(_text, labels="tokens", use_cache=False)
    groups: list[tuple[str, Any, str, str]] = [
        ("", _text, "eval", "bert xlm-roberta deberta layoutlm splinter rembert gpt2 xlnet qwen3"),
        ("ForMaskedLM", partial(_text, labels="unpadded"), "train", "roberta albert electra mpnet convbert modernbert"),
        ("ForTokenClassification", partial(_text, labels="tokens"), "train", "ernie roformer megatron-bert camembert"),
        ("ForSequenceClassification", partial(_text, labels="classes"), "train", "bert distilbert deberta-v2 xlm"),
        (
            "ForQuestionAnswering",
            partial(_text, labels="spans"),
            "train",
            "data2vec-text nystromformer roberta-prelayernorm",
        ),
        ("ForCausalLM", uncached, "train", "gpt2 llama mistral qwen2 gemma phi opt bloom gpt_neox gptj falcon olmo"),
        ("ForCausalLM", uncached, "train", "stablelm starcoder2 mpt mamba biogpt xglm gemma2 phi3 olmo2 granite"),
        ("ForCausalLM", uncached, "train", "mixtral qwen2_moe qwen3_moe olmoe granitemoe"),
        ("ForSeq2SeqLM", uncached, "train", "t5 mt5 bart mbart pegasus marian m2m_100 switch_transformers nllb-moe"),
        ("ForImageClassification", partial(_pixels, labelled=True), "train", "vit beit swin convnext resnet"),
        ("", _pixels, "eval", "dinov2 convnextv2 yolos vit_mae"),
        ("ForPreTraining", _pixels, "train", "vit_mae"),
        ("ForCTC", _speech, "train", "wav2vec2 hubert wavlm unispeech"),
        ("", _captioned, "train", "clip"),
    ]
    for head, inputs, mode, model_types in groups:
        for model_type in model_types.split():
            yield from in_modes(f"transformers/{model_type}", partial(_transformer, model_type, head), inputs, mode)


def diffusers_models() -> Builders:
    import diffusers

    def latents(size: int) -> torch.Tensor:
        return torch.randn(size, 3, 8, 8)

    def steps(size: int) -> torch.Tensor:
        return torch.randint(1000, (size,))

    def conditioned(size: int) -> Inputs:
        return (latents(size), steps(size), torch.randn(size, 3, 8)), {}

    def flux_inputs(size: int) -> Inputs:
        tensors = {
            "encoder_hidden_states": torch.randn(size, 3, 8),
            "pooled_projections": torch.randn(size, 8),
            "timestep": torch.rand(size),
            "img_ids": torch.arange(18.0).view(6, 3),
            "txt_ids": torch.zeros(3, 3),
        }
        return (torch.randn(size, 6, 8),), tensors

    blocks = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2, "in_channels": 3}
    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    unet = partial(diffusers.UNet2DModel, down_block_types=down, up_block_types=up, dropout=0.1, **blocks)
    cross = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 8, **blocks}
    conditional = partial(
        diffusers.UNet2DConditionModel,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=2,
        **cross,
    )
    coder = {"block_out_channels": (8,), "norm_num_groups": 2}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
    joint = {"joint_attention_dim": 8, "pooled_projection_dim": 8, **heads}
    models: dict[str, tuple[Any, Any]] = {
        "UNet2D": (unet, lambda size: ((latents(size), steps(size)), {})),
        "UNet2D:one_step": (unet, lambda size: ((latents(size), torch.tensor([10])), {})),
        "UNet2D:scalar_step": (unet, lambda size: ((latents(size), torch.tensor(10)), {})),
        "UNet2DCondition": (conditional, conditioned),
        "AutoencoderKL": (
            partial(diffusers.AutoencoderKL, **coder),
            lambda size: ((latents(size),), {"sample_posterior": True}),
        ),
        "VQ": (partial(diffusers.VQModel, num_vq_embeddings=8, **coder), lambda size: ((latents(size),), {})),
        "DiT": (
            partial(diffusers.DiTTransformer2DModel, in_channels=3, sample_size=8, **heads),
            lambda size: ((latents(size), steps(size), steps(size)), {}),
        ),
        "Transformer2D": (
            partial(diffusers.Transformer2DModel, in_channels=3, norm_num_groups=1, **heads),
            lambda size: ((latents(size),), {}),
        ),
        "Prior": (
            partial(diffusers.PriorTransformer, embedding_dim=8, num_embeddings=3, **heads),
            lambda size: ((torch.randn(size, 8), steps(size), torch.randn(size, 8), torch.randn(size, 3, 8)), {}),
        ),
        "SD3": (
            partial(diffusers.SD3Transformer2DModel, 8, in_channels=3, caption_projection_dim=16, **joint),
            lambda size: ((latents(size), torch.randn(size, 3, 8), torch.randn(size, 8), steps(size)), {}),
        ),
        "Flux": (
            partial(
                diffusers.FluxTransformer2DModel, in_channels=8, num_single_layers=1, axes_dims_rope=(2, 2, 4), **joint
            ),
            flux_inputs,
        ),
    }
    for name, (build, inputs) in models.items():
        yield from in_modes(f"diffusers/{name}", build, inputs, "train")
