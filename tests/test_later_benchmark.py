"""The plain peers of the later rows take the same steps as our methods."""

import pytest

from benchmarks import later
from benchmarks.comparison import Options
from tests.methods import SETTINGS
from tests.support import CPU


@pytest.mark.parametrize("row", later.ROWS)
def test_the_peer_has_our_losses(row, tmp_path):
    # TRADES attacks from almost zero gradient, so the rounding of one step changes the next step's adversarial images.
    steps, assignments, results = range(1 if row == "trades-pseudo" else 2), [*SETTINGS, "compute.precision=fp32"], []
    for is_plain in (True, False):
        run_step = later.build_step(later.build_method(row, assignments, Options("cpu", 1, tmp_path), CPU), is_plain)
        results.append([{name: value.item() for name, value in run_step(step).items()} for step in steps])
    for peer, ours in zip(*results, strict=True):
        expected = {name: value for name, value in ours.items() if name.startswith("loss/") and name != "loss/total"}
        assert peer == pytest.approx(expected, rel=0.03, abs=2e-3)
