"""A program in a real terminal."""

import itertools
import shlex
import time

from .client import eventually

_numbers = itertools.count()


class Terminal:
    def __init__(self, world, command, columns):
        socket = world.root / f"tmux{next(_numbers)}"
        self._tmux = lambda *words: world.execute("tmux", "-u", "-S", socket, *words).stdout
        self._tmux("new-session", "-d", "-x", columns, "-y", 24, shlex.join(command) + '; echo "exit $?"; sleep 600')

    def screen(self):
        return self._tmux("capture-pane", "-p")

    def shows(self, text, seconds=30):
        try:
            return eventually(lambda: text in (screen := self.screen()) and screen, seconds)
        except AssertionError:
            raise AssertionError(f"{text!r} is not on the screen:\n{self.screen()}") from None

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def type(self, line):
        self.press("-l", line)
        self.shows(line[-5:])
        time.sleep(0.5)  # or the Enter passes for part of a paste
        self.press("Enter")

    def close(self):
        self._tmux("kill-server")
