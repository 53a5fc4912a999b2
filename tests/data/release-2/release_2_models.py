"""The models of the stored runs that need no framework.

`same` has them as they were, `retrained` has other weights, and `rewired` has another encoder.
"""

from pathlib import Path

import numpy as np
from PIL import Image

WEIGHTS = dict(np.load(Path(__file__).with_name("weights.npz")))
CLASSES = ["ash", "birch", "cedar"]
NUMBERS = ["height", "girth", "age", "lean"]
SOILS = ["clay", "loam", "sand"]


def text_features(texts):
    """The mean of a vector for each word, in which later words weigh more."""
    rows = []
    for text in texts:
        words = [WEIGHTS["words"][sum(word.encode()) % 97] for word in text.split() or [""]]
        rows.append(np.average(words, axis=0, weights=5 + np.arange(len(words))))
    return np.array(rows)


def image_features(images):
    """The mean colours of the left and the right half."""
    pixels = [np.asarray(x if isinstance(x, Image.Image) else Image.open(x)) / 255 for x in images]
    return np.array(
        [np.hstack([half.mean((0, 1)) for half in np.array_split(x, 2, 1)]) for x in pixels]
    )


def sound_features(sounds):
    """How alike a sound is to itself after one to six samples."""
    waves = [np.asarray(sound["array"], float) for sound in sounds]
    return np.array([[8 * np.mean(x[lag:] * x[:-lag]) for lag in range(1, 7)] for x in waves])


def table_features(frame):
    soils = [frame["soil"].to_numpy(object) == soil for soil in SOILS]
    return np.column_stack([np.nan_to_num(frame[NUMBERS].to_numpy(float)), *soils])


def softmax(features, weights):
    scores = np.exp(features @ weights[:-1] + weights[-1])
    return scores / scores.sum(axis=1, keepdims=True)


class SoilClassifier:
    """It has scikit-learn's interface, and takes categories and missing numbers."""

    def __init__(self, weights):
        self.weights_ = weights
        self.classes_ = np.array(CLASSES, object)
        self.feature_names_in_ = np.array([*NUMBERS, "soil"], object)

    def get_params(self, deep=True):
        return {}

    def predict_proba(self, frame):
        return softmax(table_features(frame), self.weights_)

    def predict(self, frame):
        return self.classes_[self.predict_proba(frame).argmax(axis=1)]


class Models:
    def __init__(self, scale=1, shift=0):
        self.scale, self.shift = scale, shift

    def weights(self, name):
        return WEIGHTS[name].astype(float) * self.scale

    def soil_classifier(self):
        return SoilClassifier(self.weights("soil"))

    def regression(self):
        from sklearn.linear_model import LogisticRegression

        model, weights = LogisticRegression(), self.weights("regression")
        model.coef_, model.intercept_ = weights[:-1].T.copy(), weights[-1]
        model.classes_ = np.array(CLASSES, object)
        model.feature_names_in_, model.n_features_in_ = np.array(NUMBERS, object), len(NUMBERS)
        return model

    def text_scores(self, texts):
        return softmax(text_features(texts), self.weights("text"))

    def image_scores(self, images):
        return softmax(image_features(images), self.weights("image"))

    def sound_scores(self, sounds):
        return softmax(sound_features(sounds), self.weights("sound"))

    def text_encoder(self, texts):
        return text_features(texts) + self.shift

    def image_encoder(self, images):
        return image_features(images) + self.shift

    def sound_encoder(self, sounds):
        features = sound_features(sounds) + self.shift
        return {"near": features[:, :3], "far": features[:, 3:]}

    def backwards(self, texts):
        return [" ".join(text.split()[::-1]) for text in texts]


same, retrained, rewired = Models(), Models(scale=0.5), Models(shift=1)
