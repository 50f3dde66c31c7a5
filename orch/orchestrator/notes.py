"""What a run records about how its plan was carried out."""

from orch.plans.catalog import FORMS
from orch.plans.program import Program


def method_notes(program: Program, backend: str) -> list[str]:
    plan, topology = program.plan, program.topology
    names = {op.name for op in program.ops()}
    notes = []
    if any(op.ports for op in plan.transfers):
        notes.append("Port channels within an island ran as peer loads and stores.")
    if any(FORMS[op.name].channel_types == ("switch",) for op in plan.transfers):
        notes.append("Switch channels ran as peer loads and stores, without multicast.")
    if len(set(topology.island_of_agent)) < len(topology.island_of_agent):
        notes.append("Agents of one island reached each other through CUDA IPC.")
    if "island barrier" in names:
        notes.append("Times include a barrier among each island's agents, which orch added.")
    if backend == "cuda" and (fenced := sorted(program.fenced_ops & names)):
        notes.append(f"Times include fences that orch added to {', '.join(fenced)}.")
    return notes
