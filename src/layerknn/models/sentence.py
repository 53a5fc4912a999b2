"""A sentence-transformers model with a head. Its sentence vectors are the layer."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError
from layerknn.data.batches import Batch
from layerknn.models.calling import Caller, Layers, evaluating, texts
from layerknn.models.estimators import Estimator, is_estimator
from layerknn.models.networks.frameworks import adapt

LAYER = "embedding"
_VECTORS = "sentence_embedding"


def is_sentence_model(model: Any) -> bool:
    return samples.is_a(model, "sentence_transformers.SentenceTransformer")


class Headed(Caller):
    """`head` is an estimator, a torch module or a function. Without one, the body ends in it."""

    framework = "sentence-transformers"
    layered = True
    takes = "raw"
    tolerance = 0.03

    def __init__(self, body: Any, head: Any = None, normalised: bool = False) -> None:
        super().__init__(body)
        self._normalised = normalised
        self._head = Estimator(head) if is_estimator(head) else head
        self._weights = [adapt(x) for x in (body, head) if samples.is_a(x, "torch.nn.Module")]
        if head is None and type(body[-1]).__name__ in ("Pooling", "Normalize", "StaticEmbedding"):
            raise ArgumentError(
                "This sentence-transformers model has no head, so it gives vectors and no scores. "
                "Pass (model, head), where the head is an estimator or a torch module."
            )

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        inputs = texts(batch, "A sentence-transformers model")
        if len(inputs) > 1:
            raise ArgumentError("A sentence-transformers model takes single texts, not pairs.")
        if self._head is None:
            vectors, result = self._through_its_own_head(inputs[0])
        else:
            vectors = self.native.encode(
                inputs[0], show_progress_bar=False, normalize_embeddings=self._normalised
            )
            result = self._through_the_head(vectors)
        return {LAYER: checks.as_array(vectors, "the sentence vectors")}, result

    def classes(self) -> Sequence[Any] | None:
        return self._head.classes() if isinstance(self._head, Estimator) else None

    def fingerprint(self) -> str:
        head = [self._head] if isinstance(self._head, Estimator) else []
        parts: list[Any] = [*self._weights, *head]
        return " ".join(part.fingerprint() for part in parts)

    def _through_the_head(self, vectors: Any) -> Any:
        head = self._head
        if isinstance(head, Estimator):
            return head(Batch(vectors))[1]
        if not samples.is_a(head, "torch.nn.Module"):
            return head(vectors)
        with evaluating(head):
            return head(import_module("torch").as_tensor(vectors).to(next(head.parameters())))

    def _through_its_own_head(self, inputs: list[str]) -> tuple[Any, Any]:
        """The vectors that enter the last module that changes their number, and the scores."""
        model = self.native
        prompt = model.prompts.get(model.default_prompt_name) or ""
        features = model.preprocess([prompt + text for text in inputs])
        features = {k: x.to(model.device) if hasattr(x, "to") else x for k, x in features.items()}
        stages = []
        with evaluating(model):
            for module in model:
                features = module(features)
                stages += [features[_VECTORS]] if _VECTORS in features else []
        scores = features.get("scores", features.get("logits", stages[-1]))
        return next((x for x in reversed(stages) if x.shape != scores.shape), stages[0]), scores
