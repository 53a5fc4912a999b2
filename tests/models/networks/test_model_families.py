"""The real libraries' classifiers, in small sizes, from capture to assessment."""

import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import layerknn as lk

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_labels": 3}


def head_input(head, forward):
    seen = []
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        return forward(), seen[0]


def torchvision_vit():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 24, num_classes=3)
    nn.init.normal_(model.heads.head.weight)  # It starts as zeros.
    return model


IMAGE_MODELS = {
    "torchvision resnet": (
        lambda: torchvision.models.resnet18(num_classes=3),
        "relu maxpool layer1 layer2 layer3 layer4 avgpool fc",
    ),
    "torchvision vit": (
        torchvision_vit,
        "conv_proj encoder.layers.encoder_layer_0 encoder.layers.encoder_layer_1 heads:input heads",
    ),
    "timm convnext": (
        lambda: timm.create_model("convnext_atto", dims=(8, 12, 16, 24), num_classes=3),
        "stem stages.0 stages.1 stages.2 stages.3 head.norm head.fc",
    ),
    "timm vit": (
        lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=3),
        "patch_embed blocks.0 blocks.1 fc_norm head",
    ),
    "hugging face vit": (
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=32, intermediate_size=24, **SMALL)
        ),
        "vit.embeddings vit.layers.0 vit.layers.1 classifier:input classifier",
    ),
}


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_classifiers(name, end_to_end):
    make, layers = IMAGE_MODELS[name]
    model, images = make().eval(), torch.randn(24, 3, 32, 32)
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    outputs, penultimate = head_input(head, lambda: model(images))
    inputs = {"pixel_values": images} if "hugging" in name else images
    repository = end_to_end(model, inputs, getattr(outputs, "logits", outputs))
    assert list(repository.layers) == layers.split()
    assert max(repository._widths.values()) <= 2048
    stored = repository._vectors(repository.layers[-2], np.arange(12))
    np.testing.assert_allclose(stored, penultimate[:12], atol=1e-4)


def test_swin_has_its_channels_last():
    model = torchvision.models.SwinTransformer([2, 2], 6, [1, 1], [2, 2], [4, 4]).eval()
    images = torch.randn(2, 3, 16, 16)
    expected = nn.functional.avg_pool2d(model.features[:2](images).permute(0, 3, 1, 2), 2)
    found = lk.capture(model, images, ["features.1"])["features.1"]
    np.testing.assert_allclose(found, expected.detach().flatten(1), atol=1e-5)


TEXT_MODELS = {
    "bert": "bert.embeddings bert.encoder.layer.0 bert.encoder.layer.1 bert.pooler classifier",
    "distilbert": "distilbert.embeddings distilbert.transformer.layer.0 "
    "distilbert.transformer.layer.1 pre_classifier:input pre_classifier classifier",
    "gpt2": "transformer.wte transformer.h.0 transformer.h.1 score:input score",
    "llama": "model.embed_tokens model.layers.0 model.layers.1 score:input score",
}


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_text_classifiers(kind, texts, text_model, end_to_end):
    model = text_model(kind, id2label={0: "no", 1: "maybe", 2: "yes"})
    repository = end_to_end(model, texts, model(**texts).logits.detach())
    assert list(repository.layers) == TEXT_MODELS[kind].split()
    assert repository.class_names == ("no", "maybe", "yes")


