"""The classifiers of sentence-transformers: a model with a head, and a cross-encoder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError
from layerknn.core.tasks import MULTILABEL, SINGLE
from layerknn.data.batches import Batch
from layerknn.models.calling import Caller, Layers, evaluating, texts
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


class Headed(Caller):
    """`head` is an estimator, a torch module or a function. Without one, the body ends in it.

    Its sentence vectors are the layer. `names` stand for a head's classes 0, 1 and so on.
    """

    framework = "sentence-transformers"
    layered = True
    takes = "raw"
    tolerance = 0.03

    def __init__(
        self, body: Any, head: Any = None, normalised: bool = False, names: Any = None
    ) -> None:
        super().__init__(body)
        self._normalised, self._names = normalised, names
        self._module = head if samples.is_a(head, "torch.nn.Module") else None
        self.head = Estimator(head) if is_estimator(head) else head
        self.tasks = self.head.tasks if isinstance(self.head, Estimator) else (SINGLE, MULTILABEL)
        self._weights = [adapt(x) for x in (body, self._module) if x is not None]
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
        head = [self.head] if isinstance(self.head, Estimator) else []
        parts: list[Any] = [*self._weights, *head]
        return " ".join(part.fingerprint() for part in parts)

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


def cross_encoder(model: Any) -> Caller | Preparer:
    """Its network, so that the layers are seen, if that network's logits are its scores."""
    is_plain = type(model.activation_fn).__name__ in ("Identity", "Sigmoid", "Softmax")
    if not (is_plain and len(model) == 1):
        return CrossScorer(model)

    def tokens(text: str, pair: str | None, **options: Any) -> Any:
        sample = text if pair is None else (text, pair)
        found = model.preprocess([sample], prompt_of(model), processing_kwargs={"text": options})
        return {name: x for name, x in found.items() if name in model.tokenizer.model_input_names}

    return Preparer(model.model, model.tokenizer, tokens)


class CrossScorer(Caller):
    """A cross-encoder with further modules or an activation of its own. It shows no layers."""

    framework = "cross-encoder"
    tasks = (SINGLE, MULTILABEL)
    takes = "raw"
    tolerance = 0.03

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._weights = adapt(model)

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        columns = texts(batch, "A cross-encoder")
        inputs = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        with evaluating(self.native):
            return {}, self.native.predict(inputs, show_progress_bar=False)

    def fingerprint(self) -> str:
        return self._weights.fingerprint()
