"""What a scenario is handed: the options, scratch databases, and a way to compare contenders."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.harness.contest import Contender, Median, Standings, interleave
from benchmarks.harness.databases import Database, MySQLDatabase, PostgresDatabase, SQLiteDatabase
from tests.support.mysql import MariaDB, MySQL
from tests.support.postgres import Postgres


@dataclass
class Bench:
    runs: int
    scale: float
    peers: Collection[str]  # the names of those to run
    peer_medians: dict[str, Median]  # by label: the last saved, until they are measured again
    scratch: Path
    server: Callable[[], Postgres]  # starts it on first use
    mysql_server: Callable[[type[MariaDB | MySQL]], MariaDB | MySQL]  # likewise
    against: Sequence[Path] = ()  # the checkouts that take the release's place
    rows: Collection[str] = ()  # those to measure, if not all
    failures: list[str] = field(default_factory=list)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def includes(self, row: str) -> bool:
        return not self.rows or row in self.rows

    def size(self, full: int) -> int:
        return max(1, round(full * self.scale))

    def seconds(self, full: float) -> float:
        return max(1, full * self.scale)

    def postgres(self) -> Database:
        """An empty database that lasts as long as the scenario."""
        return self.cleanup.enter_context(PostgresDatabase(self.scratch, self.server()))

    def mariadb(self) -> MySQLDatabase:
        return self.cleanup.enter_context(MySQLDatabase(self.scratch, self.mysql_server(MariaDB)))

    def mysql(self) -> MySQLDatabase:
        return self.cleanup.enter_context(MySQLDatabase(self.scratch, self.mysql_server(MySQL)))

    def sqlite(self) -> Database:
        return self.cleanup.enter_context(SQLiteDatabase(self.scratch))

    def compare(self, *contenders: Contender) -> Standings:
        """Run them in turns. A peer that is left out stands on its saved figures, if it has any."""
        present = [c for c in contenders if c.peer is None or c.peer in self.peers]
        medians = interleave(present, self.runs, self.failures)
        self.peer_medians |= {median.label: median for median in medians if median.peer}
        saved = [self.peer_medians.get(c.label) for c in contenders if c not in present]
        return Standings(medians + [replace(median, earlier=True) for median in saved if median])
