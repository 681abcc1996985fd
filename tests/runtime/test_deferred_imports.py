import subprocess
import sys

SCRIPT = """
import sys
from recframe.runtime.deferred_imports import defer_unused_imports

defer_unused_imports()
import pytorch_lightning, scipy.signal, torch, torchmetrics

assert not {"matplotlib", "scipy.stats"} & sys.modules.keys()
assert scipy.signal.find_peaks_cwt([0, 0, 1, 5, 1, 0, 0], [1, 2]).tolist() == [3]
metric = torchmetrics.MeanMetric()
metric.update(torch.tensor([1.0, 3.0]))
figure, _ = metric.plot()
assert metric.compute() == 2 and figure.axes
"""


def test_deferred_modules_are_imported_at_their_first_use(root):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
