"""Loads Hugging Face classifiers, adapters and preprocessors. Remote code is always off."""

from pathlib import Path
from typing import Any

from layerknn.core.errors import Error, require, some
from layerknn.models import hub

_SAFE = {"trust_remote_code": False}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_FILES = ("tokenizer_config.json", "preprocessor_config.json")
_HEADS = ("SequenceClassification", "ImageClassification", "AudioClassification")


def classifier(name: str) -> Any:
    """The trained classifier in a folder or on the hub, or the one that an adapter there makes."""
    require("torch", "transformers")
    if _is_adapter(name):
        return _adapted(name)
    model, missing = _loaded(name)
    _refuse_untrained(name, missing)
    return model


def beside(spec: str, native: Any) -> str | None:
    """Where a Hugging Face model, or an ONNX export of one, has its preprocessor."""
    if isinstance(native, Path):
        # The hub keeps exports in a folder of their own.
        folders = native.absolute().parents[: 2 if native.absolute().parent.name == "onnx" else 1]
        return next((str(x) for x in folders if any((x / file).exists() for file in _FILES)), None)
    if hasattr(native, "peft_config") and ":" not in spec[2:]:
        return spec if any(hub.file_of(spec, file) for file in _FILES) else native.name_or_path
    return getattr(native, "name_or_path", None)


def preprocessor(name: str, native: Any) -> Any:
    """The tokenizer, image processor or feature extractor in `name` that suits the model."""
    transformers = _transformers()
    takes = getattr(native, "main_input_name", None)
    files = [] if takes == "input_ids" else [hub.file_of(name, file) for file in _PROCESSOR_FILES]
    if any(file and "sampling_rate" in file.read_text("utf-8") for file in files):
        return transformers.AutoFeatureExtractor.from_pretrained(name, **_SAFE)
    if takes == "pixel_values" or (takes is None and any(files)):
        return transformers.AutoImageProcessor.from_pretrained(name, **_SAFE)
    return hub.tokenizer(name)


def _loaded(name: str, **changes: Any) -> tuple[Any, set[str]]:
    """A model with a classification head, and the names of the weights that `name` lacks."""
    transformers = _transformers()
    config = transformers.AutoConfig.from_pretrained(name, **_SAFE)
    saved_as = " ".join(config.architectures or ())
    takes = {
        "ImageClassification": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        "AudioClassification": transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING,
    }
    if "ForTokenClassification" in saved_as:
        raise Error(f'"{name}" is a token classifier. layerknn takes one class per input.')
    # An audio model's head may be called a sequence classifier too.
    heads = [head for head, kinds in takes.items() if type(config) in kinds]
    if not heads or (_HEADS[0] in saved_as and heads != [_HEADS[2]]):
        heads = [_HEADS[0]]
    kind = getattr(transformers, f"AutoModelFor{heads[0]}")
    model, report = kind.from_pretrained(name, output_loading_info=True, **_SAFE, **changes)
    return model, set(report["missing_keys"])


def _adapted(name: str) -> Any:
    """An adapter holds its own head, but does not say how many classes that has."""
    peft = require("peft", "peft")
    base = hub.settings(name, "adapter_config.json")["base_model_name_or_path"]
    saved = peft.load_peft_weights(name, device="cpu")
    saved = {key.removeprefix("base_model.model."): value for key, value in saved.items()}
    model, missing = _loaded(base)
    own = model.state_dict()
    if sizes := {len(x) for key, x in saved.items() if key in own and own[key].shape != x.shape}:
        model, missing = _loaded(base, num_labels=min(sizes), ignore_mismatched_sizes=True)
    _refuse_untrained(f"{name}, an adapter of {base},", missing - set(saved))
    return peft.PeftModel.from_pretrained(model, name).eval()


def _is_adapter(name: str) -> bool:
    return not hub.file_of(name, "config.json") and bool(hub.file_of(name, "adapter_config.json"))


def _refuse_untrained(name: str, missing: set[str]) -> None:
    if missing:
        raise Error(
            f"{name} is not a trained classifier: it has no weights for "
            f"{some(sorted(missing), 3)}, which would be random. Fine-tune it, and give the folder "
            "from save_pretrained."
        )


def _transformers() -> Any:
    transformers = require("transformers", "transformers")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers
