import torch

from recframe.plugins.rerank.config import RerankConfig
from recframe.plugins.rerank.module import ListwiseModule
from tests.accelerator.simulator import DEVICE, count_traffic


def test_a_step_of_the_network_has_no_transfer_or_wait():
    features, labels = torch.randn(100, 60, 5).half(), torch.eye(60)[torch.arange(100) % 60] > 0
    arrays = (array.to(DEVICE) for array in (features, torch.ones_like(labels), labels))
    module = ListwiseModule(RerankConfig(), *arrays, gap_index=1).to(DEVICE)
    (optimizer,), _ = module.configure_optimizers()
    module.on_train_epoch_start()
    with count_traffic() as traffic:
        module.training_step(0).backward()
        optimizer.step()
    assert traffic.operations > 0
    assert (traffic.sent_bytes, traffic.received_bytes, traffic.waits) == (0, 0, 0)
