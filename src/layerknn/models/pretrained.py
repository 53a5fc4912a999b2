"""Pretrained encoders of texts, images and sounds, by their Hugging Face or timm names."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import Error, require
from layerknn.data import media
from layerknn.models import hub, pieces, texts
from layerknn.models.pieces import TokenLimit

TOKENS_AT_ONCE = 2_048
IMAGES_AT_ONCE = 16
# The kinds of pooling that `Hub` has, by the names of earlier and later sentence-transformers.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_tokens": "mean",
    **{mode: mode for mode in ("cls", "lasttoken", "mean")},
}
_PLAIN_READING = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


def load(name: str, by_library: bool = True) -> Any:
    """The encoder `name`. It has a method for each kind of sample that it `takes`.

    Unless `by_library`, a transformer is pooled here even if sentence-transformers has saved it.
    """
    if name.startswith(("timm:", "timm/")) or _is_bare_timm_name(name):
        return Timm(name)
    with hub.loading(f'the encoder "{name}"'):
        require("torch", "transformers")
        config, modules = hub.settings(name, "config.json"), hub.settings(name, "modules.json")
        if modules and (config is None or (by_library and _needs_library(name, modules))):
            return Sentences(name)
    if config is None:
        raise Error(f'The encoder "{name}" has no config.json. Check the name.')
    return Timm(name) if "pretrained_cfg" in config and "model_type" not in config else Hub(name)


def _needs_library(name: str, modules: list[dict[str, str]]) -> bool:
    """Whether sentence-transformers is at hand, or `Hub` would give other vectors than it does."""
    if find_spec("sentence_transformers"):
        return True
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    pooling, reading, whole = (
        hub.settings(name, f"{file}.json") or {}
        for file in ("1_Pooling/config", "sentence_bert_config", "config_sentence_transformers")
    )
    modes = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    stated = {key: value for key, value in reading.items() if value and key != "max_seq_length"}
    return not (
        kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
        and [_MODES.get(x) for x in modes or [str(pooling.get("pooling_mode"))]]
        == [_pooling(pooling)]
        and all(_PLAIN_READING.get(key) == value for key, value in stated.items())
        and not (whole.get("default_prompt_name") or whole.get("truncate_dim"))
    )


def _is_bare_timm_name(name: str) -> bool:
    plain = "/" not in name and not Path(name).exists() and find_spec("timm")
    return bool(plain and require("timm", "timm").is_model(name))


def timm_transform(
    model: Any, size: Any = None, mean: Any = None, std: Any = None
) -> Callable[[Any], Any]:
    """The model's own evaluation transform, with any size, mean and deviation of the user's."""
    data = require("timm.data", "timm")
    config = data.resolve_model_data_config(model)
    channels, *own = config["input_size"]
    config["input_size"] = (channels, *(size or own))
    config.update(mean=mean or config["mean"], std=std or config["std"])
    return partial(_in_mode, "L" if channels == 1 else "RGB", data.create_transform(**config))


def _in_mode(mode: str, transform: Callable[[Any], Any], image: Any) -> Any:
    return transform(image.convert(mode))


class Timm:
    """The vectors that enter a timm model's head."""

    takes: Sequence[str] = ("image",)

    def __init__(self, name: str) -> None:
        timm, source = require("timm", "timm"), name.removeprefix("timm:")
        prefix = "local-dir:" if Path(source).is_dir() else "hf-hub:" if "/" in source else ""
        with hub.loading(f'the encoder "{name}"'):
            self.model = timm.create_model(prefix + source, pretrained=True, num_classes=0).eval()
        self._transform = timm_transform(self.model)

    def image(self, images: list[Any]) -> list[Any]:
        pixels = require("torch", "timm").stack(list(map(self._transform, images)))
        return [self.model(pixels.to(next(self.model.parameters())))]


class Sentences:
    """A sentence-transformers model, which that library runs."""

    def __init__(self, name: str) -> None:
        library = require("sentence_transformers", "sentence-transformers")
        with hub.quiet():
            self.model = library.SentenceTransformer(name, device="cpu", trust_remote_code=False)
        self.model.float()
        self.takes = [kind for kind in ("text", "image", "audio") if self.model.supports(kind)]
        self.limit = TokenLimit.of_sentence_model(self.model)

    def text(self, *columns: list[str]) -> list[Any]:
        inputs = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        return [self.model.encode(inputs, show_progress_bar=False)]

    def image(self, images: list[Any]) -> list[Any]:
        return [self.model.encode(images, show_progress_bar=False)]

    def audio(self, sounds: list[Any]) -> list[Any]:
        processor = self.model.processor
        rate = getattr(processor, "feature_extractor", processor).sampling_rate
        waves = [{"array": media.resampled(x, rate), "sampling_rate": rate} for x in sounds]
        # Padding would change what the model hears.
        return [self.model.encode(waves, batch_size=1, show_progress_bar=False)]


class Hub:
    """A transformers model without its head. Texts get the mean over their tokens, or one token."""

    def __init__(self, name: str) -> None:
        self.model = model = hub.load("AutoModel", name, "encoder")
        # CLIP and its kin take both.
        self._two_towers = hasattr(model, "get_text_features") and hasattr(model, "vision_model")
        main = "input_ids" if self._two_towers else model.main_input_name
        kind = {"input_ids": "text", "pixel_values": "image"}.get(main, "audio")
        self.takes: Sequence[str] = ("text", "image") if self._two_towers else (kind,)
        if model.config.is_encoder_decoder:
            self.model = model.get_encoder()
        if "text" in self.takes:
            self._tokenizer = hub.tokenizer(name)
            self._tokenizer.padding_side = "right"
            if self._tokenizer.pad_token is None:
                self._tokenizer.pad_token = self._tokenizer.eos_token
            stated = (hub.settings(name, "sentence_bert_config.json") or {}).get("max_seq_length")
            self._most = texts.most_tokens(self._tokenizer, model, stated or texts.USUAL_TOKENS)
            self.limit = TokenLimit(self._tokenizer, self._most)
            self._pooling = _pooling(hub.settings(name, "1_Pooling/config.json") or {})
        if "image" in self.takes:
            self._processor = hub.load("AutoImageProcessor", name, "image processor of")
        if "audio" in self.takes:
            self._extractor = hub.load("AutoFeatureExtractor", name, "feature extractor of")

    def text(self, *columns: list[str]) -> list[Any]:
        with texts.TOKENIZING:
            tokens = self._tokenizer(*columns, truncation=True, max_length=self._most)
        rows = [
            dict(zip(tokens, values, strict=True)) for values in zip(*tokens.values(), strict=True)
        ]
        # A model cannot run on no tokens at all.
        nothing = {key: [int(key == "attention_mask")] for key in tokens}
        rows = [row if row["input_ids"] else nothing for row in rows]
        groups = list(hub.alike([len(row["input_ids"]) for row in rows], TOKENS_AT_ONCE))
        parts = [self._pooled([rows[i] for i in group]) for group in groups]
        return [np.concatenate(parts)[np.argsort(np.concatenate(groups))]]

    def _pooled(self, rows: list[dict[str, list[int]]]) -> np.ndarray:
        # SigLIP reads the last position, padding or not.
        padding = {"padding": "max_length", "max_length": self._most} if self._two_towers else {}
        inputs = self._tokenizer.pad(rows, return_tensors="pt", verbose=False, **padding)
        inputs = inputs.to(self.model.device)
        if self._two_towers:
            return checks.as_array(
                self.model.get_text_features(**inputs).pooler_output, "the vectors"
            )
        states, mask = self.model(**inputs).last_hidden_state, inputs["attention_mask"]
        if self._pooling == "mean":
            vectors = (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
        else:
            vectors = states[range(len(rows)), 0 if self._pooling == "cls" else mask.sum(1) - 1]
        return checks.as_array(vectors, "the vectors")

    def image(self, images: list[Any]) -> list[Any]:
        inputs = self._processor(images, return_tensors="pt").to(self.model.device)
        if self._two_towers:
            return [self.model.get_image_features(**inputs).pooler_output]
        result = self.model(**inputs)
        pooled, states = result.get("pooler_output"), result.last_hidden_state
        # ViT's pooler is a layer that its checkpoints lack, so it would be random.
        if pooled is None or hasattr(getattr(self.model, "pooler", None), "dense"):
            pooled = states.mean((2, 3)) if states.ndim == 4 else states.mean(1)
        return [pooled.flatten(1)]

    def audio(self, sounds: list[Any]) -> list[Any]:
        """The middle of a speech model tells sounds apart, and its end what was trained for."""
        states = list(map(self._heard, sounds))
        return [np.stack([x[depth] for x in states]) for depth in (len(states[0]) // 2, -1)]

    def _heard(self, sound: Any) -> list[np.ndarray]:
        """Each hidden state's mean over one sound. Padding would change what the model hears."""
        rate, torch = self._extractor.sampling_rate, require("torch", "transformers")
        wave = media.resampled(sound, rate)[: pieces.SECONDS_AT_ONCE * rate]
        found = media.features(self._extractor, {"array": wave, "sampling_rate": rate})
        inputs = {name: torch.as_tensor(x, device=self.model.device) for name, x in found.items()}
        # Whisper pads every sound to `n_samples`, and the silence would drown a short one.
        share = len(wave) / getattr(self._extractor, "n_samples", len(wave))
        return [
            state[0, : max(1, round(share * state.shape[1]))].mean(0).cpu().numpy()
            for state in self.model(**inputs, output_hidden_states=True).hidden_states
        ]


def _pooling(config: dict[str, Any]) -> str:
    named = next((key for key in _MODES if config.get(key)), str(config.get("pooling_mode")))
    return _MODES.get(named, "mean")
