"""The networks of the stored runs.

`same` has them as they were, `retrained` has other weights, and `rewired` has other preprocessing.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

WEIGHTS = dict(np.load(Path(__file__).with_name("weights.npz")))
CLASSES = ["ash", "birch", "cedar"]
WORDS = [
    "<pad>",
    "<unk>",
    *(first + last for first in "bdfgkl" for last in ("am", "el", "in", "ot")),
]


def head(width):
    return nn.Linear(width, 6), nn.Tanh(), nn.Linear(6, 3)


class Networks:
    def __init__(self, scale=1, shift=0):
        self.scale, self.shift = scale, shift

    def filled(self, name, network):
        with torch.no_grad():
            for key, parameter in network.named_parameters():
                parameter.copy_(torch.from_numpy(WEIGHTS[f"{name}.{key}"]) * self.scale)
        return network.eval()

    def mlp(self):
        return self.filled("mlp", nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *head(8)))

    def cnn(self):
        stem = nn.Conv2d(3, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        return self.filled("cnn", nn.Sequential(*stem, *head(8)))

    def listener(self):
        stem = nn.Conv1d(1, 5, 7), nn.Softplus(4), nn.AdaptiveAvgPool1d(1), nn.Flatten()
        return self.filled("listener", nn.Sequential(*stem, *head(5)))

    def bert(self):
        from transformers import BertConfig, BertForSequenceClassification

        config = BertConfig(
            vocab_size=len(WORDS),
            hidden_size=8,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=8,
            max_position_embeddings=16,
            id2label=dict(enumerate(CLASSES)),
        )
        return self.filled("bert", BertForSequenceClassification(config))

    def tokenizer(self):
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        words = WORDS[:2] + WORDS[:1:-1] if self.shift else WORDS
        vocabulary = {word: index for index, word in enumerate(words)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            pad_token="<pad>",
            model_input_names=["input_ids", "attention_mask"],
        )

    def one_image(self, image):
        pixels = np.asarray(image.resize((8, 6), Image.Resampling.BILINEAR), np.float32)
        return (pixels.transpose(2, 0, 1) - 128) / 64 + self.shift

    def one_sound(self, waveform, rate):
        return np.asarray(waveform, np.float32)[None] * (rate / 4_000) + self.shift

    def bert_with_tokenizer(self):
        return self.bert(), self.tokenizer()

    def mlp_with_scaler(self):
        return self.mlp(), lambda rows: (rows - 0.125) * 0.75 + self.shift

    def cnn_of_one_image(self):
        return self.cnn(), self.one_image

    def cnn_of_a_batch(self):
        return self.cnn(), lambda images: np.stack([self.one_image(x) for x in images])

    def listener_of_one_sound(self):
        return self.listener(), self.one_sound

    def listener_of_a_batch(self):
        def prepare(sounds):
            # Made-up sounds need not have the length of real ones.
            waves = [(np.resize(x["array"], 96), x["sampling_rate"]) for x in sounds]
            return np.stack([self.one_sound(*wave) for wave in waves])

        return self.listener(), prepare


same, retrained, rewired = Networks(), Networks(scale=0.5), Networks(shift=1)
