"""Loads models, adapters and preprocessors of Hugging Face's, never with their own code."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layerknn.core.errors import Either, Error, require, some

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PREPROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json")


def anchored(name: str) -> str:
    """`name` with any path made absolute, so that it means the same in any working directory."""
    prefix = "timm:" if name.startswith("timm:") else ""
    path = Path(name.removeprefix(prefix)).expanduser()
    if not (name and os.path.exists(path)):  # noqa: PTH110 (a long name makes pathlib raise)
        return name
    # A link is not followed: its target may have another ending, and other files beside it.
    return prefix + str(path.parent.resolve() / path.name)


@contextmanager
def loading(what: str, remedy: object = "Check the name.") -> Iterator[None]:
    """Libraries and users' functions raise anything, and none of it is a fault of ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {error}".strip().rstrip(".")
        if "trust_remote_code" in said:
            said = "it needs code of its own, which layerknn never runs"
            raise Error(
                f"Cannot load {what} ({said}). If you trust that code, load the model ",
                Either("yourself.", "in a function: module:function."),
            ) from error
        raise Error(f"Cannot load {what} ({said}). ", remedy) from error


def load(kind: str, name: str, what: str, revision: str | None = None) -> Any:
    """What the class `kind` of transformers loads from `name`. A model is in float32."""
    with loading(f'the {what} "{name}"'):
        if "Model" not in kind:
            return _pretrained(kind, name, revision=revision)
        base, revision = _base_of(name)
        # By itself, transformers would put an adapter on the main branch of its base.
        model, missing = _model(
            kind, base if revision else name, dtype="float32", revision=revision
        )
        if revision:
            model.load_adapter(name)
    # These are not used, and many checkpoints lack them.
    unused = ("pooler.", "masked_spec_embed", "mask_token")
    if needed := sorted(x for x in missing if not any(y in x for y in unused)):
        raise Error(f'The {what} "{name}" has no weights for {some(needed, 3)}. Choose another.')
    return model


def classifier(name: str) -> Any:
    """The trained classifier in a folder or on the hub, or the one that an adapter there makes."""
    require("torch", "transformers")
    base, revision = _base_of(name)
    if base and (revision or not file_of(name, "config.json")):
        return _adapted(name, base, revision)
    model, missing = _with_head(name)
    _refuse_untrained(name, missing)
    return model


def preprocessor_beside(model: Any, spec: str | None) -> str | None:
    """Where a Hugging Face model, or an ONNX export of one, has its preprocessor."""
    if isinstance(model, Path):
        # The hub keeps exports in a folder of their own.
        folders = model.absolute().parents[: 2 if model.absolute().parent.name == "onnx" else 1]
        files = (folder / file for folder in folders for file in _PREPROCESSOR_FILES)
        return next((str(file.parent) for file in files if file.exists()), None)
    is_adapter = hasattr(model, "peft_config")
    if spec and is_adapter and any(file_of(spec, file) for file in _PREPROCESSOR_FILES):
        return spec
    return getattr(model, "name_or_path", None) or None


def revision_of(model: Any, name: str) -> str | None:
    """The revision of `name` that `model` needs, if it is an adapter of that base."""
    adapters = getattr(model, "peft_config", {}).values()
    return next((x.revision for x in adapters if x.base_model_name_or_path == name), None)


def preprocessor(name: str, kind: str | None, revision: str | None = None) -> Any:
    """The tokenizer, image processor or feature extractor in `name`, for samples of `kind`."""
    remedy = Either("See ModelOptions.preprocessor.", "See --preprocessor.")
    with loading(f'a tokenizer or image processor from "{name}"', remedy):
        files = [] if kind == "text" else [file_of(name, x, revision) for x in _PROCESSOR_FILES]
        if kind == "audio" or any(x and "sampling_rate" in x.read_text("utf-8") for x in files):
            return _pretrained("AutoFeatureExtractor", name, revision=revision)
        if kind == "image" or any(files):
            return _pretrained("AutoImageProcessor", name, revision=revision)
    return tokenizer(name, revision)


