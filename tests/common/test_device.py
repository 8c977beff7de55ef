"""Detection and training on a device other than the CPU."""

import numpy as np
import pytest
import torch
from conftest import LABELED_MESSAGES_A, LABELED_MESSAGES_B, UNLABELED_MESSAGES
from emulated_device import DEVICE, EmulatedDevice
from in_process_grid import SHORT_SCHEDULE, load_weights

from fedevent.common import device

CLIENTS = {"a": LABELED_MESSAGES_A, "b": LABELED_MESSAGES_B, "c": UNLABELED_MESSAGES}


def test_emulated_device_rejects_what_cuda_would():
    with EmulatedDevice():
        tensor = torch.ones(2).to(DEVICE)
        assert (tensor * torch.tensor(3)).cpu().tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="both the CPU"):
            tensor + torch.ones(2)
        with pytest.raises((RuntimeError, TypeError), match="numpy"):
            np.asarray(tensor)


@pytest.mark.parametrize("strategy", ["fedevent", "dame"])
def test_a_federation_gives_the_same_weights_and_events_on_a_device(
    federate, monkeypatch, strategy
):
    expected = federate(CLIENTS, strategy, **SHORT_SCHEDULE)
    monkeypatch.setattr(device, "get_device", lambda: DEVICE)
    with EmulatedDevice() as emulator:
        actual = federate(CLIENTS, strategy, **SHORT_SCHEDULE)
    aten = torch.ops.aten
    assert {aten.topk, aten._embedding_bag_backward, aten.addmm} <= emulator.operators
    for name in CLIENTS:
        weights = load_weights(actual[name]), load_weights(expected[name])
        torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
        assert actual[name].predictions_path.read_text() == (
            expected[name].predictions_path.read_text()
        )
