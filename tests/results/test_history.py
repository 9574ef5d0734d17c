import csv
import math
import pickle
import re
import tracemalloc

import pytest
import torch

from nhl_lightning import History


def history_of(points, name="nhl"):
    history = History(name)
    for step, numbers in points.items():
        history.add(step, {f"{name}_{tag}": value for tag, value in numbers.items()})
    return history


def test_columns_line_up_with_the_steps():
    history = history_of({0: {"a/x": 1.0}, 9: {"b/x": 2.0}, 4: {"a/x": 3.0, "b/x": 4.0}})
    history.add(0, {"nhl_a/x": 5.0})
    assert (history.steps, history.tags) == ([0, 4, 9], ["nhl_a/x", "nhl_b/x"])
    assert history["nhl_a/x"] == pytest.approx([5, 3, math.nan], nan_ok=True)
    assert history["nhl_b/x"] == pytest.approx([math.nan, 4, 2], nan_ok=True)
    assert pickle.loads(pickle.dumps(history))["nhl_a/x"][:2] == [5, 3]
    with pytest.raises(KeyError, match="nhl_a/x, nhl_b/x"):
        history["a"]


@pytest.mark.slow
def test_a_hundred_thousand_measurements_are_all_kept_in_under_30_mb():
    history, numbers = History(), {f"nhl_q/layer_{n}": n / 3 for n in range(30)}
    tracemalloc.start()
    try:
        for step in range(100_000):
            history.add(step, numbers)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert history.steps == list(range(100_000))


@pytest.mark.parametrize("name", ["=SUM(A1)", "+1", "-x", "@me", 'plain, "é"\nκ'])
def test_the_csv_keeps_names_as_text_and_numbers_exactly(name):
    history_of({0: {"a/x": -1 / 3}, 5: {"a/x": math.nan}}, name).to_csv("h.csv")
    with open("h.csv", newline="", encoding="utf-8") as file:
        header, first, second = csv.reader(file)
    assert header == ["step", "'" * (name[0] in "=+-@") + f"{name}_a/x"]
    assert (first, second) == (["0", repr(-1 / 3)], ["5", "nan"])


def test_the_frame_is_indexed_by_step():
    pytest.importorskip("pandas")
    frame = history_of({0: {"a/x": 1.0}, 5: {"a/x": 2.0}}).to_frame()
    assert (frame.index.name, frame["nhl_a/x"].to_dict()) == ("step", {0: 1.0, 5: 2.0})


def test_a_layer_has_the_legends_colour_in_every_plot():
    tags = ["drift/layer_2", "drift/layer_10", "group_norm/layer_2", "group_norm/$\\x$"]
    history = history_of({0: dict.fromkeys([*tags, "complexity/upper", "bracket/lower"], 1.0)})
    history.label({"layer_2": "layer 2: fc"})
    figure = history.plot()
    figure.savefig("drawn.png")
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["layer 2: fc", "layer 10", "$\\x$"]
    first, second, third = (line.get_color() for line in legend.get_lines())
    drawn = [line.get_color() for axes in figure.axes[:2] for line in axes.lines]
    assert (drawn, len({first, second, third})) == ([first, second, first, third], 3)
    assert [text.get_text() for text in figure.axes[2].get_legend().get_texts()] == [
        "upper",
        "lower",
    ]


def test_a_lazy_run_is_drawn_on_the_axis_of_a_learning_one():
    figures = (
        history_of({0: {"feature_change/layer_1": v}}).plot("Feature_Change") for v in (1e-4, 1)
    )
    assert len({figure.axes[0].get_ylim() for figure in figures}) == 1


@pytest.mark.parametrize(
    ("points", "message"), [({}, "Nothing"), ({0: {"drift/x": 1.0}}, "some of: drift")]
)
def test_what_cannot_be_plotted(points, message):
    with pytest.raises(ValueError, match=message):
        history_of(points).plot(["alignment"])


def with_gaps():
    history = history_of({step: {"drift/x": 1.0} for step in range(5)})
    for step, value in {0: 0.1, 2: 0.2, 3: math.nan, 6: 0.3}.items():
        history.update(step, {"nhl_score/x": value})
    return history


def test_a_gap_is_no_undefined_value_even_after_saving():
    torch.save(with_gaps().saved(), "saved.pt")
    loaded = History.from_saved(torch.load("saved.pt", weights_only=True), "nhl")
    for history in (with_gaps(), loaded, pickle.loads(pickle.dumps(with_gaps()))):
        expected = {0: 0.1, 2: 0.2, 3: math.nan, 6: 0.3}
        assert history.measured("nhl_score/x") == pytest.approx(expected, nan_ok=True)
        assert list(history.measured("nhl_drift/x")) == [0, 1, 2, 3, 4]
        assert [len(history.point(step)) for step in (1, 2, 3, 5, 7)] == [1, 2, 2, 1, 0]
        history.to_csv("h.csv")
        with open("h.csv", newline="") as file:
            cells = [row["nhl_score/x"] for row in csv.DictReader(file)]
        assert cells == ["0.1", "", "0.2", "nan", "", "0.3"]


