"""A causal language model as a classifier: it picks among label words."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy.special import logsumexp

from layerknn.core.errors import ArgumentError, require, some, warn
from layerknn.core.tasks import SINGLE
from layerknn.data.batches import Batch
from layerknn.models import hub
from layerknn.models.callers import Caller, Layers, evaluating, texts
from layerknn.models.networks.frameworks import adapt
from layerknn.models.networks.padding import alike

# Prompts of like length share a forward pass, since the padding costs as much as the text.
TOKENS_AT_ONCE = 1_024
MOST_DEPTHS = 6
_ANSWER = "layerknn-answer"
TokenIds = list[int]


class LabelWords(Caller):
    """Makes a classifier of a causal language model, to pass to `Monitor` as the model.

    A class's score is the model's log-probability that the answer starts like the class's word.
    The word is spelt as the model would: with or without a space before it, and with or without
    a capital. The layers are the hidden states at the end of the prompt, at up to six depths.

    Nothing is generated. If one word begins another, as `card` does `card lost`, the shorter gets
    the probability that the model does not go on. Words that begin with different tokens cost one
    forward pass together, and each beginning that several share costs one more. A text that is too
    long is cut with a warning, and the rest of the prompt is kept.

    Args:
        model: A Hugging Face causal language model, or its name or folder.
        prompt: The question, with `{text}` where the sample goes, and `{text_pair}` for pairs.
        words: The answers to pick among, which are then the classes' names. Or a dictionary from
            each class's name to its word.
        tokenizer: By default, the one that lies beside the model.
        chat: Whether the prompt is a user's message in the tokenizer's chat template. By default it
            is if there is one. Whatever the template writes before an answer is added to the
            prompt.
    """

    framework = "language"
    tasks = (SINGLE,)
    layered = True
    takes = "raw"
    learnt = "weights, words or another prompt"
    tolerance = 0.03
    # The token that has to follow a word that begins another. By default, any other one will do.
    _ending: int | None = None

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
        if tokenizer is None:
            tokenizer = hub.tokenizer(
                model.name_or_path, hub.revision_of(model, model.name_or_path)
            )
        self._tokenizer = tokenizer
        self._chat = bool(self._tokenizer.chat_template) if chat is None else chat
        # A space belongs to the token that follows it.
        self._prompt, self._names, self._weights = prompt.rstrip(" "), list(words), adapt(model)
        self._opening, gap = self._answer_start()
        self._spoken, self._words = spoken, self._tokens_of(spoken, gap)
        if same := [
            x for x, y in zip(spoken, self._words, strict=True) if self._words.count(y) > 1
        ]:
            raise ArgumentError(f"The model cannot tell the words {some(same)} apart.")
        self._spellings, self._beginnings = self._spelt()

    def __repr__(self) -> str:
        return f"LabelWords({self.native.name_or_path!r}, {some(self._names)})"

    def classes(self) -> Sequence[Any]:
        return self._names

    def fingerprint(self) -> str:
        prompt = self._prompt + self._opening
        question = json.dumps([prompt, self._words, self._chat, self._weights.fingerprint()])
        return hashlib.sha256(question.encode()).hexdigest()

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        columns = texts(batch, "A language model")
        if (len(columns) > 1) != ("{text_pair}" in self._prompt):
            raise ArgumentError("The prompt must hold {text_pair} if, and only if, the data does.")
        prompts = [self._fitting(*sample) for sample in zip(*columns, strict=True)]
        layers: Layers = {}
        scores = np.zeros((len(prompts), len(self._words)), np.float32)
        for rows in alike(list(map(len, prompts)), TOKENS_AT_ONCE):
            group = [prompts[i] for i in rows]
            states, first = self._run(group)
            for name, vectors in states.items():
                shape = len(prompts), vectors.shape[1]
                layers.setdefault(name, np.empty(shape, np.float32))[rows] = vectors
            tokens, spellings = np.array(list(self._beginnings.items())).T
            chosen = spellings[first[:, tokens].argmax(axis=1)]
            for spelling in np.unique(chosen):
                own = np.flatnonzero(chosen == spelling)
                scores[np.array(rows)[own]] = self._scores(
                    [group[i] for i in own], first[own], self._spellings[spelling]
                )
        return layers, scores

    def _scores(
        self, prompts: list[TokenIds], first: np.ndarray, words: list[TokenIds]
    ) -> np.ndarray:
        """Each word's log-probability. `first` has those of the token after each prompt."""
        scores = np.zeros((len(prompts), len(words)))
        for start, following in _forks(words, self._ending).items():
            chances = self._run([[*x, *start] for x in prompts])[1] if start else first
            onward = [token for token in following.values() if token is not None]
            for word, token in following.items():
                if token is None:  # It begins another word, to which the model must not go on.
                    scores[:, word] += logsumexp(np.delete(chances, onward, axis=1), axis=1)
                else:
                    scores[:, word] += chances[:, token]
        return scores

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
            for depth in _depths(len(states))
        }
        return layers, logits.float().log_softmax(1).cpu().numpy()

    def _written(self, text: str, second: str = "") -> str:
        parts = [part.replace("{text_pair}", second) for part in self._prompt.split("{text}")]
        if not self._chat:
            return text.join(parts)
        message = [{"role": "user", "content": text.join(parts)}]
        return self._templated(message, add_generation_prompt=True) + self._opening

    def _templated(self, messages: list[dict[str, str]], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _answer_start(self) -> tuple[str, str]:
        """What a chat template writes between the prompt and an answer, and the space after it."""
        asked = self._prompt
        if self._chat:
            question = {"role": "user", "content": "text"}
            asked = self._templated([question], add_generation_prompt=True)
            answered = self._templated([question, {"role": "assistant", "content": _ANSWER}])
            before, found, _ = answered.partition(_ANSWER)
            if found and before.startswith(asked):
                between = before.removeprefix(asked)
                return between.rstrip(" "), " " * between.endswith(" ")
        return "", "" if asked[-1].isspace() else " "

    def _spelt(self) -> tuple[list[list[TokenIds]], dict[int, int]]:
        """The words in each spelling, and the spelling that each first token stands for."""
        spellings, decode = [self._words], self._tokenizer.decode
        beginnings = {word[0]: 0 for word in self._words}
        for case, gap in product((str, _capitalised, str.lower), (" ", "")):
            words = self._tokens_of(list(map(case, self._spoken)), gap)
            if words in spellings or len(set(map(tuple, words))) < len(words):
                continue
            if not all(word and self._tokenizer.unk_token_id not in word for word in words):
                continue
            for word, usual in zip(words, self._words, strict=True):
                # A shorter piece, such as "The" of "Thermal", begins many other answers too.
                if len(decode(word[0]).strip()) >= len(decode(usual[0]).strip()):
                    beginnings.setdefault(word[0], len(spellings))
            spellings.append(words)
        return spellings, beginnings

    def _encoded(self, written: str) -> list[int]:
        return self._tokenizer(written, add_special_tokens=not self._chat, verbose=False).input_ids

    def _fitting(self, *sample: str) -> list[int]:
        """The prompt's tokens. If they are too many, the text is cut and the question kept."""
        config = self.native.config.get_text_config()
        longest = max(len(word) for words in self._spellings for word in words)
        room = getattr(config, "max_position_embeddings", 2**20) - longest
        while len(tokens := self._encoded(self._written(*sample))) > room:
            if not any(sample):
                raise ArgumentError(f"The prompt is longer than the model's {room} tokens.")
            warn(f"Some texts are cut, so that the prompt fits in {room} tokens.")
            sample = tuple(text[: int(0.95 * len(text) * room / len(tokens))] for text in sample)
        return tokens

    def _tokens_of(self, words: list[str], gap: str) -> list[TokenIds]:
        """Each word's tokens as they are after the prompt and the `gap`."""
        written = self._written("text", "text")
        before, found = self._encoded(written), []
        for word in words:
            tokens = self._encoded(written + gap + word)
            if tokens[: len(before)] != before:  # It merged with the prompt's last token.
                tokens = before + self._tokenizer.encode(gap + word, add_special_tokens=False)
            found.append(tokens[len(before) :])
        return found


def _forks(words: list[TokenIds], end: int | None) -> dict[tuple[int, ...], dict[int, int | None]]:
    """Where words part ways: from the tokens that some share to each one's next token, if any.

    Each fork costs a forward pass. Words that start differently have one, the empty start.
    """
    nexts: dict[tuple[int, ...], dict[int, int | None]] = {}
    for index, word in enumerate(words):
        for length, token in enumerate([*word, end]):
            nexts.setdefault(tuple(word[:length]), {})[index] = token
    return {start: following for start, following in nexts.items() if len(following) > 1}


def _capitalised(word: str) -> str:
    return word[0].upper() + word[1:]


def _is_word(word: Any) -> bool:
    return isinstance(word, str) and bool(word.strip())


def _depths(count: int) -> list[int]:
    """A few of `count` hidden states, evenly spread, with the last and without the embeddings."""
    return sorted({round(x) for x in np.linspace(count - 1, 0, MOST_DEPTHS, endpoint=False)} - {0})