@pytest.mark.parametrize("kind", [*TEXT_MODELS, "roberta"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_is_the_same_alone_and_padded(kind, side, texts, text_model):
    model = text_model(kind)
    alone = lk.capture(model, {"input_ids": texts["input_ids"][:1, :3]})
    if side == "left":
        for values in texts.values():
            values[0] = values[0].roll(5)
    padded = lk.capture(model, transformers.BatchEncoding(texts))
    assert list(padded) == list(alone)
    for layer in alone:
        np.testing.assert_allclose(padded[layer][:1], alone[layer], atol=1e-4)


def test_a_decoder_ends_with_its_last_token_and_averages_before(texts, text_model):
    model = text_model("llama")
    with torch.no_grad():
        states = model(**texts, output_hidden_states=True).hidden_states
    acts = lk.capture(model, texts)
    np.testing.assert_allclose(acts["model.layers.0"][1], states[1][1, :4].mean(0), atol=1e-5)
    np.testing.assert_allclose(acts["score:input"][1], states[-1][1, 3], atol=1e-5)
    np.testing.assert_array_equal(acts["score"], acts.outputs)


def test_a_single_block_stays_whole(texts, text_model):
    acts = lk.capture(text_model("bert", num_hidden_layers=1), texts)
    assert list(acts) == ["bert.embeddings", "bert.encoder.layer.0", "bert.pooler", "classifier"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_classifiers(kind, texts, end_to_end):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, 8, padding_idx=0)
            self.rnn = kind(8, 8, num_layers=2, batch_first=True)
            self.fc = nn.Linear(8, 3)

        def forward(self, tokens):
            states, _ = self.rnn(self.embed(tokens))
            return self.fc(states[torch.arange(len(tokens)), (tokens > 0).sum(1) - 1])

    model, tokens = Recurrent(), texts["input_ids"]
    repository = end_to_end(model, tokens, model(tokens).detach())
    assert repository.layers == ("embed", "rnn", "fc:input", "fc")


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, **settings)).eval()


def assert_same(acts, expected):
    assert len(acts) == len(expected), list(acts)
    for ours, theirs in zip(acts.values(), expected.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")
@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.parametrize("dora", [False, True])
def test_a_fresh_adapter_changes_no_layer(kind, dora, texts, text_model):
    model = text_model(kind)
    expected = lk.capture(model, texts)
    assert_same(
        lk.capture(lora(model, target_modules="all-linear", use_dora=dora), texts), expected
    )


def test_an_adapter_on_the_head_is_part_of_it():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    x = torch.randn(5, 6)
    expected = lk.capture(model, x)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0", "2"]))
    assert_same(lk.capture(adapted, x), expected)


@pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")
def test_a_tuned_prompt_leaves_padding_out(texts, text_model):
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    model = peft.get_peft_model(text_model("bert"), config).eval()
    alone = lk.capture(model, {name: values[:1, :3] for name, values in texts.items()})
    assert_same({name: x[:1] for name, x in lk.capture(model, texts).items()}, alone)


@pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")
def test_audio_frames_leave_padding_out():
    frames = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    sizes = {"intermediate_size": 24, "classifier_proj_size": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(feat_extract_norm="layer", **frames, **sizes, **SMALL)
    model, lengths = transformers.Wav2Vec2ForSequenceClassification(config), [400, 123, 259, 260]
    mask = (torch.arange(400) < torch.tensor(lengths)[:, None]).long()
    sounds = torch.randn(4, 400) * mask
    acts = lk.capture(model, {"input_values": sounds, "attention_mask": mask})
    for row in (1, 2, 3):
        sound = sounds[row : row + 1, : lengths[row]]
        alone = lk.capture(model, {"input_values": sound, "attention_mask": sound * 0 + 1 > 0})
        assert_same({name: x[row : row + 1] for name, x in acts.items()}, alone)


def test_offloaded_weights(texts, text_model, tmp_path, end_to_end):
    model = text_model("bert")
    model.save_pretrained(tmp_path / "bert")
    places = {"bert.embeddings": "disk", "bert.encoder": "disk", "bert.pooler": "cpu"}
    offloaded = type(model).from_pretrained(
        tmp_path / "bert",
        device_map={**places, "classifier": "disk"},
        offload_folder=tmp_path / "disk",
    )
    assert next(offloaded.parameters()).is_meta
    repository = end_to_end(offloaded, texts, model(**texts).logits.detach(), reloaded=model)
    assert list(repository.layers) == TEXT_MODELS["bert"].split()


@pytest.mark.parametrize(
    ("key", "meant"), [("input_mask", "attention_mask"), ("segment_ids", "token_type_ids")]
)
def test_a_misnamed_key_that_the_model_would_swallow(key, meant, texts, text_model):
    tokens, ones = texts["input_ids"] + 1, texts["input_ids"] * 0 + 1
    with pytest.raises(lk.Error, match=f'no argument for "{key}".*nothing for "{meant}"'):
        lk.capture(text_model("bert", vocab_size=51), {"input_ids": tokens, key: ones})