def test_a_plot_joins_across_gaps_and_breaks_at_undefined_values():
    (line,) = with_gaps().plot("score").axes[0].lines
    assert list(line.get_xdata()) == [0, 2, 3, 6]
    assert list(line.get_ydata()) == pytest.approx([0.1, 0.2, math.nan, 0.3], nan_ok=True)


def test_later_steps_are_withdrawn_with_their_kernels_and_tags():
    history = with_gaps()
    history.update(4, {"nhl_late/x": 1.0})
    history.kept = {step: {"x": torch.eye(2)} for step in (0, 2, 3)}
    history.withdraw(2)
    assert (history.steps, history.tags) == ([0, 1, 2], ["nhl_drift/x", "nhl_score/x"])
    assert list(history.kernels("x")) == [0, 2]


def with_kernels(labels):
    history, features = History(), torch.randn(len(labels), 7) + 3
    history.kept = {step: {"layer_1": features @ features.T / 7} for step in range(0, 90, 10)}
    history.row_targets = labels
    centred = features.double() - features.double().mean(0)
    return history, centred @ centred.T / centred.square().sum(1).mean()


def test_kernels_are_drawn_centred_and_sorted_by_class():
    labels = torch.tensor([2, 0, -100, 1, 0, 2, 1])
    history, centred = with_kernels(labels)
    figure = history.plot_kernels()
    figure.savefig("drawn.png")
    titles = [axes.get_title() for axes in figure.axes if axes.images]
    assert titles == [f"step {step}" for step in (0, 20, 40, 60, 80)]
    order = [1, 4, 3, 6, 0, 5]
    drawn = figure.axes[0].images[0].get_array().data
    assert drawn == pytest.approx(centred[order][:, order].numpy(), abs=1e-4)


def test_many_classes_are_drawn_as_the_means_over_pairs_of_different_rows():
    history, centred = with_kernels(torch.arange(91) % 30 + (torch.arange(91) == 90) * 50)
    drawn = history.plot_kernels("layer_1", 10).axes[0].images[0].get_array().data
    assert drawn.shape == (30, 30)
    assert drawn[2, 5] == pytest.approx(centred[2:90:30, 5:90:30].mean().item(), abs=1e-4)
    own = (centred[4, 34] + centred[4, 64] + centred[34, 64]) / 3
    assert drawn[4, 4] == pytest.approx(own.item(), abs=1e-4)


def test_kernels_that_were_not_kept_are_refused():
    history, _ = with_kernels(torch.arange(5))
    with pytest.raises(ValueError, match="keep_kernels=True"):
        History().kernels("layer_1")
    with pytest.raises(KeyError, match="layers are: layer_1"):
        history.plot_kernels(["layer_2"])
    with pytest.raises(ValueError, match=r"\[0, 10, 20"):
        history.plot_kernels(steps=[5])


def test_a_deep_model_is_drawn_against_depth_and_coloured_by_step():
    def point(step):
        return {
            f"drift/blocks.{n}{end}": n + step + len(end) for n in range(12) for end in ("", ".fc")
        }

    figure = history_of({step: point(step) for step in (0, 5, 10)}).plot()
    figure.savefig("drawn.png")
    axes, bar = figure.axes
    drawn = {(line.get_ydata()[0], tuple(line.get_color())) for line in axes.lines}
    assert sorted(start for start, _ in drawn) == [0, 3, 5, 8, 10, 13]
    assert len({colour for _, colour in drawn}) == 3
    assert list(axes.lines[-1].get_ydata()) == list(range(13, 25))
    assert bar.get_ylabel() == "step"
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "blocks.*",
        "blocks.*.fc",
    ]


def test_a_notebook_shows_a_table_and_a_picture_with_names_as_text():
    history = history_of({0: {"drift/a": 0.0}, 7: {"drift/a": 0.25}})
    history.label({"a": "<b>left</b>|*right*`"})
    html = history._repr_html_()
    cells = re.findall("<t[hd]>(.*?)</t[hd]>", html)[1::2]
    assert cells == ["<code>&lt;b&gt;left&lt;/b&gt;|*right*`</code>", "0 → 0.25"]
    assert '<img src="data:image/png;base64,' in html
    assert repr(history) == "History(2 steps from 0 to 7: drift)"
    assert "Nothing" in History()._repr_html_()


def test_saved_curves_of_the_wrong_length_are_refused():
    saved = with_gaps().saved()
    saved["steps"] = saved["steps"][1:]
    with pytest.raises(ValueError, match="differ in length"):
        History.from_saved(saved, "nhl")
