import numpy as np
import pytest
import torch

import layerknn as lk


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def end_to_end(tmp_path):
    """Builds, reopens, fits and assesses with 3 classes. Returns the repository."""

    def run(model, inputs, outputs, reloaded=None):
        def part(rows):
            named = inputs if isinstance(inputs, dict) else {"inputs": inputs}
            labels = np.arange(len(outputs)) % 3
            return {**{key: value[rows] for key, value in named.items()}, "labels": labels[rows]}

        half = len(outputs) // 2
        lk.Monitor.build(model, part(np.s_[:half]), tmp_path / "run", batch_size=7)
        monitor = lk.Monitor.open(tmp_path / "run", model if reloaded is None else reloaded)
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
