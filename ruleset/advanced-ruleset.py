"""Your last word on routing. subagent-mcp runs this file before each launch once LOAD_RULES is True."""

import importlib.util
import json
import sys
from typing import Any

LOAD_RULES = False
REQUIREMENTS: list[str] = []  # modules that your rules import; launches are refused while one is missing


def apply_rules(candidates: list[dict[str, Any]], context: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the candidates to try, best first: reorder, drop or add. An empty list vetoes the launch.

    Each candidate has provider, model, model_id, effort and rank. The context has task_category, cwd and
    selection_mode, and the provider, model and effort that the caller asked for, or None.
    """
    return candidates


if __name__ == "__main__":
    if sys.argv[1:] == ["route"]:
        request = json.load(sys.stdin)
        json.dump(apply_rules(request["candidates"], request["context"]), sys.stdout)
    else:
        missing = [name for name in REQUIREMENTS if LOAD_RULES and not importlib.util.find_spec(name)]
        json.dump({"ready": not missing, "load-rules": LOAD_RULES, "missing": missing}, sys.stdout)
