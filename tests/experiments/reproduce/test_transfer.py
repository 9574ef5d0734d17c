import math

import pytest
import sklearn  # noqa: F401

from nhl_lightning.experiments.reproduce import transfer, transfer_digits, transfer_text


@pytest.mark.slow
def test_a_rate_that_suits_a_narrow_network_suits_a_wide_one_only_with_the_prescription():
    def growth(lr, scaled):
        narrow, wide = (transfer_digits.final_loss(m, lr, 0, scaled=scaled) for m in (32, 1024))
        return wide / narrow

    assert growth(1.0, scaled=True) < 1
    assert growth(2**-4, scaled=False) > 2


def test_the_language_model_learns_and_its_base_run_can_be_shared():
    plain, scaled = (transfer_text.final_loss(32, 2, 0.01, 0, scaled=s, steps=40) for s in (0, 1))
    assert plain == scaled < math.log(transfer_text.LETTERS) - 1


@pytest.mark.parametrize(
    ("digits", "text", "held"),
    [
        ((-5, -8, 0, 1), (-9, -6), [True] * 4),
        ((-6, -7, 1, -1), (-7, -9), [False] * 4),
        ((-5, -11, 4, 4), (-7, -5), [False] * 4),
    ],
)
def test_the_claims_follow_the_losses(monkeypatch, digits, text, held):
    """The best powers, unscaled and scaled: on digits when narrow and wide, on text when large."""

    def valley(lr, best):
        distance = abs(math.log2(lr) - best)
        return math.nan if distance > 6 else 0.1 + distance

    def on_digits(width, lr, seed, scaled):
        return valley(lr, digits[2 * scaled + (width > 16)])

    def on_text(width, depth, lr, seed, scaled, steps):
        return valley(lr, -7 if (width, depth) == (32, 2) else text[scaled])

    monkeypatch.setattr(transfer_digits, "final_loss", on_digits)
    monkeypatch.setattr(transfer_text, "final_loss", on_text)
    result = transfer.run(quick=True)
    assert [claim.held for claim in result.claims] == held
    assert [len(axes.lines) for axes in result.figure.axes] == [4, 4, 2, 2, 2, 2]
    *_, transferred, unchanged, tuned = result.numbers["text over depth"].values()
    expected = [0.1 + abs(text[1] + 7), 0.1 + abs(text[0] + 7), 0.1]
    assert [float(loss[-1]) for loss in (transferred, unchanged, tuned)] == pytest.approx(expected)
