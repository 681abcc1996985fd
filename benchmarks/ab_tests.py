"""Measure `recframe experiment`: the error rates of its verdict, and the time of its report.

    python -m benchmarks.ab_tests verdicts [--experiments 1000]    # about three minutes
    python -m benchmarks.ab_tests speed [--events 2000000]         # about a minute

verdicts: users arrive on each day, fall into a variant at random, and convert after a random delay.
The base rate varies over the week. Each day's cumulative counts go to `decide_experiment`.

speed: the report on a generated SQLite store, with one user for every ten events.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import recframe
from recframe.abtesting.assignment import Definition
from recframe.abtesting.exposures import ExposureLog
from recframe.abtesting.statistics import (
    TARGET_LIFT,
    Counts,
    decide_experiment,
    estimate_required_users,
)
from recframe.data.histories import DAY
from recframe.store.database import open_database
from recframe.store.schema import events

DELAY_PROBABILITIES = np.array([0.5, 0.2, 0.1, 0.08, 0.06, 0.04, 0.02])  # by days since exposure
WEEKLY_PATTERN = np.array([0.8, 0.9, 0.9, 1.0, 1.0, 1.2, 1.2])


class Scenario(NamedTuple):
    base_rate: float
    user_count: int  # in all variants, over all days
    shares: Sequence[float] = (0.5, 0.5)
    lift: float = 0.0  # of the last variant
    day_count: int = 28
    follow_up_day_count: int = 6  # days without new users, on which the last conversions arrive


def simulate_counts(scenario: Scenario, rng: np.random.Generator) -> Iterator[list[Counts]]:
    """Yield each day's cumulative counts."""
    shares, day_count = scenario.shares, scenario.day_count
    users = rng.multinomial(scenario.user_count // day_count, shares, day_count)  # [days, variants]
    rates = (
        scenario.base_rate * np.resize(WEEKLY_PATTERN, day_count)[:, None] * np.ones(len(shares))
    )
    rates[:, -1] *= 1 + scenario.lift
    delayed = rng.multinomial(rng.binomial(users, rates), DELAY_PROBABILITIES)
    conversions = np.zeros((day_count + len(DELAY_PROBABILITIES), len(shares)), int)
    for delay in range(len(DELAY_PROBABILITIES)):
        conversions[delay : delay + day_count] += delayed[:, :, delay]
    for day in range(1, day_count + scenario.follow_up_day_count + 1):
        totals = users[:day].sum(axis=0).tolist(), conversions[:day].sum(axis=0).tolist()
        yield list(map(Counts, shares, *totals, strict=True))


def measure_verdicts(scenario: Scenario, experiment_count: int, seed: int) -> dict[str, float]:
    """Return the share of simulated experiments that had each outcome."""
    rng, last_index, rows = np.random.default_rng(seed), len(scenario.shares) - 1, []
    for _ in range(experiment_count):
        decisions = list(map(decide_experiment, simulate_counts(scenario, rng)))
        winners = [decision.winner for decision in decisions]
        rows.append(
            {
                "any_winner": any(winner is not None for winner in winners),
                "found_on_any_day": last_index in winners,
                "found_on_last_day": winners[-1] == last_index,
                "split_alarm": any(decision.status == "split_mismatch" for decision in decisions),
            }
        )
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def report_verdicts(options: argparse.Namespace) -> None:
    null_scenarios = [
        Scenario(0.02, 500_000),
        Scenario(0.02, 5_000_000, day_count=180),
        Scenario(0.001, 50_000),
        Scenario(0.4, 50_000),
        Scenario(0.02, 500_000, (0.9, 0.1)),
        Scenario(0.02, 1_000_000, (0.25,) * 4),
    ]
    print("No true difference\nbase rate | users | days | shares | name a winner | split alarms")
    for index, scenario in enumerate(null_scenarios):
        rates = measure_verdicts(scenario, options.experiments, options.seed + index)
        print(
            f"{scenario.base_rate:.1%} | {scenario.user_count:,} | {scenario.day_count} | "
            f"{scenario.shares} | {rates['any_winner']:.1%} | {rates['split_alarm']:.1%}"
        )
    print(
        f"A lift of {TARGET_LIFT:.0%}\nbase rate | users | shares | found on any day | on the last"
    )
    designs = [(rate, (0.5, 0.5)) for rate in (0.01, 0.02, 0.05, 0.1, 0.3)]
    for index, (rate, shares) in enumerate([*designs, (0.05, (0.9, 0.1)), (0.05, (1 / 3,) * 3)]):
        scenario = Scenario(rate, estimate_required_users(rate, shares), shares, TARGET_LIFT)
        rates = measure_verdicts(scenario, options.experiments, options.seed + 100 + index)
        print(
            f"{rate:.0%} | {scenario.user_count:,} | {np.round(shares, 2)} | "
            f"{rates['found_on_any_day']:.1%} | {rates['found_on_last_day']:.1%}"
        )


def generate_store(url: str, event_count: int, rng: np.random.Generator) -> None:
    """Write an experiment of three weeks, whose users differ widely in their number of events."""
    database, user_count = open_database(url), event_count // 10
    log, start_time = ExposureLog(database), time.time_ns() - 21 * DAY
    definition = Definition("speed", "speed", {"a": 0.5, "b": 0.5}, {"a": "svd", "b": "svd"})
    log.register(definition, start_time)
    entry_times = start_time + rng.integers(20 * DAY, size=user_count)
    for user, entry_time in enumerate(entry_times.tolist()):
        log.record(definition.id, "ab"[user % 2], [f"c{user}"], entry_time)
    log.flush()
    activity = rng.lognormal(0, 2, user_count)
    users = rng.choice(user_count, event_count, p=activity / activity.sum())
    times = entry_times[users] + rng.integers(DAY, size=event_count)
    types = np.where(rng.random(event_count) < 0.01, "purchase", "click")
    for rows in np.array_split(np.argsort(times), event_count // 100_000 + 1):
        values = [
            {"user_id": f"c{users[n]}", "item_id": "i", "event": types[n], "time": int(times[n])}
            for n in rows
        ]
        with database.engine.begin() as connection:
            connection.execute(events.insert(), values)
    database.engine.dispose()


def report_speed(options: argparse.Namespace) -> None:
    with TemporaryDirectory() as directory:
        url = f"sqlite:///{directory}/events.db"
        generate_store(url, options.events, np.random.default_rng(options.seed))
        start_time = time.perf_counter()
        report = recframe.experiment(url)
        seconds = time.perf_counter() - start_time
    event_count = sum(v.clicks.events + v.conversions.events for v in report.variants)
    print(f"{event_count:,} events counted in {seconds:.2f} s")


def main() -> None:
    commands = {"verdicts": report_verdicts, "speed": report_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--experiments", type=int, default=1000)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    commands[options.command](options)


if __name__ == "__main__":
    main()
