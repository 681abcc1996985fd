"""What a training step costs the host: transfers, waits for the device, and kernel launches."""

from unittest.mock import patch

import numpy as np
import pandas
import pytest
import torch
from pytorch_lightning import LightningModule

import recframe
from benchmarks.generated import generate_clustered_histories
from recframe.nn import sequences
from recframe.plugins.gru4rec.module import Gru4recModule
from recframe.training import capture, checkpoint
from recframe.training.capture import GraphedFunction
from recframe.training.loop import LossMonitor
from recframe.training.tuning import Validator
from tests.accelerator.simulator import DEVICE, count_traffic

VARIANTS = [
    "model=item2vec",
    "model=item2vec model.pairs=set model.loss=nce model.subsample=0.01",
    "model=cbow",
    "model=content data.item_file={items}",
    "model=sasrec model.window=4 model.layer_type=standard",
    "model=hstu model.window=4 model.lookahead=0.3 data.repeats=mask",
    "model=gru4rec model.window=4 model.negatives=16",
    "model=bert4rec model.window=4 model.layers=1 model.passes=1",
    "model=bpr model.steps=4",
    "model=lightgcn model.steps=4",
]
# The other models that call `job.train`.
EAGER_VARIANTS = ["model=als"]


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    """Beside the log are one of a quarter of its size, and an item file."""
    directory = tmp_path_factory.mktemp("steps")
    for name, user_count in (("small.txt", 500), ("log.txt", 2000)):
        histories = generate_clustered_histories(user_count, 1)
        lines = (f"u{row} {' '.join(map(str, histories[row]))}\n" for row in range(user_count))
        (directory / name).write_text("".join(lines))
    items = (f"{item},size{item % 7} range{item % 5}\n" for item in range(histories.n_items))
    (directory / "items.csv").write_text("".join(["item,title\n", *items]))
    return directory / "log.txt"


def train_model(log_path, output, overrides):
    settings = ["data=sequences", "data.repeats=recommend", "split.valid=0", "split.users=50"]
    settings += ["model.dim=8", "model.epochs=2", "baselines=[]", "repeat_baselines=[]"]
    settings += ["link=null", "trainer.cuda_graphs=true", *overrides.split()]
    settings = [setting.format(items=log_path.with_name("items.csv")) for setting in settings]
    return recframe.train(log_path, overrides=settings, output=output, quiet=True)


def measure_steps(log_path, output, overrides):
    """Return the traffic of each step, from the start of `training_step` to the optimiser's end."""
    measurements, contexts = [], []

    def start_step(module, *arguments):
        contexts.append(count_traffic())
        measurements.append(contexts[-1].__enter__())

    def end_step(callback, *arguments):
        contexts.pop().__exit__(None, None, None)
        record_loss(callback, *arguments)

    record_loss = LossMonitor.on_train_batch_end
    with (
        patch.object(LightningModule, "on_train_batch_start", start_step),
        patch.object(LossMonitor, "on_train_batch_end", end_step),
    ):
        train_model(log_path, output, overrides)
    return measurements


def assert_same_weights(run_paths):
    weights = (recframe.load(path).recommender.saved.model.weights for path in run_paths)
    torch.testing.assert_close(*weights, rtol=1e-2, atol=2e-3)


