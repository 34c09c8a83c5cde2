"""One simulated host: a processor, its way to the database, and a supervisor."""

import signal
import sys

from tests.support.project import QUEUE


class Host:
    def __init__(self, project, name, proxy, sabotage):
        self.name, self.proxy = name, proxy
        # Every process that it has run, and those that were told to end, with the signal.
        self.processes = []
        self.ended = {}
        self.frozen = False
        self._project, self._sabotage = project, sabotage
        self._machine = 1
        self._ready = False
        self.start()

    @property
    def process(self):
        return self.processes[-1]

    @property
    def ready(self):
        """Whether its processor has started and is neither stopping nor frozen."""
        self._ready = self._ready or "processor started" in self.process.stderr
        is_ending = self.process in self.ended or not self.process.running
        return self._ready and not is_ending and not self.frozen

    def start(self):
        command = [QUEUE]
        if self._sabotage:
            command = [sys.executable, "-m", "tests.chaos.sabotage", self._sabotage]
        command += ["--database-url", self.proxy.url if self.proxy else self._project.database_url]
        command += ["processor", "--wait-for-lock", "--name", f"{self.name}-{self._machine}"]
        self.processes.append(self._project.spawn(*command[1:], program=command[0]))
        self._ready = False

    def supervise(self):
        if not self.process.running:
            is_expected = self.process in self.ended
            assert is_expected, f"a processor ended by itself:\n{self.process.stderr[-3000:]}"
            self.start()

    def end(self, how, *, for_good=False):
        """`for_good`: its successor has another lock, and so must wait for the lease."""
        self.ended[self.process] = how
        self._machine += for_good
        self.process.signal(how)

    def freeze(self):
        self.frozen = True
        self.process.signal(signal.SIGSTOP)

    def thaw(self):
        self.process.signal(signal.SIGCONT)
        self.frozen = False
