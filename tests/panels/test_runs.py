import math

import numpy as np
import pytest
import torch

from nhl_lightning import History, compare
from tests.limits.flows import small

TAG = "nhl_alignment/layer_2"


def run(points, held_out=None):
    history = History()
    for tag, own in ((TAG, points), ("nhl_alignment_held_out/layer_2", held_out or {})):
        for step, value in own.items():
            history.update(step, {tag: value})
    return history


def drawn(line):
    return {x: round(y, 6) for x, y in line.get_xydata().tolist() if not math.isnan(y)}


def test_runs_with_other_steps_are_averaged_where_all_have_a_value():
    runs = [run({0: 0.0, 10: 0.4, 20: 0.6}), run({0: 0.2, 4: 0.2, 10: 0.8})]
    (axes,) = compare({"seeds": runs}).axes
    mean, longer, _ = axes.lines
    assert drawn(mean) == {0: 0.1, 4: 0.18, 10: 0.6}
    assert drawn(longer) == {10: 0.4, 20: 0.6}
    band = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices.round(6)}
    assert band == {(0, 0), (0, 0.2), (4, 0.16), (4, 0.2), (10, 0.4), (10, 0.8)}


def test_a_run_that_diverges_is_not_averaged_away():
    runs = [run({0: 0.1, 1: 0.3, 2: 0.5}), run({0: 0.1, 1: 0.1, 2: math.nan})]
    assert drawn(compare({"seeds": runs}).axes[0].lines[0]) == {0: 0.1, 1: 0.2}


def test_held_out_curves_stand_beside_and_the_limit_is_dashed():
    limit = small().to_history(lr=0.1)
    runs = {"$\\x$": run({0: 0.1, 15: 0.2, 30: 0.5}, {0: 0.1, 30: 0.3}), 64: [run({0: 0.1})]}
    figure = compare(runs, "Alignment", limit=limit)
    figure.savefig("drawn.png")
    training, held_out = figure.axes
    assert drawn(held_out.lines[0]) == {0: 0.1, 30: 0.3}
    assert training.lines[-1].get_linestyle() == "--"
    assert drawn(training.lines[-1]) == pytest.approx(limit.measured(TAG), abs=1e-6)
    texts = [text.get_text() for text in figure.legends[0].get_texts()]
    assert texts == ["$\\x$", "64", "infinite width"]


def test_kernels_are_drawn_for_each_group_and_the_limit():
    limit, history = small().to_history(lr=0.1), run({0: 0.1})
    history.kept = {step: {"layer_2": torch.eye(7)} for step in (0, 10, 20, 30)}
    maps = compare({"a": [history]}, "kernel", limit=limit).axes[:-1]
    assert [axes.get_title() for axes in maps] == ["step 0", "step 10", "step 30", "", "", ""]
    assert np.ma.getmaskarray(maps[3].images[0].get_array()).all()
    assert [maps[index].get_ylabel() for index in (0, 3)] == [
        "a\nlayer 2",
        "infinite width\nlayer 2",
    ]


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([run({0: 0.1})], {}, "map labels"),
        ({"a": []}, {}, "list of histories"),
        ({"a": run({0: 0.1})}, {"quantities": "drift"}, "some of: alignment"),
        ({"a": run({0: 0.1})}, {"parts": "layer_1"}, "some of: layer_2"),
    ],
)
def test_what_cannot_be_compared(runs, options, message):
    with pytest.raises(ValueError, match=message):
        compare(runs, **options)


def test_times_are_not_taken_for_steps():
    with pytest.raises(ValueError, match=r"to_history\(lr"):
        compare({"a": run({0: 0.1})}, limit=small())
