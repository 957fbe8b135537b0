"""Runs inside a server, and makes one fault at one point of a run. A point is an await or a write.

The test puts {"kind": KIND, "point": N} in the file that LAB_FAULT_FILE names before each launch. The server answers
in the same file with the place of the fault, or with no place if the run had fewer points.
"""

import errno
import json
import os
import signal
import sys
from pathlib import Path

import subagent_mcp as product

ORDER = Path(os.environ["LAB_FAULT_FILE"])
FULL = ORDER.with_suffix(".full")  # the disk is full for as long as this exists
STATE = os.environ["HOME"] + "/.subagent-mcp"
RUN_FIBERS = ("_perform", "_close", "_reply", "look_after")


class Injector:
    def __init__(self):
        self.run = None
        self.kind = ""
        self.points_left = -1

    def arm(self, run):
        order = json.loads(ORDER.read_text())
        self.run, self.kind, self.points_left = run, order.get("kind"), order.get("point", -1)
        ORDER.write_text("{}")

    def at_point(self, place):
        """Returns the error that is to be raised here, if any."""
        self.points_left -= 1
        if self.points_left != -1 or self.run is None or self.run.released.done:
            return None
        ORDER.write_text(json.dumps({"place": place}))
        if self.kind == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.kind == "kill":
            self.run.abort(product.Failure("stopped", "it was killed"))
        elif self.kind == "full":
            FULL.touch()
        else:
            return OSError(errno.EIO, "Input/output error")
        return None


injector = Injector()


def with_faults(function, *, needs_room):
    def write(path, *more, **options):
        place = f"{function.__name__} in {sys._getframe(1).f_code.co_name}"
        if str(path).startswith((STATE, os.environ["SUBAGENT_SLOT_DIR"])):
            if error := injector.at_point(place):
                raise error
            if needs_room and FULL.exists() and str(path).startswith(STATE) and not str(path).endswith("lock"):
                raise OSError(errno.ENOSPC, "No space left on device", path)
        return function(path, *more, **options)

    return write


def innermost(work):
    while getattr(work.cr_await, "cr_frame", None):
        work = work.cr_await
    return f"{work.cr_code.co_name}:{work.cr_frame.f_lineno}"


def step(fiber, number, original=product.Fiber._step):
    is_resuming = number and number == fiber._steps and not fiber.done and not fiber._interruption
    if is_resuming and fiber._work.cr_code.co_name in RUN_FIBERS:
        fiber._interruption = injector.at_point("await in " + innermost(fiber._work)) or fiber._interruption
    original(fiber, number)


def start(owner, run, original=product.Owner.start):
    original(owner, run)
    injector.arm(run)


product.Fiber._step = step
product.Owner.start = start
product.open_private = with_faults(product.open_private, needs_room=True)
os.mkdir = with_faults(os.mkdir, needs_room=True)
for name in ("replace", "rename", "unlink"):
    setattr(os, name, with_faults(getattr(os, name), needs_room=False))
