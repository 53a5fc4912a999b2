"""The classifiers that libraries wrap round a network: pipelines and sentence-transformers'.

Where it can be, one is taken apart, so that its network's layers are seen. Otherwise it is called.

A pipeline's `function_to_apply` does not change which class is ahead, so it plays no part, and a
confidence is always a share among all classes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.tasks import MULTILABEL, SINGLE
from layerknn.data import media
from layerknn.data.batches import Batch
from layerknn.models.callers import Caller, Independent, Layers, evaluating, text_samples, texts
from layerknn.models.entities import TokenClassifier
from layerknn.models.estimators import Estimator, is_estimator
from layerknn.models.networks.frameworks import adapt
from layerknn.models.preprocessors import Preparer

LAYER = "embedding"
_VECTORS = "sentence_embedding"
_HEARD = "layerknn_vectors"


def is_sentence_model(model: Any) -> bool:
    return samples.is_a(model, "sentence_transformers.SentenceTransformer")


def prompt_of(model: Any) -> str:
    """What the library puts before each of the model's texts."""
    return model.prompts.get(model.default_prompt_name) or ""


class Wrapper(Caller):
    """A library's model that takes raw samples, and is known by the weights of its `modules`."""

    takes = "raw"
    tolerance = 0.03

    def __init__(self, native: Any, *modules: Any) -> None:
        super().__init__(native)
        self._weights = [adapt(module) for module in modules if module is not None]

    def fingerprint(self) -> str:
        return " ".join(weights.fingerprint() for weights in self._weights)


class Headed(Wrapper):
    """`head` is an estimator, a torch module or a function. Without one, the body ends in it.

    Its sentence vectors are the layer. `names` stand for a head's classes 0, 1 and so on.
    """

    framework = "sentence-transformers"
    layered = True

    def __init__(
        self, body: Any, head: Any = None, normalised: bool = False, names: Any = None
    ) -> None:
        self._module = head if samples.is_a(head, "torch.nn.Module") else None
        super().__init__(body, body, self._module)
        self._normalised, self._names = normalised, names
        self.head = Estimator(head) if is_estimator(head) else head
        self.tasks = self.head.tasks if isinstance(self.head, Estimator) else (SINGLE, MULTILABEL)
        if head is None and type(body[-1]).__name__ in ("Pooling", "Normalize", "StaticEmbedding"):
            raise ArgumentError(
                "This sentence-transformers model has no head, so it gives vectors and no scores. "
                "Pass (model, head), where the head is an estimator or a torch module."
            )

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        inputs = texts(batch, "A sentence-transformers model")
        if len(inputs) > 1:
            raise ArgumentError("A sentence-transformers model takes single texts, not pairs.")
        if self.head is None:
            vectors, result = self._through_its_own_head(inputs[0])
        else:
            vectors = self.native.encode(
                inputs[0], show_progress_bar=False, normalize_embeddings=self._normalised
            )
            result = self._through_the_head(vectors)
        return {LAYER: checks.as_array(vectors, "the sentence vectors")}, result

    def classes(self) -> Sequence[Any] | None:
        own = self.head.classes() if isinstance(self.head, Estimator) else None
        numbered = self._names and own in (None, list(range(len(self._names))))
        return list(self._names) if numbered else own

    def fingerprint(self) -> str:
        head = [self.head.fingerprint()] if isinstance(self.head, Estimator) else []
        return " ".join([super().fingerprint(), *head])

    def _through_the_head(self, vectors: Any) -> Any:
        head, module = self.head, self._module
        if module is not None:
            vectors = import_module("torch").as_tensor(vectors).to(next(module.parameters()))
        with nullcontext() if module is None else evaluating(module):
            return head.decided(Batch(vectors)) if isinstance(head, Estimator) else head(vectors)

    def _through_its_own_head(self, inputs: list[str]) -> tuple[Any, Any]:
        """The vectors that enter the last module that changes their number, and the scores."""
        model, stack = self.native, import_module("torch").stack
        with evaluating(model), _listening(model):
            rows = model.encode(inputs, output_value=None, show_progress_bar=False)
        key = next(key for key in ("scores", "logits", _VECTORS) if key in rows[0])
        scores = stack([row[key] for row in rows])
        stages = [stack([row[x] for row in rows]) for x in rows[0] if x.startswith(_HEARD)]
        return next((x for x in reversed(stages) if x.shape != scores.shape), stages[0]), scores


@contextmanager
def _listening(model: Any) -> Iterator[None]:
    """Keeps each module's vectors among the features, which `encode` returns for each text."""

    def keep(key: str, module: Any, given: Any, features: Any) -> None:
        if _VECTORS in features:
            features[key] = features[_VECTORS]

    with ExitStack() as hooks:
        for index, module in enumerate(model):
            hooks.enter_context(module.register_forward_hook(partial(keep, f"{_HEARD}{index}")))
        yield


