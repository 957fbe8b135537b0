"""Lands random patches through real git, while the owner is killed and the user commits to the branch.

Usage: scripts/sealed .tools/venv/bin/python tests/landing_fuzz.py FIRST_SEED COUNT
"""

import random
import sys
import time
from collections import Counter

from lab.model import script
from lab.world import World

# A tree is bad if it holds both halves of a pair. The user's commits hold none, so that each of them passes too.
CHECK = "! cat halves/* | sort | uniq -d | grep ."
KINDS = ("plain", "plain", "changelog", "conflict", "half", "half", "bad")


def random_task(rng, name, earlier):
    kind = rng.choice(KINDS)
    mark = f"echo {name} > marks/{name}"
    edits = {
        "plain": "true",
        "changelog": f"echo {name} >> log",
        "conflict": f"sed -i 's/$/ {name}/' line",
        "half": f"echo pair{rng.randrange(2)} > halves/{name}",
        "bad": f"printf 'x\\nx\\n' > halves/{name}",
    }
    edit = f"grep -qw {name} log line || {edits[kind]}"  # one that is killed before it answers gets its task again
    redo = {"half": f"rm -f halves/{name}", "bad": "true"}.get(kind, edit)
    if kind == "half" and rng.random() < 0.3:
        redo = edits[kind]  # it never learns
    later = [{"force": f"{mark}; {redo}"}, {"say": name}]
    steps = script({"later": later}, {"sleep": rng.random()}, {"force": f"{mark}; {edit}"}, name)
    return {"name": name, "prompt": steps, "depends_on": rng.sample(earlier, min(len(earlier), rng.random() < 0.3))}


def commit_as_the_user(world, number):
    """False if the queue moved the branch first."""
    old = world.git("rev-parse", "work").strip()
    blob = world.execute("git", "hash-object", "-w", "--stdin", stdin=str(number)).stdout.strip()
    listing = world.git("ls-tree", old) + f"100644 blob {blob}\tuser{number}\n"
    tree = world.execute("git", "mktree", stdin=listing).stdout.strip()
    new = world.git("commit-tree", "-p", old, "-m", f"user{number}", tree).strip()
    return world.execute("git", "update-ref", "refs/heads/work", new, old).returncode == 0


def simulate(seed):
    rng, counts = random.Random(seed), Counter()
    with World("standin") as world:
        world.commit({"log": "start\n", "line": "items\n", "halves/none": "", "marks/none": ""})
        world.git("branch", "work")
        names = [f"t{number}" for number in range(8)]
        tasks = [random_task(rng, name, names[:at]) for at, name in enumerate(names)]
        host, users = world.serve(), []
        batch = host.call("launch_agents", tasks=tasks, defaults={"checks": [CHECK]}, branch="work")["batch_id"]
        for number in range(6):
            time.sleep(rng.random() * 1.2)
            if rng.random() < 0.5:
                users += [f"user{number}"] * commit_as_the_user(world, number)
            elif host.status(batch) == "processing":
                host.kill()
                counts["kills"] += 1
                host = world.serve()
                host.call("launch_agents", resume=batch)
        reply = host.call("wait", agent_ids=[batch], timeout_s=120)
        assert reply.get("status") in ("finished", "errored"), reply
        assert "error" not in reply, reply

        for tip in world.git("log", "--walk-reflogs", "--format=%H", "work").split():
            halves = world.execute("git", "grep", "-h", ".", tip, "--", "halves").stdout.split()
            assert len(halves) == len(set(halves)), f"the branch was at {tip}, which fails"
        landed = [row["name"] for row in reply.get("landed", ())]
        assert sorted(landed + [row["name"] for row in reply.get("not_landed", ())]) == names, reply
        assert Counter(world.git("log", "--format=%s", "main..work").split()) == Counter(landed + users)
        marks = world.git("ls-tree", "--name-only", "work:marks").split()
        assert sorted(marks) == sorted([*landed, "none"])
        words = world.git("show", "work:log", "work:line").split()
        assert len(words) == len(set(words)), words
        for row in reply.get("not_landed", ()):
            assert host.status(row["id"]) == "skipped" or f"marks/{row['name']}" in host.whole(row["id"], "diff"), row
        assert "Traceback" not in world.errors.read_text()
        counts.update(landed=len(landed), not_landed=len(names) - len(landed), user_commits=len(users))
        counts["sent_back"] = host.whole(batch, "log").count(" sent back: ")
    return counts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    totals = Counter()
    for seed in range(first, first + count):
        print(seed, end=" ", flush=True)
        totals += simulate(seed)
    print(dict(totals))
