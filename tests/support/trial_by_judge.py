"""Sets the checker's verdicts on random plans against the judge."""

import functools
from collections import Counter
from random import Random

import numpy as np

import orch
from orch.dtypes import DATA_TYPES
from orch.errors import UnsoundSizeError, UnsupportedError
from orch.plans.checker.coverage import Coverage
from orch.plans.checker.verdict import examine
from orch.plans.ir import WHOLE, Buffer
from orch.plans.layout import Layout
from orch.plans.lowering.lower import lower
from orch.runtime.cpu.executor import CpuExecutor
from tests.support.in_process import islands_of, on_threads
from tests.support.judge import fault_of
from tests.support.oracle import expected_outputs
from tests.support.random_plans import random_plan

MOST_ROUNDS = 6  # the generator gives at most 4 credits
ROOMY_UNITS = 6  # halves and thirds are all there


class Disagreement(AssertionError):
    pass


plan_of_seed = functools.lru_cache(1000)(random_plan)


@functools.lru_cache(10_000)
def judged(seed, units, entry_barrier=True, exit_barrier=True):
    return fault_of(plan_of_seed(seed), units, entry_barrier, exit_barrier)


def telling_sizes(plan):
    """In units of 16 bytes a chunk, whatever the plan's bounds."""
    largest = 3 if any(op.share != WHOLE for op in plan.transfers) else 1
    for pipeline in plan.pipelines:
        largest = max(largest, MOST_ROUNDS * pipeline.unit_bytes // 16 // pipeline.chunks)
    return range(1, max(largest, plan.min_size // 16 // plan.specs[0].input) + 1)


def try_seed(seed):
    """Returns what happened, for a tally. Raises if the checker is wrong."""
    plan = plan_of_seed(seed)
    checked, per_unit = examine(plan), 16 * plan.specs[0].input
    if checked.report.verdict == "error":
        finding = checked.report.findings[0]
        units = finding.size_bytes // per_unit if finding.size_bytes else min(ROOMY_UNITS, plan.max_size // per_unit)
        if finding.size_bytes and not plan.min_size <= finding.size_bytes <= plan.max_size:
            raise Disagreement(f"seed {seed}: the size is out of bounds: {finding.message}")
        if not judged(seed, units):
            raise Disagreement(f"seed {seed}: the judge passes it at {units} units, but {finding.message}")
        return [finding.kind]
    if checked.report.verdict == "unknown":
        return ["unknown"]
    outcomes, coverage, admitted = {"ok"}, Coverage(plan, checked), []
    for units in telling_sizes(plan):
        try:
            verdict = coverage.admit(units * per_unit)
        except UnsoundSizeError as error:
            if plan.min_size <= units * per_unit <= plan.max_size or not judged(seed, units):
                raise Disagreement(f"seed {seed}: {error}") from None
            outcomes.add("refused outside its bounds")
            continue
        if verdict.report.verdict == "ok":
            admitted.append(units * per_unit)
            if fault := judged(seed, units, verdict.safeguards.entry_barrier, verdict.safeguards.exit_barrier):
                raise Disagreement(f"seed {seed}: ok, but the judge finds a fault at {units} units: {fault}")
    return [*outcomes, across_islands(plan, checked, {admitted[0], admitted[-1]}, seed)]


def across_islands(plan, checked, sizes, seed):
    try:
        program = lower(plan, islands_of(1, 1), checked)
    except UnsupportedError as error:
        assert "cannot span islands: " in str(error)
        return "refused on two islands"

    def run(transport):
        for size in sizes:
            random, data = Random(seed), np.random.default_rng(seed)
            executor = CpuExecutor(program, Layout.of(plan, size), DATA_TYPES["int32"], "ll16", transport, random)
            for _ in range(3):
                inputs = list(data.integers(0, 1 << 20, (2, size // 4), np.int32))
                executor.user_buffer(transport.index, Buffer.INPUT)[:] = inputs[transport.index]
                executor.launch()
                output = executor.user_buffer(transport.index, Buffer.OUTPUT).ravel()
                if not np.array_equal(output, expected_outputs(plan.collective, inputs)[transport.index]):
                    raise Disagreement(f"seed {seed}: wrong on two islands at {size} bytes")

    try:
        on_threads(2, run)
    except orch.OrchError as error:
        raise Disagreement(f"seed {seed}: on two islands, {error}") from None
    return "right on two islands"


def try_seeds(seeds):
    return Counter(outcome for seed in seeds for outcome in try_seed(seed))