def of_cross_encoder(model: Any) -> Caller | Preparer:
    """Its network, so that the layers are seen, if that network's logits are its scores."""
    is_plain = type(model.activation_fn).__name__ in ("Identity", "Sigmoid", "Softmax")
    if not (is_plain and len(model) == 1):
        return CrossScorer(model, model)

    def tokens(text: str, pair: str | None, **options: Any) -> Any:
        sample = text if pair is None else (text, pair)
        found = model.preprocess([sample], prompt_of(model), processing_kwargs={"text": options})
        return {name: x for name, x in found.items() if name in model.tokenizer.model_input_names}

    return Preparer(model.model, model.tokenizer, tokens)


class CrossScorer(Wrapper):
    """A cross-encoder with further modules or an activation of its own. It shows no layers."""

    framework = "cross-encoder"
    tasks = (SINGLE, MULTILABEL)

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        inputs = text_samples(texts(batch, "A cross-encoder"))
        with evaluating(self.native):
            return {}, self.native.predict(inputs, show_progress_bar=False)


class ZeroShot(Wrapper):
    """A zero-shot pipeline, which picks among the classes' names."""

    framework = "zero-shot"

    def __init__(self, pipeline: Any, names: Sequence[str] | None) -> None:
        super().__init__(pipeline, pipeline.model)
        if not names:
            raise ArgumentError(
                "A zero-shot pipeline needs the classes to pick among. Give them with ",
                Option("class_names"),
                ".",
            )
        self._names = list(names)
        # Only the pipeline for texts can rate each name by itself.
        of_texts = type(pipeline).__name__ == "ZeroShotClassificationPipeline"
        self.tasks = (SINGLE, MULTILABEL) if of_texts else (SINGLE,)

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        inputs = batch.inputs
        if "audio" in batch.originals:
            rate = self.native.feature_extractor.sampling_rate
            inputs = [media.resampled(sound, rate) for sound in inputs]
        inputs = media.all_pictures(inputs) if "image" in batch.originals else inputs
        return {}, [self.native(sample, candidate_labels=self._names) for sample in inputs]

    def independent(self, batch: Batch) -> Independent:
        rate = partial(self.native, candidate_labels=self._names, multi_label=True)
        return Independent({}, list(map(rate, batch.inputs)), gives="probabilities")

    def classes(self) -> Sequence[Any]:
        return self._names


class Subclassed(Caller):
    """A pipeline of the user's, which may prepare its samples and decide in its own way."""

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        found = batch.originals
        if "text_pair" not in found:
            return super().__call__(batch)
        pairs = zip(found["text"], found["text_pair"], strict=True)
        return {}, self.native([{"text": text, "text_pair": pair} for text, pair in pairs])


def of_pipeline(pipeline: Any, names: Sequence[str] | None) -> Caller | Preparer:
    """A classification pipeline as its network with a preparer, so that its layers are seen."""
    task, model = type(pipeline).__name__, pipeline.model
    if task.startswith("ZeroShot") and task.endswith("ClassificationPipeline"):
        return ZeroShot(pipeline, names)
    if type(pipeline).__module__.partition(".")[0] != "transformers":
        return Subclassed(pipeline)
    if task == "AudioClassificationPipeline":
        return Preparer(model, pipeline.feature_extractor)
    if task == "ImageClassificationPipeline":
        return Preparer(model, pipeline.image_processor)
    if task == "TextClassificationPipeline":
        return Preparer(model, pipeline.tokenizer, partial(_tokens, pipeline))
    if task == "TokenClassificationPipeline":
        chosen = pipeline._postprocess_params
        strategy = getattr(chosen.get("aggregation_strategy"), "value", "")
        preparer = Preparer(model, pipeline.tokenizer)
        return TokenClassifier(preparer, strategy, chosen.get("ignore_labels", ()))
    usable = (f"{kind}-classification" for kind in ("text", "token", "image", "audio", "zero-shot"))
    raise ArgumentError(
        f'A "{pipeline.task}" pipeline is no classifier. The tasks that classify are '
        f"{some(usable)}. For a language model that picks among words, see lk.LabelWords."
    )


def _tokens(pipeline: Any, text: str, pair: str | None, **options: Any) -> Any:
    """What the pipeline gives its network, with the tokenizer's options that it was made with."""
    sample = text if pair is None else {"text": text, "text_pair": pair}
    return pipeline.preprocess(sample, **pipeline._preprocess_params | options)
