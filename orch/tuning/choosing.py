"""Chooses the plan and the geometry for a call of a collective: as tuned if it can, and otherwise by rule."""

import logging
from dataclasses import dataclass

from orch.plans.algorithms import namesake
from orch.plans.ir import Plan
from orch.records import NcclChoice, Trial
from orch.settings import make_geometry
from orch.tuning.candidates import Candidate, matches, nccl_candidate
from orch.tuning.results import Tuning, best_trial
from orch.tuning.untuned import Situation, untuned_choice

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Policy:
    pattern: str | None = None
    tunings: tuple[Tuning, ...] = ()

    def choose(self, call: Situation, dtype: str) -> Candidate:
        tuned = self.tuned(call, dtype)
        chosen, how = tuned or untuned_choice(call, self.pattern), "as tuned" if tuned else "with no tuning that fits"
        _logger.info("%s of %d bytes: %s, %s", call.collective, call.size, chosen.name, how)
        return chosen

    def tuned(self, call: Situation, dtype: str) -> Candidate | None:
        for tuning in (each for each in self.tunings if (each.collective, each.ranks) == (call.collective, call.ranks)):
            if trial := self._best(tuning, call, dtype):
                if trial.is_nccl:  # only a tuner plugin can hold an application's NCCL to the winner's settings
                    return nccl_candidate(tuning.plan(trial.plan_digest), NcclChoice())
                plan = _for_call(tuning.plan(trial.plan_digest), call)
                return Candidate(trial.candidate, plan, make_geometry(trial.threads, trial.split, trial.packet))
        return None

    def _best(self, tuning: Tuning, call: Situation, dtype: str) -> Trial | None:
        """Among plans of the call's own form, if any was timed."""

        def serves(trial: Trial, inplace: bool | None) -> bool:
            if not trial.time_us:  # a wrong trial rules out its candidate at every size
                return True
            plan = tuning.plan(trial.plan_digest)
            # Only a plan that sums can take any reduction.
            return plan.root == call.root and plan.reduction == "sum" and inplace in (None, plan.inplace)

        allowed = [each for each in tuning.trials if matches(each.candidate, self.pattern)]
        found = (
            best_trial((each for each in allowed if serves(each, form)), call.size, dtype)
            for form in (call.inplace, None)
        )
        return next(filter(None, found), None)


def _for_call(plan: Plan, call: Situation) -> Plan:
    """A built-in that was tuned in one form runs in the other, where that saves a copy."""
    inplace = call.form(bool(plan.packet_shares))
    if inplace == plan.inplace or (inplace and call.inplace is None):
        return plan
    return _twins.get(plan.digest) or _twins.setdefault(plan.digest, _in_other_form(plan))


def _in_other_form(plan: Plan) -> Plan:
    today = namesake(plan, plan.inplace)
    return (today and today.digest == plan.digest and namesake(plan, not plan.inplace)) or plan


_twins: dict[str, Plan] = {}
