"""Several processes on 127.0.0.1, beside one."""

import pytest
import torch

from tests.support import ONE_CELL, TINY, make_torchrun_launcher, run_cli, start_cli, wait_for_json

METHODS = ["ucat-srdc", "ucat-adda", "sourcefree"]


@pytest.fixture(scope="module")
def final_states(tmp_path_factory):
    """The final state of each (world size, rank). The batch size of 13 is divisible by neither 2 nor 3."""
    directory = tmp_path_factory.mktemp("processes")
    for launcher in ([], make_torchrun_launcher(2), make_torchrun_launcher(3)):
        process = start_cli(directory, launcher=[*launcher, "-m", "tests.robustcore.shared_step"])
        err = process.communicate(timeout=600)[1]
        assert process.returncode == 0, err
    return {(count, rank): torch.load(directory / f"{count}-{rank}.pt") for count in (1, 2, 3) for rank in range(count)}


@pytest.mark.parametrize("method", METHODS)
def test_a_steps_gradient_is_that_of_one_process(final_states, method):
    expected = final_states[1, 0]["gradients"][method]
    assert all(gradient.any() for gradient in expected.values())
    for (count, _), state in final_states.items():
        assert state["processes"] == count
        torch.testing.assert_close(state["gradients"][method], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_all_processes_end_with_equal_weights_and_statistics(final_states, method):
    for (count, _), state in final_states.items():
        left, right = (
            {k: v for k, v in e["weights"][method].items() if "seconds" not in k}
            for e in (state, final_states[count, 0])
        )
        torch.testing.assert_close(left, right, rtol=0, atol=0)


def test_22_images_get_the_verdicts_of_one_process(final_states):
    assert 0 < final_states[1, 0]["verdicts"].sum() < 22
    assert all(torch.equal(state["verdicts"], final_states[1, 0]["verdicts"]) for state in final_states.values())


@pytest.mark.parametrize(
    "arguments",
    [ONE_CELL, ["table", 5, "--paper", "sourcefree", "--tasks", "Hand:Print", "--rows", "both,tuned", *TINY, "--json"]],
)
def test_torchrun_fills_a_table_once_which_one_process_then_reads(workdir, arguments):
    table = wait_for_json(
        start_cli(*arguments, "--workdir", workdir, launcher=[*make_torchrun_launcher(2), "-m", "reproduce"])
    )
    assert all(name.endswith("2 processes") for name in table["provenance"]["hardware"])
    assert table["finished"]
    assert table["cells"][0]["n"] == 400
    assert run_cli(*arguments, "--workdir", workdir).json == table | {"trained": 0}
