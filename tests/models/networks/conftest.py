import warnings

import numpy as np
import pytest
import torch

import layerknn as lk
from layerknn.core.errors import Notice


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def end_to_end(tmp_path):
    """Builds, reopens, fits and assesses with 3 classes. Returns the repository.

    The model is right about all of its training data, and must get no warning.
    """

    def run(model, inputs, outputs, reloaded=None):
        def part(rows):
            named = inputs if isinstance(inputs, dict) else {"inputs": inputs}
            return {**{key: value[rows] for key, value in named.items()}, "labels": labels[rows]}

        half = len(outputs) // 2
        labels = np.asarray(outputs).argmax(1)
        labels[half::2] = (labels[half::2] + 1) % 3
        with warnings.catch_warnings(action="error", category=Notice):
            lk.Monitor.build(model, part(np.s_[:half]), tmp_path / "run", batch_size=7)
            monitor = lk.Monitor.open(tmp_path / "run", model if reloaded is None else reloaded)
            lk.capture(model, part(np.s_[:]))
        result = monitor.fit(part(np.s_[half:]), k=3).assess(part(np.s_[:]))
        np.testing.assert_array_equal(result.prediction, np.asarray(outputs).argmax(1))
        # In every layer, a training sample finds itself again from within another batch.
        assert (result.table.ids[:half, :, 0] == np.arange(half)[:, None]).all()
        return monitor.repository

    return run


@pytest.fixture
def texts():
    """24 texts of 3 to 8 tokens, padded on the right with 0."""
    lengths = torch.arange(24) % 6 + 3
    mask = (torch.arange(8) < lengths[:, None]).long()
    return {"input_ids": torch.randint(3, 50, (24, 8)) * mask, "attention_mask": mask}


class Model(torch.nn.Module):
    """A module from a function of itself and its inputs, and its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, mask=None):
        return self.function(self, x) if mask is None else self.function(self, x, mask)


@pytest.fixture(scope="session")
def module():
    return Model


@pytest.fixture(scope="session")
def text_model():
    """Makes a small Hugging Face classifier of some kind."""

    def make(kind, **settings):
        import transformers

        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        widths = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 24}
        own = {"num_labels": 3, "initializer_range": 0.3, **settings}
        config = transformers.AutoConfig.for_model(kind, **{**sizes, **tokens, **widths, **own})
        return transformers.AutoModelForSequenceClassification.from_config(config).eval()

    return make


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Exports a torch model to ONNX, with a free batch size and free lengths for named inputs."""

    def export(model, inputs, **options):
        path = tmp_path_factory.mktemp("onnx") / "model.onnx"
        named = isinstance(inputs, dict)
        axes = {x: {0: "n", 1: "t"} for x in inputs} if named else {"x": {0: "n"}}
        given = {"args": (), "kwargs": inputs} if named else {"args": (inputs,)}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model.eval(),
                f=path,
                dynamo=False,
                input_names=list(axes),
                dynamic_axes=axes,
                **given,
                **options,
            )
        return path

    return export
