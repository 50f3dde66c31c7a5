"""Phrases that several parts of orch print."""

IMPORTED_NPKIT = "npkit"  # the back end of a run that came from an NPKit dump
CPU_SETTING = "the CPU back end"  # how the setting of a tuning without GPUs begins


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_placement(ranks: int, gpus: int, nodes: int) -> str:
    who = counted(ranks, "rank")
    where = f" across {nodes} nodes" if nodes > 1 else ""
    if not gpus:
        return f"{who} on the CPU back end{where}: this checks the plan, and its times are not GPU times"
    if gpus < ranks:
        return f"{who} sharing {counted(gpus, 'GPU')}{where}: times say nothing about the links between GPUs"
    return f"{who} on {counted(gpus, 'GPU')}{where}"


def printable(text: str) -> str:
    """Spells out control characters, so that a plan's name cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
