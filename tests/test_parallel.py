import threading

import pytest
import torch

from ebm.parallel import second_thread, side_by_side


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def modes(*_):
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_work_runs_in_the_callers_modes(mode):
    with mode():
        assert side_by_side(modes, range(2)) == [modes()] * 2
        with second_thread() as aside:
            assert aside(modes)() == modes()


def test_the_second_thread_shares_the_cores_and_passes_on_its_errors():
    with pytest.raises(ZeroDivisionError), second_thread() as aside:
        assert aside(threading.get_ident)() != threading.get_ident()
        assert aside(torch.get_num_threads)() == torch.get_num_threads() == 1
        aside(lambda: 1 / 0)()
