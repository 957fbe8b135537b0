"""Example ruleset: code under ~/clients may go to Claude alone. A launch that insists on another is vetoed."""

import json
import sys
from pathlib import Path
from typing import Any

RESTRICTED = (Path.home() / "clients").resolve()


def apply_rules(candidates: list[dict[str, Any]], context: dict[str, Any]) -> list[dict[str, Any]]:
    if Path(context["cwd"]).is_relative_to(RESTRICTED):
        return [candidate for candidate in candidates if candidate["provider"] == "claude"]
    return candidates


if sys.argv[1:] == ["route"]:
    json.dump(apply_rules(**json.load(sys.stdin)), sys.stdout)
else:
    json.dump({"ready": True, "load-rules": True}, sys.stdout)
