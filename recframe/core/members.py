"""Settings and arrays of the members of a composite model."""

from collections.abc import Mapping
from typing import Any

from recframe.core import registry
from recframe.core.contracts import Model
from recframe.core.memory import DataSize, MemoryEstimate
from recframe.core.registry import PluginSpec
from recframe.settings import export_settings

# Settings by member name. The key `plugin` names the model if it differs from the member name.
MemberSettings = dict[str, dict[str, Any] | None]


def resolve_members(members: MemberSettings) -> dict[str, PluginSpec]:
    """Find each member's plugin and validate its settings.

    Args:
        members: Settings by member name. A member that is None is omitted.

    Returns:
        The class and config of each member.

    Raises:
        UserError: A plugin or setting is unknown, or a value is invalid.
    """
    specs = {}
    for name, values in members.items():
        if values is not None:
            settings = {key: value for key, value in values.items() if key != "plugin"}
            plugin = str(values.get("plugin", name))
            specs[name] = registry.resolve("model", plugin, settings, f"model.members.{name}.")
    return specs


def estimate_member_memory(members: MemberSettings, size: DataSize) -> MemoryEstimate:
    """Estimate the memory of fitting the members one after another.

    Args:
        members: Settings by member name.
        size: The numbers of training events, users and items.

    Returns:
        The estimate of the largest member, whose advice names that member's settings.
    """
    estimates: dict[str, MemoryEstimate] = {
        name: spec.plugin.estimate_memory(spec.config, size)
        for name, spec in resolve_members(members).items()
    }
    name = max(estimates, key=lambda key: estimates[key].device_bytes + estimates[key].host_bytes)
    advice = estimates[name].advice.replace("model.", f"model.members.{name}.")
    return estimates[name]._replace(advice=advice)


def export_member_settings(members: Mapping[str, Model[Any] | PluginSpec]) -> MemberSettings:
    """Invert `resolve_members`.

    Args:
        members: Fitted models, or the results of `resolve_members`, by name.

    Returns:
        Every setting of each member, as plain values.
    """
    settings: MemberSettings = {}
    for name, member in members.items():
        plugin = member.plugin if isinstance(member, PluginSpec) else member
        reference = f"{plugin.origin}:{plugin.name}"
        settings[name] = {"plugin": reference} | export_settings(member.config)
    return settings


def upgrade_members(saved: Mapping[str, Mapping[str, Any]]) -> MemberSettings:
    """Apply `Plugin.upgrade` to each member.

    Args:
        saved: The members' settings, as an earlier version saved them.

    Returns:
        The equivalent current settings.
    """
    members: MemberSettings = {}
    for name, values in saved.items():
        reference = values.get("plugin", name)
        members[name] = registry.find("model", reference).upgrade(values) | {"plugin": reference}
    return members


def member_arrays(members: Mapping[str, Model[Any]]) -> dict[str, Any]:
    """Collect the members' arrays, to be saved as those of one model.

    Args:
        members: Fitted models by name.

    Returns:
        All arrays, under the keys `NAME/ARRAY`.
    """
    return {
        f"{name}/{key}": array
        for name, member in members.items()
        for key, array in member.weights.items()
    }


def rebuild_members(members: MemberSettings, arrays: Mapping[str, Any]) -> dict[str, Model[Any]]:
    """Reconstruct the fitted members.

    Args:
        members: The result of `export_member_settings`.
        arrays: The result of `member_arrays`.

    Returns:
        The models by name.
    """
    models = {}
    for name, spec in resolve_members(members).items():
        models[name] = spec.plugin(spec.config, select_member_arrays(arrays, name))
    return models


def select_member_arrays(arrays: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the entries of `member_arrays` that belong to the member `name`, without a prefix."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
