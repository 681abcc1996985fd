"""The variants of an experiment, and the hash that assigns each user to one."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from recframe.errors import UserError

DEFAULT_EXPERIMENT_NAME = "default"
_MAX_NAME_LENGTH = 64
_MAX_VARIANT_COUNT = 20
_PERCENT_TOLERANCE = 1  # so that 33, 33 and 33 are thirds


class Variant(NamedTuple):
    name: str
    run: Path
    share: float  # of the users, from 0 to 1


class Definition(NamedTuple):
    """An experiment as the store records it. Only exposures with one `id` are compared."""

    id: str
    name: str
    shares: dict[str, float]  # by variant, the control first
    models: dict[str, str]  # the name of each variant's model


@dataclass(frozen=True)
class TrafficSplit:
    variants: tuple[Variant, ...]
    name: str | None = None  # of the experiment, if `--experiment` gives one

    @classmethod
    def parse(cls, options: Sequence[str], name: str | None = None) -> Self:
        """Parse the values of `--variant`, each NAME=RUN:PERCENT, and of `--experiment`."""
        if name is not None:
            _check_name("--experiment", name)
        variants = list(map(_parse_variant, options))
        names = [variant.name for variant in variants]
        if len(names) > _MAX_VARIANT_COUNT:
            raise UserError(f"Give at most {_MAX_VARIANT_COUNT} variants, not {len(names)}.")
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise UserError(f"--variant gives the name {duplicates[0]!r} more than once.")
        total = math.fsum(variant.share for variant in variants)
        if abs(total - 100) > _PERCENT_TOLERANCE:
            raise UserError(f"The percentages of --variant must add up to 100, not {total:g}.")
        return cls(tuple(v._replace(share=v.share / total) for v in variants), name)

    @cached_property
    def shares(self) -> dict[str, float]:
        """The share of each variant that has users. The first is the control."""
        return {variant.name: variant.share for variant in self.variants if variant.share}

    @cached_property
    def control(self) -> str:
        return next(iter(self.shares))

    def assign(self, user: str) -> str:
        """Return the variant of the normalized id `user`, by weighted rendezvous hashing.

        The result does not depend on the order of `variants`. If one variant's share grows at the
        others' proportional expense, users move only into that variant.
        """

        def draw_exponential(variant: str) -> float:
            key = f"{self.name or DEFAULT_EXPERIMENT_NAME}\n{variant}\n{user}"
            digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=6).digest()
            return -math.log((int.from_bytes(digest) + 0.5) / 2**48) / self.shares[variant]

        return min(self.shares, key=draw_exponential)

    def define_experiment(self, models: Mapping[str, tuple[str, str]]) -> Definition:
        """Return the experiment in which each variant serves `models`: a name and a lineage.

        Other shares make another experiment, because periods with different shares cannot be
        pooled. So do other models, unless the experiment has an explicit name.
        """
        identity = [
            [variant, round(share, 9), None if self.name else models[variant]]
            for variant, share in sorted(self.shares.items())
        ]
        digest = hashlib.blake2b(json.dumps(identity).encode(), digest_size=4).hexdigest()
        name = self.name or DEFAULT_EXPERIMENT_NAME
        model_names = {variant: models[variant][0] for variant in self.shares}
        return Definition(f"{name}-{digest}", name, self.shares, model_names)


def _parse_variant(option: str) -> Variant:
    """Return the variant with its percentage as `share`."""
    name, _, value = option.partition("=")
    run, _, percent_text = value.rpartition(":")
    try:
        percent = float(percent_text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not run or not 0 <= percent <= 100:
        raise UserError(
            f"--variant must be NAME=RUN:PERCENT, with PERCENT from 0 to 100, such as a=live:50, "
            f"not {option!r}."
        )
    _check_name("--variant", name)
    return Variant(name, Path(run).expanduser(), percent)


def _check_name(flag: str, name: str) -> None:
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise UserError(
            f"The name in {flag} must be 1 to {_MAX_NAME_LENGTH} printable characters, with no "
            f"space at either end, not {name!r}."
        )
