import numpy as np

from benchmarks.scale import data as scale_data


def test_queries_cover_every_class_of_a_sorted_test_set(tmp_path, monkeypatch):
    monkeypatch.setattr(scale_data, "FOLDER", tmp_path)
    labels = np.arange(10).repeat(100)
    layers = dict.fromkeys(scale_data.LAYERS, labels[:, None])
    np.savez(tmp_path / "test.npz", labels=labels, **layers)
    queries, chosen = scale_data.test_set(600)
    assert np.bincount(chosen).tolist() == [60] * 10
    assert np.array_equal(queries["fc"][:, 0], chosen)
