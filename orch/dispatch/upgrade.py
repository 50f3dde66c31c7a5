"""Brings a tuning file that an earlier release wrote up to today's format."""

import re
from typing import Any

_SETTING_OF_FORMAT_1 = re.compile(
    r"(?:the CPU back end|(?P<gpus>\d+) x (?P<model>.+?)), (?P<nodes>[\d,]+) nodes?, "
    r"ranks by agent (?P<islands>\d+(?:(?:\+| \| )\d+)*)(?P<apart>, timed apart)?(?P<variables>(?:, \w+=.*)?)"
)


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """Format 1 gave its setting as a sentence, and at first had no `backend` beside it."""
    if document.get("orch_tuning") != 1 or not isinstance(sentence := document.get("setting"), str):
        return document
    backend = document.get("backend", "cpu" if sentence.startswith("the CPU back end") else "cuda")
    setting = {"backend": backend, "gpu_model": sentence, "islands": []}
    if match := _SETTING_OF_FORMAT_1.fullmatch(sentence):
        setting |= {
            "gpu_model": match["model"] or "",
            "gpus": int(match["gpus"] or 0),
            "nodes": int(match["nodes"].replace(",", "")),
            "islands": [[int(ranks) for ranks in island.split("+")] for island in match["islands"].split(" | ")],
            "apart": bool(match["apart"]),
            "variables": [each.split("=", 1) for each in re.split(r", (?=\w+=)", match["variables"])[1:]],
        }
    return document | {"orch_tuning": 2, "setting": setting}
