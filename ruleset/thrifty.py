"""Example ruleset: everyday models at medium effort for all but security work, whatever was asked for."""

import json
import sys
from typing import Any

EVERYDAY = {"claude": "sonnet", "codex": "medium"}  # an alias, or a tier
WORTH_MORE = ("security_review", "vulnerability_research")


def apply_rules(candidates: list[dict[str, Any]], context: dict[str, Any]) -> list[dict[str, Any]]:
    if context["task_category"] in (*WORTH_MORE, "mechanical"):  # rote work is on small models already
        return candidates
    providers = dict.fromkeys(candidate["provider"] for candidate in candidates)
    return [{"provider": name, "model": EVERYDAY.get(name, "medium"), "effort": "medium"} for name in providers]


if sys.argv[1:] == ["route"]:
    json.dump(apply_rules(**json.load(sys.stdin)), sys.stdout)
else:
    json.dump({"ready": True, "load-rules": True}, sys.stdout)
