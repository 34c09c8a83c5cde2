"""Real background processes whose output is kept, and which can always be ended."""

import contextlib
import json
import signal
import subprocess

import psutil

from tests.support.waiting import wait_until


def is_alive(pid):
    try:
        # Containers often have no init to reap orphans.
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def json_lines(text):
    """The JSON objects among the whole lines of `text`."""
    found = []
    for line in text.split("\n")[:-1]:
        if line.startswith("{"):
            with contextlib.suppress(ValueError):
                found.append(json.loads(line))
    return found


class Process:
    """A command in its own session, writing to `<output>.out` and `<output>.err`."""

    def __init__(self, command, output, **popen):
        self._stdout = output.with_suffix(".out")
        self._stderr = output.with_suffix(".err")
        self._seen = set()
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self.popen = subprocess.Popen(command, start_new_session=True, **(streams | popen))
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def logs(self, event=None, **fields):
        """The JSON log lines so far that have this event and these values."""
        wanted = fields if event is None else {"event": event, **fields}
        return [line for line in json_lines(self.stderr) if wanted.items() <= line.items()]

    def wait_for_log(self, event=None, **fields):
        """The first matching log line. Fails as soon as the process ends without one."""

        def logged():
            running = self.running
            lines = self.logs(event, **fields)
            assert lines or running, f"ended without logging {event or fields}:\n{self.stderr}"
            return lines

        return wait_until(logged, f"the log line {event or fields}")[0]

    def descendants(self):
        """What it has started and is still there, as `psutil.Process` objects."""
        found = []
        if self.running:
            with contextlib.suppress(psutil.NoSuchProcess):
                found = psutil.Process(self.pid).children(recursive=True)
        self._seen.update(found)
        return found

    def signal(self, number):
        """Signal this process alone."""
        self.descendants()  # once orphaned, they could no longer be found
        self.popen.send_signal(number)

    def wait(self, timeout=60):
        """Its exit code."""
        return self.popen.wait(timeout)

    def stop(self):
        """Send SIGTERM and return the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        """`kill -9` this process alone."""
        self.signal(signal.SIGKILL)
        self.wait()

    def close(self):
        """Kill it and everything it is known to have started."""
        self.kill()
        for process in self._seen:
            # Once psutil has seen a process gone, `kill` no longer checks who has its id now.
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running():
                    process.kill()
