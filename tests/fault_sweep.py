"""One fault at each await and each write of a run in turn: a kill, an OSError, a full disk, or the server's death.

The suite tries every point of a short run, and a seeded sample of longer ones. For all points of all of them:
scripts/sealed .tools/venv/bin/python tests/fault_sweep.py [KIND]...
"""

import itertools
import json
import random
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from lab.client import ToolError, eventually, only_end
from lab.model import script
from lab.world import World

KINDS = ("kill", "error", "full", "sigkill")
JOBS = {
    "short": {"checks": ["true"], "output_schema": {"type": "string"}},
    "in place": {"checks": ["grep -q $(cat ../name) out"], "write_paths": ["out"], "repairs": 0},
    "in a copy": {"checks": ["grep -q $(cat ../name) out"], "isolation": "worktree", "repairs": 0},
}


class Sweep:
    def __init__(self, world, job, kind):
        self.world, self.job, self.kind = world, job, kind
        self.order = world.root / "fault.json"
        self.endings = Counter()
        world.commit()
        loading = f"sys.path.insert(0, {str(Path(__file__).parent)!r}); import lab.faults"
        self.env = {"LAB_FAULT": loading, "LAB_FAULT_FILE": str(self.order)}
        self.host, self.reader = world.serve(env=self.env), world.serve()

    def run(self, points):
        for point in points:
            if not self.try_point(point):
                break
        return self.endings

    def try_point(self, point):
        """Returns whether the run had that many points."""
        world, name = self.world, f"{self.kind}-{point}"
        world.write("../name", name)
        self.order.write_text(json.dumps({"kind": self.kind, "point": point}))
        steps = [] if self.job == "short" else [{"write": "out", "text": name}, {"sh": "make -v"}]
        told = self.launch(name, script(*steps, json.dumps(name)))
        self.order.with_suffix(".full").unlink(missing_ok=True)
        eventually(lambda: self.is_at_rest(name))
        self.order.with_suffix(".full").unlink(missing_ok=True)  # the fault may have come after the end
        place = json.loads(self.order.read_text()).get("place")
        if self.kind == "sigkill" and place:
            self.host.close()
            self.host = world.serve(env=self.env)
        try:
            self.verify(name, told)
        except (AssertionError, ToolError) as error:
            raise AssertionError(f"{name}, at {place}: {error}") from error
        return place

    def launch(self, name, prompt):
        """Returns the end that the host was told of, if its server lived."""
        with suppress(ConnectionError, BrokenPipeError):
            reply = self.host.call("launch_agent", prompt=prompt, name=name, wait_s=60, **JOBS[self.job])
            while "permission_requested" in reply:
                with suppress(ToolError):
                    self.host.call("respond_permission", agent_id=name, decision="allow")
                reply = self.host.call("wait", agent_ids=[name], timeout_s=60)
            return only_end(reply)

    def is_at_rest(self, name):
        self.order.with_suffix(".full").unlink(missing_ok=True)
        agent = self.reader.call("poll_agent", agent_id=name)
        journal = (self.world.config_home / "state/agents" / agent["id"] / "events.jsonl").read_text()
        return self.host.process.poll() is not None or '"Owned"' in journal.rpartition("\n")[2]

    def verify(self, name, told):
        end = self.reader.call("poll_agent", agent_id=name)
        self.endings[end["status"], end.get("error", {}).get("kind", "")] += 1
        cut_short = {"kill": "stopped", "sigkill": "interrupted"}.get(self.kind, "errored")
        assert end["status"] in ("finished", cut_short), end
        answer = end.get("structured_output") or json.loads(end.get("final_output", "null"))
        if told:
            assert told["status"] == end["status"]
            assert [told.get(key) for key in ("final_output", "structured_output")] == [
                end.get(key) for key in ("final_output", "structured_output")
            ]
        if end["status"] == "finished" or " said: " in self.reader.whole(name, "log"):
            assert answer == name
        if end["status"] == "finished":
            assert end["checks"][0]["result"] == "passed"
        if self.kind != "sigkill":  # a dead server's files count for nothing, and go at the next launch
            eventually(lambda: not list(self.world.slots.glob("slot-*")), 3)
        assert "slots_held_elsewhere" not in self.reader.call("list_agents", offset=10**6)
        servers = {self.host.process.pid, self.reader.process.pid}
        eventually(lambda: self.world.processes().keys() <= servers, 5)
        if self.job == "in a copy" and answer and "denied" not in end:
            assert "merged" in self.reader.call("merge_agent", agent_id=name)
            assert self.world.read("out") == name


def sample(seed, count, among):
    return sorted(random.Random(seed).sample(range(among), count))


if __name__ == "__main__":
    for job, kind in itertools.product(JOBS, sys.argv[1:] or KINDS):
        with World("standin") as lab:
            print(f"{job}, {kind}:", dict(Sweep(lab, job, kind).run(itertools.count())), flush=True)
            assert "Traceback" not in lab.errors.read_text(), lab.errors.read_text()
