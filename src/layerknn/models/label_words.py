"""A causal language model as a classifier: it picks among label words."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, require, some, warn
from layerknn.data.batches import Batch
from layerknn.models import hub
from layerknn.models.calling import Caller, Layers, depths, evaluating, texts
from layerknn.models.networks.frameworks import adapt

# Prompts of like length share a forward pass, since the padding costs as much as the text.
TOKENS_AT_ONCE = 1_024


class LabelWords(Caller):
    """Makes a classifier of a causal language model, to pass to `Monitor` as the model.

    A class's score is the model's log-probability that the answer starts like the class's word.
    The layers are the model's hidden states at the end of the prompt, at up to six depths.

    Args:
        model: A Hugging Face causal language model, or its name or folder.
        prompt: The question, with `{text}` where the sample goes, and `{text_pair}` for pairs.
        words: The answers to pick among, which are then the classes' names. Or a dictionary from
            each class's name to its word.
        tokenizer: By default, the one that lies beside the model.
        chat: Whether the prompt is a user's message in the tokenizer's chat template. By default
            it is if there is one.
    """

    framework = "language"
    layered = True
    takes = "raw"
    learnt = "weights, words or another prompt"
    tolerance = 0.03

    def __init__(
        self,
        model: Any,
        prompt: str,
        words: Sequence[str] | Mapping[str, str],
        *,
        tokenizer: Any = None,
        chat: bool | None = None,
    ) -> None:
        if not isinstance(prompt, str) or "{text}" not in prompt:
            raise ArgumentError("The prompt must hold {text}, where each sample's text goes.")
        spoken = list(words.values() if isinstance(words, Mapping) else words)
        if isinstance(words, str) or len(spoken) < 2 or not all(map(_is_word, spoken)):
            raise ArgumentError(f"words must be a list of two texts or more, not {words!r:.80}.")
        if isinstance(model, str | os.PathLike):
            model = hub.load("AutoModelForCausalLM", os.fspath(model), "language model")
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise ArgumentError(f"{type(model).__name__} is no causal language model.")
        super().__init__(model)
        self._tokenizer = hub.tokenizer(model.name_or_path) if tokenizer is None else tokenizer
        self._chat = bool(self._tokenizer.chat_template) if chat is None else chat
        # A space belongs to the token that follows it.
        self._prompt, self._names, self._weights = prompt.rstrip(" "), list(words), adapt(model)
        self._words = self._tokens_of(spoken)
        self._forks = _forks(self._words, self._tokenizer.eos_token_id)

    def __repr__(self) -> str:
        return f"LabelWords({self.native.name_or_path!r}, {some(self._names)})"

    def classes(self) -> Sequence[Any]:
        return self._names

    def fingerprint(self) -> str:
        question = json.dumps([self._prompt, self._words, self._chat, self._weights.fingerprint()])
        return hashlib.sha256(question.encode()).hexdigest()

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        columns = texts(batch, "A language model")
        if (len(columns) > 1) != ("{text_pair}" in self._prompt):
            raise ArgumentError("The prompt must hold {text_pair} if, and only if, the data does.")
        prompts = [self._fitting(*sample) for sample in zip(*columns, strict=True)]
        layers: Layers = {}
        scores = np.zeros((len(prompts), len(self._words)), np.float32)
        for rows in hub.alike(list(map(len, prompts)), TOKENS_AT_ONCE):
            for start, following in self._forks.items():
                states, log_probabilities = self._run([prompts[i] + [*start] for i in rows])
                for word, token in following.items():
                    scores[rows, word] += log_probabilities[:, token]
                for name, vectors in states.items() if start == next(iter(self._forks)) else ():
                    shape = len(prompts), vectors.shape[1]
                    layers.setdefault(name, np.empty(shape, np.float32))[rows] = vectors
        return layers, scores

    def _run(self, prompts: list[list[int]]) -> tuple[Layers, np.ndarray]:
        """The hidden states at each prompt's end, and the next token's log-probabilities."""
        torch, model = require("torch", "transformers"), self.native
        ends = torch.tensor([len(prompt) - 1 for prompt in prompts], device=model.device)
        # Padding on the right cannot be seen from the tokens before it.
        tokens = [prompt + [0] * (int(ends.max()) + 1 - len(prompt)) for prompt in prompts]
        kept, places = ends.unique(return_inverse=True)
        with evaluating(model):
            result = model(
                input_ids=torch.tensor(tokens, device=model.device),
                output_hidden_states=True,
                use_cache=False,
                logits_to_keep=kept,
            )
        rows, states = torch.arange(len(prompts)), result.hidden_states
        logits = result.logits[rows, places if result.logits.shape[1] == len(kept) else ends]
        layers = {
            f"hidden.{depth}": states[depth][rows, ends].float().cpu().numpy()
            for depth in depths(len(states))
        }
        return layers, logits.float().log_softmax(1).cpu().numpy()

    def _written(self, text: str, second: str = "") -> str:
        parts = [part.replace("{text_pair}", second) for part in self._prompt.split("{text}")]
        if not self._chat:
            return text.join(parts)
        message = [{"role": "user", "content": text.join(parts)}]
        return self._tokenizer.apply_chat_template(
            message, tokenize=False, add_generation_prompt=True
        )

    def _encoded(self, written: str) -> list[int]:
        return self._tokenizer(written, add_special_tokens=not self._chat, verbose=False).input_ids

    def _fitting(self, *sample: str) -> list[int]:
        """The prompt's tokens. If they are too many, the text is cut and the question kept."""
        config = self.native.config.get_text_config()
        room = getattr(config, "max_position_embeddings", 2**20) - max(map(len, self._words))
        while len(tokens := self._encoded(self._written(*sample))) > room:
            if not any(sample):
                raise ArgumentError(f"The prompt is longer than the model's {room} tokens.")
            warn(f"Some texts are cut, so that the prompt fits in {room} tokens.")
            sample = tuple(text[: int(0.95 * len(text) * room / len(tokens))] for text in sample)
        return tokens

    def _tokens_of(self, words: list[str]) -> list[list[int]]:
        """Each word's tokens as they are after the prompt."""
        written = self._written("text", "text")
        before, gap = self._encoded(written), "" if written[-1].isspace() else " "
        found = []
        for word in words:
            tokens = self._encoded(written + gap + word)
            if tokens[: len(before)] != before:  # It merged with the prompt's last token.
                tokens = before + self._tokenizer.encode(gap + word, add_special_tokens=False)
            found.append(tokens[len(before) :])
        if same := [word for word, x in zip(words, found, strict=True) if found.count(x) > 1]:
            raise ArgumentError(f"The model cannot tell the words {some(same)} apart.")
        return found


def _forks(words: list[list[int]], end: int | None) -> dict[tuple[int, ...], dict[int, int]]:
    """Where words part ways: from the tokens that some share to each one's next token.

    Each fork costs a forward pass. Words that start differently have one, the empty start.
    """
    nexts: dict[tuple[int, ...], dict[int, int]] = {}
    for index, word in enumerate(words):
        for length, token in enumerate([*word, end or 0]):
            nexts.setdefault(tuple(word[:length]), {})[index] = token
    return {
        start: following
        for start, following in sorted(nexts.items(), key=lambda item: len(item[0]))
        if not start or len(following) > 1
    }


def _is_word(word: Any) -> bool:
    return isinstance(word, str) and bool(word.strip())
