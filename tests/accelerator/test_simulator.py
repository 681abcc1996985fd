"""The simulated accelerator is as strict as a GPU, or the other tests here would prove nothing."""

import numpy as np
import pytest
import torch

from tests.accelerator.simulator import DEVICE, count_traffic


def test_it_holds_real_values_and_gradients():
    weights = torch.arange(3.0, device=DEVICE).requires_grad_()
    (weights[1:] ** 2).sum().backward()
    assert weights.grad.device.type == DEVICE
    assert weights.grad.tolist() == [0, 2, 4]


def test_it_refuses_mixed_devices():
    host_values, device_values = torch.arange(3), torch.arange(3, device=DEVICE)
    for operation in (
        lambda: device_values + host_values,
        lambda: host_values + device_values,
        lambda: host_values[device_values],
        lambda: device_values.index_select(0, host_values),
        lambda: device_values.index_put_((device_values,), host_values),
        lambda: torch.cat([device_values, host_values]),
        lambda: torch.tensor(0).add_(device_values.sum()),
        lambda: torch.nn.Linear(3, 1)(device_values.float()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            operation()


def test_it_refuses_numpy():
    device_values = torch.ones(3, device=DEVICE)
    for conversion in (
        device_values.numpy,
        lambda: np.asarray(device_values),
        lambda: np.ones(3) * device_values,
    ):
        with pytest.raises(TypeError):
            conversion()


def test_it_takes_numbers_and_indices_from_the_host_and_counts_what_is_copied():
    with count_traffic() as traffic:
        device_values = torch.as_tensor(np.arange(10, dtype=np.float32), device=DEVICE)
        selected = (device_values * torch.tensor(2.0))[torch.tensor([1, 3])]
        assert selected.cpu().tolist() == [2, 6]
    assert (traffic.sent_bytes, traffic.received_bytes) == (10 * 4 + 2 * 8, 2 * 4)


def test_it_counts_operations_and_waits():
    values = torch.arange(4, device=DEVICE)
    with count_traffic() as counts:
        values[values[:2] + 1]
    assert (counts.operations, counts.waits) == (2, 0)
    with count_traffic() as counts:
        values.sum().item(), values.nonzero(), values[values > 1], values.unique(), values.cpu()
    assert counts.waits == 5
