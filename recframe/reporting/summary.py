"""The data summary printed before training: what was read and dropped, and the split."""

import numpy as np
from rich.table import Table

from recframe.config.resolved import ResolvedConfig
from recframe.core.registry import BUILTIN
from recframe.data.dataset import Dataset
from recframe.data.histories import Histories
from recframe.data.kinds import describe_kinds
from recframe.data.splits import Part, SplitDataset
from recframe.data.user_features import MIN_SEGMENT_SIZE
from recframe.runtime.environment import redact_secrets
from recframe.runtime.terminal import format_count, sanitize_text, stdout_console

_REPEAT_ADVICE_SHARE = 0.1
_MIN_TEST_USER_COUNT = 100


def describe_data(dataset: Dataset) -> str:
    label = redact_secrets(dataset.label)
    return f"{label} (synthetic)" if dataset.synthetic else label


def describe_protocol(config: ResolvedConfig, data: SplitDataset) -> str:
    data_config = config.data.config
    parts = [config.split.create().describe(), "refit" if data.config.refit else "no refit"]
    parts += ["full ranking", f"repeats={data_config.repeats}", f"ties={data_config.ties}"]
    if names := data.histories.kind_names:
        parts.append(f"target={'+'.join(names[kind] for kind in data.histories.target_kinds)}")
    if not data.histories.ordered:
        parts.append("shuffled")
    if data.sample_size:
        parts.append(f"a sample of {data.sample_size:,} users")
    return ", ".join(parts)


def show_summary(
    config: ResolvedConfig, data: SplitDataset, device: str, changes: dict[str, str] | None = None
) -> None:
    """Print the summary. An update has no split, and passes its `changes` instead."""
    dataset, data_config = data.dataset, config.data.config
    histories = dataset.histories
    rows = {
        "Data": f"{describe_data(dataset)}: {len(histories):,} users, "
        f"{histories.n_items:,} items, {len(histories.items):,} events",
        **dataset.notes,
        "Order": _describe_order(dataset, data_config.ties),
        "Repeats": _describe_repeats(
            dataset, data_config.repeats, is_split_by_time=bool(data.periods)
        ),
    }
    if histories.kinds is not None:
        rows["Event types"] = describe_kinds(histories)
    if data.filtered_count:
        rows["Minimums"] = f"{data.filtered_count:,} events dropped by the minimum counts"
    rows |= (
        _describe_user_limit(data)
        | _describe_inputs(config, data)
        | _describe_new_items(config, data)
    )
    rows |= changes or _describe_split(config, data)
    rows["Device"] = device
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row_name, text in rows.items():
        table.add_row(row_name[:1].upper() + row_name[1:], sanitize_text(redact_secrets(text)))
    stdout_console.print(table, "")


def _describe_split(config: ResolvedConfig, data: SplitDataset) -> dict[str, str]:
    rows = {"Split": config.split.create().describe()}
    for part, (start, end) in data.periods.items():
        if start < end:
            row_name = "Validation" if part == Part.VALID else "Test"
            rows[row_name] = f"{describe_time(start)} to {describe_time(end - 1)}"
    if data.histories.dated and data.histories.ordered and not data.periods:
        rows["Split"] += ". This data has dates: split=time tunes and tests for next week instead"
    return rows | {"Users": _describe_users(data)}


def _describe_user_limit(data: SplitDataset) -> dict[str, str]:
    """Return a row on what `data.max_user_share` withholds from the final fit, if anything."""
    train = data.final.train
    limited = train.limit_users()
    if limited is train:
        return {}
    parts = []
    if (removed_counts := train.lengths - limited.lengths).any():
        item = int((train.counts() - limited.counts()).argmax())
        parts.append(
            f"{format_count(int(removed_counts.sum()), 'event')} of "
            f"{format_count(int(np.count_nonzero(removed_counts)), 'user')} left out of "
            f"training, most of all for the item {data.final.catalogue.ids[item]}"
        )
    if train.weights is not None and limited.weights is not None:
        share = 1 - limited.weights.sum(dtype=float) / train.weights.sum(dtype=float)
        parts.append(f"the total weight in training is {share:.1%} lower")
    setting = f"data.max_user_share={train.max_user_share:g}"
    return {"User limit": f"{'; '.join(parts)}. {setting} bounds one user's share of an item"}