@pytest.mark.parametrize("variant", VARIANTS + EAGER_VARIANTS)
def test_an_eager_step_has_no_transfer_or_wait_and_does_not_grow_with_the_batch(
    log_path, tmp_path, variant
):
    """An epoch of either log has the same number of steps, so the larger has larger batches."""
    overrides = f"{variant} trainer.max_steps=2"
    operation_counts = []
    for path in (log_path.with_name("small.txt"), log_path):
        steps = measure_steps(path, tmp_path / path.stem, f"{overrides} trainer.cuda_graphs=false")
        assert [(step.sent_bytes, step.received_bytes, step.waits) for step in steps] == [
            (0, 0, 0)
        ] * 2
        operation_counts.append(steps[-1].operations)
    assert 20 < operation_counts[1] <= operation_counts[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_replayed_steps_launch_few_operations_and_learn_the_same_weights(
    log_path, tmp_path, variant
):
    variant += " trainer.limit_train_batches=12"
    steps = measure_steps(log_path, tmp_path / "graphs", variant)
    assert np.median([step.operations for step in steps]) <= 6
    train_model(log_path, tmp_path / "eager", f"{variant} trainer.cuda_graphs=false")
    assert_same_weights([tmp_path / "graphs", tmp_path / "eager"])


def test_grouped_steps_learn_the_same_weights_and_log_the_same_losses(log_path, tmp_path):
    overrides, curves = "model=item2vec model.batch=512 logger=csv", []
    ungrouped = "trainer.cuda_graphs=false trainer.max_steps=1000"
    batches = measure_steps(log_path, tmp_path / "graphs", overrides)
    steps = measure_steps(log_path, tmp_path / "eager", f"{overrides} {ungrouped}")
    assert len(batches) < len(steps) / 8
    assert_same_weights([tmp_path / "graphs", tmp_path / "eager"])
    for name in ("graphs", "eager"):
        table = pandas.read_csv(next((tmp_path / name).rglob("metrics.csv")))
        curves.append(table.filter(regex="step$").dropna().to_numpy())
    assert len(curves[0]) > 5
    np.testing.assert_allclose(*curves, rtol=1e-2)


def test_graphs_are_renewed_for_each_chunk_of_the_log(log_path, tmp_path):
    overrides = "model=sasrec model.window=4 model.epochs=1 split.test=0"
    with patch.object(sequences, "CHUNK_EVENT_COUNT", 4000):
        path = log_path.with_name("small.txt")
        steps = measure_steps(path, tmp_path / "graphs", overrides)
        train_model(path, tmp_path / "eager", f"{overrides} trainer.cuda_graphs=false")
    assert sum(step.sent_bytes > 0 for step in steps) == 1  # the first chunk precedes the steps
    assert_same_weights([tmp_path / "graphs", tmp_path / "eager"])


@pytest.mark.parametrize("is_long", [True, False])
def test_only_a_long_fit_is_compiled_and_a_failure_leaves_the_step_as_it_is(
    log_path, tmp_path, is_long
):
    overrides = "model=item2vec split.refit=false"

    def fail_to_compile(*inputs):
        raise capture.TorchDynamoException("No C compiler")

    with (
        patch.object(torch, "compile", return_value=fail_to_compile) as compile_function,
        patch.object(capture, "_TIMING_SECONDS", 0),
        patch.object(capture, "_MIN_SECONDS_TO_REPAY_COMPILING", 0 if is_long else 10**6),
    ):
        train_model(log_path, tmp_path / "graphs", overrides)
    assert compile_function.call_count == is_long
    train_model(log_path, tmp_path / "eager", f"{overrides} trainer.cuda_graphs=false")
    assert_same_weights([tmp_path / "graphs", tmp_path / "eager"])


@pytest.mark.parametrize(
    "setting",
    ["gradient_clip_val=1", "accumulate_grad_batches=2", "deterministic=true", "cuda_graphs=false"],
)
def test_settings_that_a_graph_would_ignore_keep_the_steps_eager(log_path, tmp_path, setting):
    overrides = f"model=sasrec model.window=4 trainer.max_steps=6 trainer.{setting}"
    try:
        steps = measure_steps(log_path, tmp_path / "run", overrides)
    finally:
        torch.use_deterministic_algorithms(False)
    assert min(step.operations for step in steps) > 100


def test_a_module_that_does_not_declare_capturable_may_wait_in_its_step(log_path, tmp_path):
    def compute_losses(module, step):
        losses = compute_original(module, step)
        return losses + 0 * losses.sum().item()

    compute_original = Gru4recModule.compute_losses
    overrides = "model=gru4rec model.window=4 model.negatives=16 trainer.max_steps=4"
    with patch.multiple(Gru4recModule, capturable=False, compute_losses=compute_losses):
        steps = measure_steps(log_path, tmp_path / "waiting", overrides)
    assert [step.waits for step in steps] == [1] * 4
    train_model(log_path, tmp_path / "graphs", overrides)
    assert_same_weights([tmp_path / "waiting", tmp_path / "graphs"])


def test_later_validations_of_a_fit_send_no_history(log_path, tmp_path):
    def count_validation(*arguments):
        with count_traffic() as traffic:
            score = validate(*arguments)
        measurements.append(traffic)
        return score

    validate, measurements = Validator.__call__, []
    overrides = "model=sasrec split.valid=1 split.refit=false trainer.limit_train_batches=1"
    with patch.object(Validator, "__call__", count_validation):
        train_model(log_path, tmp_path / "run", overrides)
    assert measurements[1].sent_bytes < 100 < 10_000 < measurements[0].sent_bytes, measurements


def test_a_captured_fit_resumes_to_the_same_weights(log_path, tmp_path):
    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    save_checkpoint = checkpoint.save_checkpoint
    overrides = "model=sasrec model.window=4 trainer.limit_train_batches=6"
    expected = train_model(log_path, tmp_path / "whole", overrides)
    with (
        patch.object(checkpoint, "save_checkpoint", save_and_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train_model(log_path, tmp_path / "run", overrides)
    resumed = recframe.train(overrides=[f"resume={tmp_path / 'run'}"], quiet=True)
    np.testing.assert_array_equal(resumed.vectors, expected.vectors)


def test_a_graph_follows_tensors_and_floats_and_is_captured_for_each_shape_and_int():
    call_counts = []

    def scale_and_shift(values, factor, shift):
        call_counts.append(1)
        return values * factor + shift

    function = GraphedFunction(scale_and_shift, torch.device(DEVICE))
    cases = [(size, float(step), shift) for step in range(5) for size in (2, 3) for shift in (0, 7)]
    results = [function(torch.full((n,), x, device=DEVICE), x, shift) for n, x, shift in cases]
    assert [result.tolist() for result in results] == [[x * x + shift] * n for n, x, shift in cases]
    assert len(call_counts) == 2 * 4


def test_a_wait_is_refused_during_a_capture():
    function = GraphedFunction(lambda values: values * values.sum().item(), torch.device(DEVICE))
    function(torch.ones(2, device=DEVICE))
    with pytest.raises(RuntimeError, match="during a capture"):
        function(torch.ones(2, device=DEVICE))