def _pretrained(kind: str, name: str, **options: Any) -> Any:
    transformers = require("transformers", "transformers")
    with quiet():
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)


def _model(kind: str, name: str, **options: Any) -> tuple[Any, set[str]]:
    """A model, and the names of the weights that `name` lacks."""
    require("torch", "transformers")
    model, report = _pretrained(kind, name, output_loading_info=True, **options)
    return model, set(report["missing_keys"])


def _with_head(name: str, of_tokens: bool = False, **options: Any) -> tuple[Any, set[str]]:
    """As `_model`, with the classification head that suits the configuration."""
    transformers = require("transformers", "transformers")
    config = _pretrained("AutoConfig", name, revision=options.get("revision"))
    saved_as = " ".join(config.architectures or ())
    of_images = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    head = "Sequence"
    if of_tokens or "ForTokenClassification" in saved_as:
        head = "Token"
    elif of_images and "SequenceClassification" not in saved_as:
        head = "Image"
    elif not of_images and type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING:
        head = "Audio"  # Its head may be called a sequence classifier too.
    return _model(f"AutoModelFor{head}Classification", name, **options)


def _base_of(name: str) -> tuple[Any, str | None]:
    """The name and the revision of an adapter's base model. Any other model has neither."""
    adapter = settings(name, "adapter_config.json") or {}
    return adapter.get("base_model_name_or_path"), adapter.get("revision")


def _adapted(name: str, base: str, revision: str | None) -> Any:
    """An adapter holds its own head, but does not say how many classes that has."""
    peft = require("peft", "peft")
    saved = peft.load_peft_weights(name, device="cpu")
    saved = {key.removeprefix("base_model.model."): value for key, value in saved.items()}
    words = len(tokenizer(name)) if file_of(name, "tokenizer_config.json") else 0
    of_tokens = settings(name, "adapter_config.json").get("task_type") == "TOKEN_CLS"

    def loaded(**options: Any) -> tuple[Any, set[str]]:
        model, missing = _with_head(base, of_tokens, revision=revision, **options)
        # As in PEFT's own loader, the base makes room for tokens that the adapter has added.
        if words and words > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(words, mean_resizing=False)
        return model, missing

    model, missing = loaded()
    own = model.state_dict()
    if sizes := {len(x) for key, x in saved.items() if key in own and own[key].shape != x.shape}:
        model, missing = loaded(num_labels=min(sizes), ignore_mismatched_sizes=True)
    _refuse_untrained(f"{name}, an adapter of {base},", missing - set(saved))
    return peft.PeftModel.from_pretrained(model, name).eval()


def _refuse_untrained(name: str, missing: set[str]) -> None:
    if missing:
        raise Error(
            f"{name} is not a trained classifier: it has no weights for "
            f"{some(sorted(missing), 3)}, which would be random. Fine-tune it, and give the folder "
            "from save_pretrained."
        )


@contextmanager
def quiet() -> Iterator[None]:
    """Keeps transformers from printing reports and progress bars."""
    logging = require("transformers", "transformers").logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def tokenizer(name: str, revision: str | None = None) -> Any:
    """The tokenizer in `name`."""
    found = load("AutoTokenizer", name, "tokenizer of", revision)
    # Without its files, a tokenizer loads all the same, and knows no word.
    if len(found) <= len(found.all_special_tokens):
        raise Error(f'"{name}" has no tokenizer. Save the tokenizer beside the model.')
    return found


def settings(name: str, file: str) -> Any:
    """The content of a JSON file beside the model, or None."""
    path = file_of(name, file)
    return json.loads(path.read_bytes()) if path else None


def file_of(name: str, file: str, revision: str | None = None) -> Path | None:
    """A file beside the model, if it has one of that name."""
    utils = require("transformers", "transformers").utils
    path = utils.cached_file(
        name, file, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return Path(path) if path else None
