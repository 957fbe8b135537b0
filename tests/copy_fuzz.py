"""A random dirty checkout, random git commands and edits in a copy of it, and then a merge.

Every line of the user's is unique, and the agent only ever deletes a line or a file by name. So after the merge each
line that it did not name must still be there. Run it for longer with: scripts/sealed python copy_fuzz.py SEED COUNT
"""

import random
import shutil
import sys
from collections import Counter

from lab.copies import contents, git_files
from lab.model import script
from lab.world import World

TRACKED = ("a.txt", "b.txt", "src/c.txt", "src/deep/d.txt", "crlf.txt", "book.nb")
UNTRACKED = ("notes.md", "src/draft.txt", "ideas/e.txt")
IGNORED = ("local.cfg", "node_modules/m.js", "build/out")
GIT_COMMANDS = (
    *("stash", "stash -u", "stash -a", "stash --keep-index", "stash pop", "stash pop", "stash apply", "stash drop"),
    *("checkout main", "checkout -f main", "checkout other", "checkout -f other", "checkout -", "checkout -B mine"),
    *("checkout -B fix main", "checkout --detach HEAD~1", "checkout .", "restore --staged --worktree ."),
    *("reset", "reset --hard", "reset --hard HEAD~1", "reset --soft HEAD~1", "reset HEAD~1", "reset --hard other"),
    *("clean -fd", "clean -fdx", "add -A", "add -A", "commit -m work", "commit -am work", "commit --amend --no-edit"),
    *("status", "gc --prune=now", "branch -D other", "tag -f mark", "config user.name Agent"),
)
FILE_COMMANDS = ("checkout -- {}", "restore {}", "stash push {}", "add {}", "rm --cached {}", "checkout HEAD {}")


class Case:
    def __init__(self, world, seed):
        self.world = world
        self.random = random.Random(seed)
        self.lines = 0
        self.named = set()  # the lines and files that the agent set out to delete
        self.last_edit = None

    def line(self, author, name):
        self.lines += 1
        kind = "output" if name.endswith(".nb") and author == "user" and self.random.random() < 0.3 else author
        return f"{kind}-{self.lines}-" + ("\r\n" if name == "crlf.txt" else "\n")

    def user_edits(self, names, chance):
        for name in (name for name in names if self.random.random() < chance):
            lines = self.world.read(name).splitlines(keepends=True) if self.world.has(name) else []
            lines = lines or [self.line("user", name) for _ in range(12)]
            at = self.random.randrange(len(lines))
            lines[at : at + self.random.choice((0, 1))] = [self.line("user", name)] * self.random.choice((0, 1, 1))
            self.world.write(name, "".join(lines))

    def make_checkout(self):
        world = self.world
        self.user_edits(TRACKED, 1)
        world.commit({".gitignore": "\n".join(IGNORED), ".gitattributes": "* text=auto\n*.nb filter=strip\n"})
        for start in (None, ("other", "main"), ("feature", "main")):
            if start:
                world.git("checkout", "-qfb", *start)
            self.user_edits(TRACKED, 0.4)
            world.commit({f"from-{self.lines}.txt": self.line("user", "")})
        self.user_edits(TRACKED, 0.3)
        world.git("stash", "-q")
        self.user_edits((*TRACKED, "staged.txt"), 0.3)
        world.git("add", "-A")
        self.user_edits((*TRACKED, *UNTRACKED, *IGNORED), 0.5)
        if self.random.random() < 0.2:
            (world.project / self.random.choice(TRACKED)).unlink()

    def agent_step(self):
        name, roll = self.random.choice((*TRACKED, *UNTRACKED, "staged.txt", "new.txt")), self.random.random()
        if roll < 0.45:
            line = "git " + self.random.choice(GIT_COMMANDS)
        elif roll < 0.6:
            line = "git " + self.random.choice(FILE_COMMANDS).format(name)
            self.named.update([name] if line.startswith("git rm") else [])
        elif roll < 0.65:
            line = f"echo {name} >> .gitignore"
        elif roll < 0.7:
            self.named.add(name)
            return {"sh": f"rm -f {name}"}
        elif roll < 0.8 and self.world.has(name):
            doomed = self.random.choice(self.world.read(name).split())
            self.named.add(doomed)
            line = f"sed -i /^{doomed}/d {name}"
        else:
            line = f"sed -i '{self.random.randint(1, 11)}a {self.line('agent', '').strip()}' {name}"
        return {self.random.choice(("sh", "force")): line}  # some of it happens inside programs, unseen by the gate

    def play(self, host):
        """Returns how the merge went."""
        world = self.world
        self.make_checkout()
        steps = [self.agent_step() for _ in range(self.random.randint(1, 9))] + [{"sh": "echo done > last.txt"}]
        repository = git_files(world.project)
        end = host.run(script(*steps, "done"), isolation="worktree", allow=["Bash"], repairs=0)
        assert end["status"] == "finished", (steps, end)
        self.user_edits(TRACKED, 0.1)
        before = contents(world.project)
        reply = host.call("merge_agent", agent_id=end["id"])
        after = contents(world.project)
        assert git_files(world.project) == repository, steps
        if "conflicts" in reply:
            assert after == before, steps
            host.call("merge_agent", agent_id=end["id"], discard=True)
            return "conflict"
        assert world.read("last.txt") == "done\n", steps
        for path, (old, _) in before.items():
            if str(path) not in self.named:
                kept = [line for line in old.splitlines(keepends=True) if line.strip().decode() not in self.named]
                now = after.get(path, (b"",))[0].splitlines(keepends=True)
                assert path.name == ".gitignore" or [line for line in now if line in kept] == kept, (path, steps)
        assert "undone" in host.call("merge_agent", agent_id=end["id"], undo=True), steps
        assert contents(world.project) == before, steps
        return "merged"


def run(world, seeds):
    world.configure(escalation="off")
    world.git("config", "--global", "filter.strip.clean", "grep -v ^output")
    outcomes = Counter()
    for seed in seeds:
        shutil.rmtree(world.project)
        world.project.mkdir()
        host = world.serve()
        try:
            outcomes[Case(world, seed).play(host)] += 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        finally:
            host.close()
    return outcomes


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with World("standin") as lab:
        print(dict(run(lab, range(first, first + count))))
