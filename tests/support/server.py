"""What the throwaway database servers have in common."""

import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self


class DatabaseServer(ABC):
    """Stops, crashes, restarts and deletes a server that has a process and a folder of its own."""

    # The signals on which it shuts down cleanly, and on which it ends at once.
    stop_signal: signal.Signals
    crash_signal: signal.Signals

    folder: Path
    process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def start(self) -> None:
        """Start, on the same port and data as before, and wait until connections are accepted."""

    def stop(self) -> None:
        """Shut down cleanly, disconnecting the clients."""
        self._end(self.stop_signal)

    def crash(self) -> None:
        """End at once: the next start has to recover from the log."""
        self._end(self.crash_signal)

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        """End the server and delete its files."""
        self.crash()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _end(self, how: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(how)
            self.process.wait(timeout=120)
            self.process = None
