"""A seeded simulation of the pure claim rules. It keeps its own account of who holds what."""

import random

import pytest

import subagent_mcp as product
from subagent_mcp import Claim, Limits, Standing

ROOTS, SERVERS = ("/a", "/b"), ("s1", "s2", "s3")
LIMITS = Limits(slots=8, per_server=4, writers=6)


class Simulation:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.claims = {}  # what the ledger would hold
        self.queue = []
        self.holders = {}  # file: who declared or wrote it
        self.exclusive = {}  # root: who has the whole checkout
        self.clock = 0
        self.admitted = 0

    def running(self):
        return [claim for claim in self.claims.values() if claim.standing is Standing.RUNNING]

    def some_files(self, root):
        return tuple(f"{root}/f{n}" for n in self.rng.sample(range(8), self.rng.randint(1, 2)))

    def own(self, claim, files):
        assert self.exclusive.get(claim.root, claim.holder) == claim.holder, "a write in a checkout that another holds"
        for file in files:
            assert self.holders.setdefault(file, claim.holder) == claim.holder, "a file with two holders"

    def launch(self):
        root, kind = self.rng.choice(ROOTS), self.rng.choices(["reader", "files", "folder", "whole"], [2, 4, 4, 1])[0]
        want = Claim(f"a{self.clock}", "", root, self.rng.choice(SERVERS), since=self.clock, writer=kind != "reader")
        self.queue.append(want._replace(files=self.some_files(root) if kind == "files" else (), whole=kind == "whole"))

    def admit(self):
        for want in list(self.queue):
            if product.admission_obstacle(want, list(self.claims.values()), LIMITS):
                if want.whole:
                    self.claims[want.holder] = want._replace(standing=Standing.WAITING)
                continue
            self.queue.remove(want)
            if want.writer:
                overtaken = [w for w in self.queue if w.whole and w.root == want.root and w.since < want.since]
                assert not overtaken, "a writer passed a barrier, which could starve it"
                self.own(want, want.files)
            if want.whole:
                assert not any(c.writer and c.root == want.root for c in self.running()), "whole, beside a writer"
                self.exclusive[want.root] = want.holder
            self.claims[want.holder] = want
            self.admitted += 1

    def write(self, rewrite=False):
        writers = [claim for claim in self.running() if claim.writer]
        if not writers:
            return
        claim = self.rng.choice(writers)
        files = () if rewrite else self.some_files(claim.root)
        if product.write_obstacle(claim, files, self.claims.values(), rewrite=rewrite):
            return
        self.own(claim, files)
        if rewrite:
            assert all(who == claim.holder for file, who in self.holders.items() if file.startswith(claim.root))
            self.exclusive[claim.root] = claim.holder
        elif not claim.rewriting:
            self.exclusive.pop(claim.root, None)
        self.claims[claim.holder] = product.after_write(claim, files, rewrite=rewrite)

    def host_write(self):
        root = self.rng.choice(ROOTS)
        claim = Claim(f"h{self.clock}", "", root, standing=Standing.PASSING, files=self.some_files(root)[:1])
        if not product.write_obstacle(claim, claim.files, self.claims.values(), rewrite=False):
            self.own(claim, claim.files)
            self.claims[claim.holder] = claim

    def release(self, holder):
        self.claims.pop(holder, None)
        self.queue = [want for want in self.queue if want.holder != holder]
        self.holders = {file: who for file, who in self.holders.items() if who != holder}
        self.exclusive = {root: who for root, who in self.exclusive.items() if who != holder}

    def finish(self):
        if active := [claim for claim in self.claims.values() if claim.standing is not Standing.WAITING]:
            self.release(self.rng.choice(active).holder)

    def cancel(self):
        if self.queue:
            self.release(self.rng.choice(self.queue).holder)

    def crash(self):
        server = self.rng.choice(SERVERS)
        for claim in [claim for claim in (*self.claims.values(), *self.queue) if claim.server == server]:
            self.release(claim.holder)

    def check(self):
        running = self.running()
        assert len(running) <= LIMITS.slots
        assert sum(claim.writer for claim in running) <= LIMITS.writers
        assert all(sum(claim.server == server for claim in running) <= LIMITS.per_server for server in SERVERS)
        assert not self.queue or any(c.standing is not Standing.WAITING for c in self.claims.values()), "deadlock"

    def run(self, steps):
        moves = [
            self.launch,
            self.write,
            lambda: self.write(True),
            self.host_write,
            self.finish,
            self.cancel,
            self.crash,
        ]
        for self.clock in range(steps):
            self.rng.choices(moves, [26, 30, 5, 5, 30, 3, 1])[0]()
            self.admit()
            self.check()
        for _ in range(len(self.claims) + len(self.queue)):  # with no more launches, each end must bring progress
            self.finish()
            self.admit()
            self.check()
        assert not (self.claims)
        assert not (self.queue)
        assert not (self.holders)
        assert not (self.exclusive)


def test_100000_random_steps_hold():
    simulation = Simulation(seed=1)
    simulation.run(100_000)
    assert simulation.admitted > 15_000


@pytest.mark.parametrize(
    ("name", "broken", "complaint"),
    [
        ("is_within", lambda path, folder: False, "two holders"),
        ("after_write", lambda claim, paths, rewrite: claim._replace(files=(*claim.files, *paths)), "another holds"),
        (
            "strangers",
            lambda c, claims: [o for o in claims if o.writer and o != c and o.standing != "barrier"],
            "barrier",
        ),
    ],
)
def test_the_simulation_catches_a_broken_rule(monkeypatch, name, broken, complaint):
    monkeypatch.setattr(product, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        Simulation(seed=1).run(20_000)