def _describe_inputs(config: ResolvedConfig, data: SplitDataset) -> dict[str, str]:
    """Return rows on item and user features and event weights, and if the model uses them."""
    plugin, histories, rows = config.model.plugin, data.histories, {}
    scores_repeats = not config.hide_seen or len(histories.target_kinds) < len(histories.kind_names)
    inputs = plugin.list_used_inputs(config.model.config, scores_repeats)
    has_feature_settings = config.data.config.features or config.data.config.encoder
    if "features" in inputs or has_feature_settings:
        catalogue = data.final.catalogue
        keys = catalogue.features(encode=False)
        features = [catalogue.source_columns.get(key, key) for key in keys]
        rows["Features"] = ", ".join(features) or "none (see data.item_file and data.features)"
    # A user's plugin can read any input without declaring it.
    verb = "does not use" if plugin.origin == BUILTIN else "does not declare that it uses"
    notice = f"model={plugin.name} {verb} them"
    if "features" not in inputs and has_feature_settings:
        rows["Features"] += f": {notice}. model=content and model=rerank do"
    if data.final.train.user_schema:
        rows["User features"] = _describe_user_features(data.final.train)
        if "user_features" not in inputs:
            rows["User features"] += f": {notice}. The default model does"
    if "weights" not in inputs and histories.weights is not None:
        rows["Weights"] = f"{notice}. model=als does, and so does the repeat term"
    return rows


def _describe_user_features(train: Histories) -> str:
    """Return how each user feature is encoded."""
    assert train.user_schema is not None
    assert train.user_features is not None
    parts = []
    for column, codes in zip(train.user_schema.columns, train.user_features.T, strict=True):
        noun = "value" if column.edges is None else "bin"
        text = format_count(column.code_count - 1, noun)
        if not codes.any():
            text = f"unused: no value that {MIN_SEGMENT_SIZE} users share"
        elif not codes.all():
            text += f"; missing or rare for {format_count(int((codes == 0).sum()), 'user')}"
        parts.append(f"{column.name} ({text})")
    return ", ".join(parts)


def _describe_new_items(config: ResolvedConfig, data: SplitDataset) -> dict[str, str]:
    """Return a row on the items without training events, if there are any."""
    dataset, data_config, rows = data.dataset, config.data.config, {}
    if config.model.plugin.scores_new_items:
        if new := np.count_nonzero(~data.final.train.find_occurring_items()):
            rows["New items"] = f"{new:,} have no training events, and can be recommended"
    elif dataset.candidate_catalog and data_config.has_item_table and data_config.new_items:
        unsold_count = len(dataset.candidate_catalog.catalogue) - len(dataset.catalogue)
        if unsold_count:
            rows["New items"] = f"{unsold_count:,} have no events: model=content can recommend them"
    return rows


def describe_time(nanoseconds: int) -> str:
    return str(np.datetime64(nanoseconds // 10**9, "s"))[:-3].replace("T", " ")


def _describe_order(dataset: Dataset, ties: str) -> str:
    if not dataset.histories.ordered:
        return "unordered, so shuffled before the split (data.ordered=true keeps the order)"
    if dataset.histories.times is None:
        return "ordered as in the file"
    tied = "stay together" if ties == "together" else "follow the file"
    return f"ordered by time; events with the same time {tied}"


def _describe_repeats(dataset: Dataset, policy: str, is_split_by_time: bool) -> str:
    if not dataset.repeat_count:
        return "none"
    share = dataset.repeat_count / dataset.read_event_count
    action = {"drop": "dropped", "mask": "kept, but never recommended", "recommend": "kept"}[policy]
    text = (
        f"{dataset.repeat_count:,} events ({share:.1%}) repeat an item of their history: {action}"
    )
    if share >= _REPEAT_ADVICE_SHARE and policy != "recommend":
        settings = "data.repeats=recommend"
        if dataset.dated and dataset.histories.ordered and not is_split_by_time:
            settings += " with split=time"
        text += f". That is many: {settings} also predicts buying again"
    return text


def _describe_users(data: SplitDataset) -> str:
    (validated, _), (tested, new) = (
        data.find_evaluable_users(Part.VALID),
        data.find_evaluable_users(Part.TEST),
    )
    parts = [f"{tested.sum():,} can be tested", f"{validated.sum():,} validated"]
    if train_only_count := (~(tested | validated | new)).sum():
        parts.append(f"{train_only_count:,} only train")
    if new.any():
        action = "tested apart" if len(data.final.new_users) else "not tested"
        parts.append(f"{new.sum():,} {action} because they have no earlier event")
    text = ", ".join(parts)
    if data.sample_size:
        text += f". Figures come from a sample of {data.sample_size:,}; split.users=all covers all"
    if not validated.any():
        text += ". Nobody can be validated, so the config is used as given"
    if 0 < tested.sum() < _MIN_TEST_USER_COUNT:
        text += ". With so few, the figures are mostly noise"
    return text
