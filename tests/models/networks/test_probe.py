"""A run knows its model again by how it behaves."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from torch import nn

import layerknn as lk
from layerknn.models.networks.capturer import Capturer
from layerknn.models.networks.frameworks import adapt
from layerknn.models.networks.recipe import CaptureRecipe
from layerknn.models.probe import LARGE_CALL, Pace

X = torch.randn(400, 6, generator=torch.manual_seed(0))


@pytest.fixture
def model(module):
    def forward(m, x):
        return m.head(m.body(x).relu()) * m.options["scale"]

    made = module(forward, body=nn.Linear(6, 32), head=nn.Linear(32, 3))
    made.options = {"scale": 1.0}
    return made


def fitted(model, path, inputs=X, **options):
    labels = torch.as_tensor(lk.capture(model, inputs).outputs.argmax(1))
    monitor = lk.Monitor.build(model, (inputs[:200], labels[:200]), path, **options)
    labels[::5] = (labels[::5] + 1) % 3
    return monitor.fit((inputs[200:], labels[200:]), k=3)


def test_another_adapter_or_none_is_refused(text_model, tmp_path):
    def config():
        return peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)

    model = peft.get_peft_model(text_model("bert"), config())
    model.add_adapter("other", config())
    tokens = torch.randint(3, 50, (400, 20))
    monitor = fitted(model, tmp_path / "run", tokens)
    expected = monitor.assess(tokens[:1]).error_probability
    with model.disable_adapter(), pytest.raises(lk.Error, match="does not behave as it did"):
        monitor.assess(tokens[:1])
    model.set_adapter("other")
    for attempt in (
        lambda: monitor.assess(tokens[:1]),
        lambda: lk.Monitor.open(tmp_path / "run", model),
    ):
        with pytest.raises(lk.Error, match="another adapter"):
            attempt()
    model.set_adapter("default")
    assert monitor.assess(tokens[:1]).error_probability == expected


def test_a_changed_setting_is_noticed_on_the_next_call(model, tmp_path):
    monitor = fitted(model, tmp_path / "run")
    monitor.assess(X[:1])
    model.options["scale"] = 0.9
    for _ in range(2):
        with pytest.raises(lk.Error, match='":output" differs by 10%'):
            monitor.assess(X[:1])


def test_a_change_that_no_setting_shows(model, tmp_path):
    monitor = fitted(model, tmp_path / "run")
    with model.body.register_forward_hook(lambda module, x, output: -output):
        with pytest.raises(lk.Error, match='"body" differs'):
            monitor.assess(X[:LARGE_CALL])
        with pytest.raises(lk.Error, match='"body" differs'):
            monitor.assess(X[:1])


@pytest.mark.parametrize("change", ["buffer", "tensor"])
def test_unsaved_tensors_are_noticed_on_the_next_call(model, tmp_path, change):
    model.options["scale"] = torch.ones(3)
    if change == "buffer":
        model.register_buffer("scale", model.options.pop("scale"), persistent=False)
        model.function = lambda m, x: m.head(m.body(x).relu()) * m.scale
    monitor = fitted(model, tmp_path / "run")
    monitor.assess(X[:1])
    (model.scale if change == "buffer" else model.options["scale"]).neg_()
    with pytest.raises(lk.Error, match="does not behave as it did"):
        monitor.assess(X[:1])


@pytest.mark.parametrize(
    ("network", "seconds", "computing", "count", "expected"),
    [
        (True, 2**-10, True, 1, range(0, 250, 100)),
        (True, 2, True, 1, range(0, 250, 30)),
        (True, 2**-10, True, LARGE_CALL, range(250)),
        (True, 1, True, LARGE_CALL, range(0, 250, 16)),
        (True, 1, True, 500, range(250)),
        (False, 2**-10, True, 1, range(250)),
        (False, 2**-4, True, 1, range(0, 250, 99)),
        (False, 2**-4, True, LARGE_CALL, range(250)),
        (False, 1, False, LARGE_CALL, range(0, 250, 99)),
    ],
)
def test_the_pace_of_a_check(monkeypatch, network, seconds, computing, count, expected):
    now, ran, pace = [0.0], [], Pace(network)
    clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: now[0] * computing)
    monkeypatch.setattr("layerknn.models.probe.time", clock)

    def check():
        ran.append(call)
        now[0] += seconds

    for call in range(250):  # noqa: B007
        pace.run(check, count)
        now[0] += 1.015 * seconds
    assert ran == list(expected)


def test_another_devices_rounding_passes(model, tmp_path):
    def rounded(module, x, output):
        return output.half().float()  # Ten bits, as on a GPU's tensor cores.

    fitted(model, tmp_path / "run")
    with model.body.register_forward_hook(rounded), model.head.register_forward_hook(rounded):
        lk.Monitor.open(tmp_path / "run", model)


@pytest.mark.parametrize("built_under", [False, True])
def test_the_callers_autocast_changes_nothing(model, tmp_path, built_under):
    with torch.autocast("cpu", enabled=built_under):
        expected = fitted(model, tmp_path / "run").assess(X[:200])
    with torch.autocast("cpu", enabled=not built_under):
        found = lk.Monitor.open(tmp_path / "run", model).assess(X[:200])
        assert torch.is_autocast_enabled("cpu") != built_under
    np.testing.assert_array_equal(found.confidence, expected.confidence)
    np.testing.assert_array_equal(found.table.distances, expected.table.distances)


def test_the_probe_holds_none_of_the_data(text_model, texts, tmp_path):
    model, probes = text_model("bert"), []
    # Other words of the same range, in the same places.
    other = {
        **texts,
        "input_ids": torch.where(texts["attention_mask"] > 0, 52 - texts["input_ids"], 0),
    }
    for name, data in (("ours", texts), ("other", other)):
        data = {**data, "labels": model(**data).logits.argmax(1)}
        monitor = lk.Monitor.build(model, data, tmp_path / name, previews=False)
        probes.append(monitor.repository._recipe.probe)
    assert probes[0] is not None
    assert probes[0] == probes[1]


def test_made_up_categories_stay_within_each_columns(module, tmp_path):
    def forward(m, x):
        seen.append(x.amax(0))
        return m.head(m.wide(x[:, 0].long()) + m.narrow(x[:, 1].long()) + x[:, 2:])

    seen, layers = [], {"wide": nn.Embedding(90, 4), "narrow": nn.Embedding(3, 4)}
    model = module(forward, **layers, head=nn.Linear(4, 3))
    rows = torch.stack([torch.arange(400) % 90, torch.arange(400) % 3, 50 * X[:, 0]], 1)
    assert fitted(model, tmp_path / "run", rows).repository._recipe.probe
    assert torch.stack(seen)[:, 1].max() == 2


def test_a_model_that_takes_no_made_up_input(module, tmp_path):
    def forward(m, x):
        assert torch.allclose(x.norm(dim=1), torch.tensor(1.0))
        return m.head(m.body(x))

    model = module(forward, body=nn.Linear(6, 8), head=nn.Linear(8, 3))
    with pytest.warns(UserWarning, match="does not run on made-up inputs"):
        fitted(model, tmp_path / "run", nn.functional.normalize(X))


def test_a_build_is_not_resumed_with_a_switched_model(model, tmp_path):
    stored = fitted(model, tmp_path / "run").repository._recipe
    capturer = Capturer(adapt(model), stored)
    assert capturer.continues(json.loads(json.dumps(stored.to_json())))
    model.options["scale"] = 2.0
    assert not capturer.continues(stored.to_json())


@pytest.mark.parametrize(
    "damage",
    [
        lambda recipe: recipe["probe"]["noise"][0].update(shape=[10**6, 10**6]),
        lambda recipe: recipe["probe"]["noise"][0].update(dtype="object"),
        lambda recipe: recipe["probe"]["sketches"].update(body=[[1]]),
        lambda recipe: recipe["probe"]["sketches"].update(other=[[1], [1]]),
        lambda recipe: recipe["layers"][0].update(stride=-1),
        lambda recipe: recipe.update(autocast={"cpu": "load"}),
        lambda recipe: recipe.update(singly="always"),
        lambda recipe: recipe.update(version="2"),
        lambda recipe: recipe.pop("output"),
        lambda recipe: recipe["layers"][0].update(scale=2),
        lambda recipe: recipe["layers"][0].update(method="count"),
    ],
)
def test_a_damaged_recipe(model, tmp_path, damage):
    monitor = lk.Monitor.build(model, (X, model(X).argmax(1)), tmp_path / "run")
    recipe = copy.deepcopy(monitor.repository._metadata["capture"])
    damage(recipe)
    with pytest.raises(lk.Error, match="damaged"):
        CaptureRecipe.from_json(recipe)


def test_a_sample_without_its_batch_is_told_from_other_wrong_shapes(model, tmp_path):
    monitor = fitted(model, tmp_path / "run")
    with pytest.raises(lk.Error, match=r"had ndim 1, and these have 0\. .* x\[None\]"):
        monitor.assess(X[0, :5])
    with pytest.raises(lk.Error, match=r"had ndim 1, and these have 2\. It raised"):
        monitor.assess(X[:4, :, None])
    with pytest.raises(lk.Error, match=r"first axis\. It raised"):
        monitor.assess(X[:4, :5])
