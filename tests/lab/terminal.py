"""A person at a terminal of a node."""

import contextlib
import os

from lab.waiting import until


class Terminal:
    """An interactive bash, with job control."""

    def __init__(self, node):
        self._keyboard, screen = os.openpty()
        os.set_blocking(self._keyboard, False)
        self._shown = ""
        self._shell = node.start("PS1='$ ' exec bash --norc -i", terminal=screen)
        os.close(screen)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, text):
        """Returns what was shown before it."""

        def shown():
            with contextlib.suppress(OSError):
                self._shown += os.read(self._keyboard, 1 << 16).decode(errors="replace")
            return text in self._shown

        until(shown, f"the terminal to show {text!r}")
        before, _, self._shown = self._shown.partition(text)
        return before

    def hang_up(self):
        if self._keyboard is not None:
            os.close(self._keyboard)
            self._keyboard = None
