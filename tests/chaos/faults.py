"""The faults, and their random schedule. They overlap: the next does not wait for a recovery."""

import contextlib
import signal
import threading
import time
from collections import Counter

import psutil

from tests.support.mysql import is_mysql

# How often each is drawn: less if healing takes long.
PROCESS_FAULTS = {
    "kill_worker": 28,
    "kill_processor": 6,
    "lose_host": 3,
    "freeze": 24,
    "freeze_past_lease": 5,
    "terminate": 3,
    "reload": 2,
}
SERVER_FAULTS = {
    "crash_database": 4,
    "restart_database": 1,
    "kill_connections": 18,
    "cut": 44,
    "partition": 8,
    "stall": 12,
    "silence": 2,
    "lose_commit_reply": 40,
}
BROKER_FAULTS = {"kill_broker": 4}
FAULTS = PROCESS_FAULTS | SERVER_FAULTS | BROKER_FAULTS
_LOOK_AHEAD = 5


class Faults:
    """Each fault is a method that returns whether it found something to strike.

    `chance` is from 0 to 1. Its powers make most outages brief, and a few outlast the lease.
    The first host's processor is never ended, so that its memory can be watched throughout.
    """

    def __init__(self, random, kinds, count, hosts, server, broker, lease):
        self.struck = Counter()
        self._broker = broker
        self._random, self._hosts, self._server, self._lease = random, hosts, server, lease
        # Whatever is broken now, with the thread that is going to repair it.
        self._mending = {}
        # Drawn in advance, or the faults that can always strike would crowd out the rest.
        # Each kind comes at least once, so that a short run has them all.
        drawn = random.choices(list(kinds), [FAULTS[kind] for kind in kinds], k=count)
        self._to_come = random.sample([*kinds, *drawn][:count], count)

    def strike(self):
        """The first fault to come that finds something to strike now."""
        hosts = self._random.sample(self._hosts, len(self._hosts))
        chance = self._random.random()
        for kind in self._to_come[:_LOOK_AHEAD]:
            if any(getattr(self, kind)(host, chance) for host in hosts):
                self._to_come.remove(kind)
                self.struck[kind] += 1
                return

    def wait_until_mended(self):
        for thread in self._mending.values():
            thread.join()

    def kill_worker(self, host, chance):
        with contextlib.suppress(psutil.Error):
            if host.ready and (found := [c for c in host.process.descendants() if is_worker(c)]):
                found[int(chance * len(found))].kill()
                return True
        return False

    def kill_processor(self, host, chance):
        return self._end(host, signal.SIGKILL)

    def lose_host(self, host, chance):
        return self._end(host, signal.SIGKILL, for_good=True)

    def terminate(self, host, chance):
        return self._end(host, signal.SIGTERM)

    def reload(self, host, chance):
        if ready := host.ready:
            host.process.signal(signal.SIGHUP)
        return ready

    def freeze(self, host, chance):
        return host.ready and self._break(host, host.freeze, host.thaw, chance**3)

    def freeze_past_lease(self, host, chance):
        return host.ready and self._break(host, host.freeze, host.thaw, 1.5 + chance / 2)

    def crash_database(self, host, chance):
        return self._break(self._server, self._server.crash, self._server.start, chance**4)

    def restart_database(self, host, chance):
        return self._break(self._server, self._server.stop, self._server.start, 0)

    def kill_broker(self, host, chance):
        return self._break(self._broker, self._broker.kill, self._broker.start, 0)

    def kill_connections(self, host, chance):
        return not self._is_broken(self._server) and self._server.kill_connections()

    def cut(self, host, chance):
        return self._on_network(host, host.proxy.cut)

    def silence(self, host, chance):
        return self._on_network(host, host.proxy.silence)

    def lose_commit_reply(self, host, chance):
        if host.proxy.has_trap:
            return False
        # Only a transaction that changes tasks has this in it. On PostgreSQL it is a reply's tag.
        marker = b"UPDATE queue " if is_mysql(host.proxy.url) else b"UPDATE 1"
        return self._on_network(host, lambda: host.proxy.lose_commit_reply(after=marker))

    def partition(self, host, chance):
        proxy = host.proxy
        return host.ready and self._break(proxy, proxy.refuse, proxy.heal, 2 * chance**4)

    def stall(self, host, chance):
        proxy = host.proxy
        return host.ready and self._break(proxy, proxy.stall, proxy.heal, 2 * chance**4)

    def _end(self, host, how, for_good=False):
        if can := host.ready and host is not self._hosts[0]:
            host.end(how, for_good=for_good)
        return can

    def _on_network(self, host, fault):
        if can := host.ready and not any(map(self._is_broken, [host.proxy, self._server])):
            fault()
        return can

    def _break(self, thing, harm, repair, leases):
        if self._is_broken(thing):
            return False
        harm()
        self._mending[thing] = threading.Thread(
            target=lambda: (time.sleep(leases * self._lease), repair())
        )
        self._mending[thing].start()
        return True

    def _is_broken(self, thing):
        return thing in self._mending and self._mending[thing].is_alive()


def is_worker(process):
    return "queued.worker" in process.cmdline()
