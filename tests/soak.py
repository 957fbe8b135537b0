"""Many runs over four servers while servers and agents are killed, waits cancelled and journal writes torn.

One run in five is part of a batch that lands on a branch, may be detached, meets a limit, and is resumed if need be.

For a long run: scripts/sealed .tools/venv/bin/python tests/soak.py SEED RUNS
"""

import fcntl
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from lab.client import eventually
from lab.model import script
from lab.world import World

CAP = 10


class Soak:
    def __init__(self, world, seed):
        self.world, self.rng = world, random.Random(seed)
        self.hosts = [world.serve() for _ in range(4)]  # the first is never killed, so that a leak would show in it
        self.answers = {}
        self.reported = Counter()
        self.faults = Counter()
        self.unfinished = {}
        self.samples = []
        self.most_slots = 0
        self.jobs = {}  # the batches that have yet to be verified, and the branch of each
        self.repository = world.write("../repository/log", "start\n").parent
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
            world.git(*words, cwd=self.repository)
        world.configure(globalConcurrentSubagents=CAP)

    def launch_a_batch(self):
        tasks, branch = [], f"b{self.faults['batches']}"
        for name in "abcde":
            work = [{"sh": f"grep -qx {name} log || echo {name} >> log"}, {"say": name}]
            limit = [{"limit": 0.3}] * (self.rng.random() < 0.1)
            tasks.append({"prompt": script({"later": work}, work[0], *limit, work[1])})
            self.faults["limits"] += len(limit)
        defaults, detach = {"cwd": str(self.repository), "checks": ["test -s log"]}, self.rng.random() < 0.5
        reply = self.rng.choice(self.hosts).call(
            "launch_agents", tasks=tasks, defaults=defaults, branch=branch, detach=detach
        )
        self.jobs[reply["batch_id"]] = branch
        self.faults.update({"batches": 1, "detached": int(detach)})

    def finish_the_batches(self):
        host = self.hosts[0]
        while self.jobs:
            batch, branch = self.jobs.popitem()
            while (reply := host.call("wait", agent_ids=[batch]))["status"] == "interrupted":
                host.call("launch_agents", resume=batch)
                self.faults["resumes"] += 1
            ends = {end["id"]: end for end in reply["finished"]}
            for row in reply.get("not_landed", ()):
                assert ends[row["id"]]["error"]["kind"] == "crashed", reply  # we killed it
            landed = sorted(ends[row["id"]]["final_output"] for row in reply.get("landed", ()))
            assert len(landed) + len(reply.get("not_landed", ())) == 5, reply
            if landed:
                assert (
                    sorted(self.world.git("log", "--format=%s", f"main..{branch}", cwd=self.repository).split())
                    == landed
                )
                assert sorted(self.world.git("show", f"{branch}:log", cwd=self.repository).split()) == [
                    *landed,
                    "start",
                ]
            self.faults["landed"] += len(landed)

    def launch(self):
        answer = f"answer {len(self.answers)}"
        file = f"f{self.rng.randrange(30)}"
        steps = script({"write": file, "text": answer}, {"sleep": self.rng.random() / 20}, answer)
        host = self.rng.choice(self.hosts)
        agent = host.launch(steps, provider="claude", queue=True, write_paths=[file])
        self.answers[agent], self.unfinished[agent] = answer, host

    def collect(self, host):
        self.note(host.call("wait", timeout_s=0.01))

    def note(self, reply):
        for end in (end for end in reply.get("finished", ()) if end.get("id") in self.answers):
            self.reported[end["id"]] += 1
            self.unfinished.pop(end["id"])
            assert end["status"] != "finished" or end["final_output"] == self.answers[end["id"]]

    def cancel_a_wait(self, host):
        waiting = host.begin_call("wait", all=True)
        host.cancel(waiting)
        for _ in range(2):
            host.request("ping")
        if host.has_reply(waiting):  # the reply was quicker
            self.note(host.result(waiting))
        else:
            self.faults["cancelled waits"] += 1

    def kill_a_server(self):
        at = self.rng.randrange(1, 4)
        self.hosts[at].kill()
        self.unfinished = {agent: host for agent, host in self.unfinished.items() if host is not self.hosts[at]}
        self.hosts[at] = self.world.serve()
        self.faults["servers killed"] += 1
        for pid, line in self.world.processes().items():
            if line.endswith(" detached") and self.rng.random() < 0.3:
                with suppress(OSError):
                    if Path(f"/proc/{pid}/comm").read_text().startswith("python"):  # and not one of its keepers
                        os.kill(pid, signal.SIGKILL)
                        self.faults["detached owners killed"] += 1

    def kill_an_agent(self):
        if pids := [pid for pid, line in self.world.processes().items() if "bin/claude" in line]:
            with suppress(ProcessLookupError):
                os.kill(self.rng.choice(pids), signal.SIGKILL)
                self.faults["agents killed"] += 1

    def tear_a_write(self):
        """Leave what a process killed in the middle of a write would."""
        state, agent = self.world.config_home / "state", self.rng.choice(list(self.answers))
        journal = state / "agents" / agent / "events.jsonl"
        for path in (*state.glob("projects/*/history.jsonl"), state / "outcomes.jsonl", journal):
            with path.open("a") as rows:
                rows.write('\n{"version":1,"id":"ab')
        self.faults["torn writes"] += 1

    def sample(self):
        """Memory and descriptors of the first server, at a quiet moment."""
        while self.unfinished:
            self.collect(next(iter(self.unfinished.values())))
        self.finish_the_batches()
        eventually(lambda: self.world.processes().keys() == {host.process.pid for host in self.hosts})
        counts = []
        for _ in range(10):  # a thread may still be flushing or deleting
            time.sleep(0.1)
            counts.append(len(os.listdir(f"/proc/{self.hosts[0].process.pid}/fd")))
        self.samples.append((round(self.hosts[0].memory_mb(), 1), min(counts)))

    def count_slots(self):
        with (self.world.slots / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            self.most_slots = max(self.most_slots, len(list(self.world.slots.glob("slot-*.json"))))

    def run(self, runs):
        for count in range(1, runs * 4 // 5 + 1):
            self.launch()
            if count % 20 == 10:
                self.launch_a_batch()
            self.count_slots()
            while len(self.unfinished) > 25:
                self.collect(self.rng.choice(self.hosts))
            weights = {self.kill_a_server: 3, self.kill_an_agent: 5, self.tear_a_write: 4, lambda: None: 78}
            weights[lambda: self.cancel_a_wait(self.rng.choice(self.hosts))] = 10
            [mishap] = self.rng.choices(list(weights), list(weights.values()))
            mishap()
            if count % (runs // 5) == 0:
                self.sample()
        return self.verify()

    def verify(self):
        host, statuses = self.hosts[0], Counter()
        assert self.most_slots <= CAP
        assert set(self.reported.values()) == {1}
        for agent, answer in self.answers.items():
            end = host.call("poll_agent", agent_id=agent)
            statuses[end["status"]] += 1
            if end["status"] != "finished":
                end = host.follow_up(agent, script(answer))
            assert (end["status"], end["final_output"]) == ("finished", answer)
        listed, page = set(), {"next_offset": 0}
        while "next_offset" in page:
            page = self.hosts[1].call("list_agents", history=len(self.answers), offset=page["next_offset"])
            listed |= {agent["id"] for agent in page["agents"]}
        assert listed >= self.answers.keys()
        assert self.world.cli("prune").returncode == 0
        copies = len(list(self.world.config_home.glob("worktrees/[0-9a-f]*")))
        assert copies <= 5 * self.faults["batches"] - self.faults["landed"]
        assert self.world.cli("stats").returncode == 0
        assert not [path for path in self.world.slots.iterdir() if path.name.startswith(("slot", "barrier", "hold"))]
        for each in self.hosts:
            each.close()
        eventually(lambda: not self.world.processes(), 3)
        assert "Traceback" not in Path(self.world.errors).read_text()
        assert len({descriptors for _, descriptors in self.samples}) == 1, self.samples
        assert self.samples[-1][0] - self.samples[0][0] < 2, (self.samples, statuses, self.faults)
        return {
            "ends": dict(statuses),
            "faults": dict(self.faults),
            "most slots": self.most_slots,
            "MB, fds": self.samples,
        }


if __name__ == "__main__":
    with World("standin") as lab:
        print(Soak(lab, int(sys.argv[1])).run(int(sys.argv[2])))
