"""Real architectures: tiny configurations, random weights, train mode."""

import pytest
import torch

import dpaudit

T = pytest.importorskip("transformers")

BATCH = 6
ENCODER = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
DECODER = dict(ENCODER, vocab_size=50, num_key_value_heads=2, use_cache=False)
SEQ2SEQ = dict(
    d_model=16,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=32,
    decoder_ffn_dim=32,
    vocab_size=50,
    use_cache=False,
)
SPECIAL_TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)


def text():
    mask = torch.arange(9) < torch.tensor([9, 4, 7, 9, 3, 6])[:, None]
    return dict(input_ids=torch.randint(3, 50, (BATCH, 9)), attention_mask=mask.long())


def pair():
    return dict(text(), decoder_input_ids=torch.randint(3, 50, (BATCH, 5)))


def images():
    return dict(pixel_values=torch.randn(BATCH, 3, 16, 16))


def wav2vec2(**more):
    sizes = dict(conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 4), num_conv_pos_embeddings=4)
    return T.Wav2Vec2Model(T.Wav2Vec2Config(**ENCODER, **sizes, num_conv_pos_embedding_groups=2, **more))


def whisper():
    config = T.WhisperConfig(**SEQ2SEQ, **SPECIAL_TOKENS, num_mel_bins=8, max_source_positions=10)
    return T.WhisperForConditionalGeneration(config)


def clip():
    vision = dict(ENCODER, image_size=16, patch_size=8)
    return T.CLIPModel(T.CLIPConfig(text_config=dict(ENCODER, vocab_size=50), vision_config=vision, projection_dim=8))


def resnet():
    return T.ResNetForImageClassification(T.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1]))


def mixtral():
    return T.MixtralForCausalLM(T.MixtralConfig(**DECODER, num_local_experts=4, router_jitter_noise=0.1))


CORRECT = {
    "bert": (lambda: T.BertForSequenceClassification(T.BertConfig(**ENCODER, vocab_size=50)), text),
    "roberta": (lambda: T.RobertaForMaskedLM(T.RobertaConfig(**ENCODER, vocab_size=50)), text),
    "distilbert": (lambda: T.DistilBertModel(T.DistilBertConfig(dim=16, n_layers=2, n_heads=2, vocab_size=50)), text),
    "deberta": (lambda: T.DebertaV2Model(T.DebertaV2Config(**ENCODER, vocab_size=50, relative_attention=True)), text),
    "gpt2": (lambda: T.GPT2LMHeadModel(T.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50)), text),
    "llama": (lambda: T.LlamaForCausalLM(T.LlamaConfig(**DECODER)), text),
    "mixtral": (mixtral, text),
    "t5": (
        lambda: T.T5Model(T.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, use_cache=False)),
        pair,
    ),
    "bart": (lambda: T.BartForConditionalGeneration(T.BartConfig(**SEQ2SEQ, encoder_layerdrop=0.1)), pair),
    "vit": (lambda: T.ViTForImageClassification(T.ViTConfig(**ENCODER, image_size=16, patch_size=8)), images),
    "convnext": (
        lambda: T.ConvNextModel(T.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], drop_path_rate=0.3)),
        images,
    ),
    "swin": (
        lambda: T.SwinModel(
            T.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=2)
        ),
        images,
    ),
    "wav2vec2": (lambda: wav2vec2(mask_time_prob=0.0), lambda: dict(input_values=torch.randn(BATCH, 400))),
    "whisper": (
        whisper,
        lambda: dict(input_features=torch.randn(BATCH, 8, 20), decoder_input_ids=torch.randint(3, 50, (BATCH, 5))),
    ),
}


def loud(report):
    return [finding.rule for finding in report.findings if finding.severity != "info"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CORRECT)
def test_correct_architecture_passes(name, device):
    build, example = CORRECT[name]
    kwargs = {key: value.to(device) for key, value in example().items()}
    report = dpaudit.audit(build().train().to(device), kwargs=kwargs, replicas=4)
    assert report.ok, report
    assert not report.not_checked, report
    assert {record.batch_dim for record in report.inputs} == {0}


def test_spec_augment_draws_from_numpy_so_values_are_listed_as_not_checked():
    model = wav2vec2(mask_time_prob=0.3, mask_time_length=3).train()
    report = dpaudit.audit(model, torch.randn(BATCH, 400), replicas=3)
    assert report.ok, report
    assert "random" in report.not_checked[0].reason


def test_gradient_checkpointing_passes():
    model = CORRECT["llama"][0]().train()
    model.gradient_checkpointing_enable()
    report = dpaudit.audit(model, kwargs=text(), replicas=3)
    assert report.ok and not report.not_checked, report


def test_batch_norm_in_a_resnet_is_named():
    assert loud(dpaudit.audit(resnet().train(), kwargs=images(), replicas=2)) == ["per-replica-norm"]


def test_clip_compares_every_image_with_every_text():
    report = dpaudit.audit(clip().train(), kwargs=text() | images(), replicas=2)
    assert loud(report) == ["cross-sample-op"], report


@pytest.mark.parametrize("padded, rule", [(False, "scalar-gather"), (True, "biased-mean")])
def test_language_model_loss(padded, rule):
    batch = text()
    labels = batch["input_ids"].masked_fill((batch["attention_mask"] == 0) & padded, -100)
    report = dpaudit.audit(CORRECT["llama"][0]().train(), kwargs=dict(batch, labels=labels), replicas=2)
    assert loud(report) == [rule], report


@pytest.mark.parametrize("replicas", [3, BATCH])
def test_one_row_per_replica_as_trainer_passes_it_is_no_wrong_split(replicas):
    batch = text()
    batch |= dict(labels=batch["input_ids"], num_items_in_batch=torch.full((replicas, 1), 48))
    report = dpaudit.audit(CORRECT["llama"][0]().train(), kwargs=batch, replicas=replicas)
    assert loud(report) == ["scalar-gather"], report
    assert "the sum of the replicas' values is" in report.findings[0].notes[0]


def test_one_row_per_replica_on_a_last_batch_of_one():
    ids = torch.randint(50, (1, 9))
    batch = dict(input_ids=ids, labels=ids, num_items_in_batch=torch.full((3, 1), 8))
    report = dpaudit.audit(CORRECT["llama"][0](), kwargs=batch, replicas=3)
    assert set(loud(report)) <= {"scalar-gather"}, report
    assert report.inputs[-1].batch_dim_source == "absent"
