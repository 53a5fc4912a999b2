import pickle


def test_selected_rows_display_their_own_inputs(monitor, test_data):
    result = monitor.assess(test_data)
    shown = result[10:][[3, 5]]._repr_html_()
    assert [f"test número {index} " in shown for index in (3, 13, 15)] == [False, True, True]
    assert "</script><img" not in shown
    assert len(result._repr_html_()) < 1_000_000
    assert "0 inputs" in result[:0]._repr_html_()


def test_a_display_outlives_removed_rows(build, test_data, tmp_path):
    monitor = build(tmp_path)
    one = monitor.assess(test_data)[0]
    nearest, second = (key.removesuffix("</script>")[6:] for key in one.table.ids[0, 0, :2])
    monitor.repository.remove(one.table.ids[0, 0, :1])
    assert f"train número {nearest} " not in one._repr_html_()
    assert f"train número {second} " in one._repr_html_()


def test_an_assessment_travels_without_its_repository(monitor, test_data):
    sent = pickle.dumps(monitor.assess(test_data)[0])
    assert str(monitor.repository.path).encode() not in sent
    assert "error_probability" in pickle.loads(sent)._repr_html_()
