"""Huey on SQLite or MariaDB. It has no order, deletes a task first, and records no outcome."""

from huey import SqliteHuey
from huey.contrib.sql_huey import SqlHuey

from benchmarks.drivers.driver import Driver, main
from benchmarks.handler import handle


class Huey(Driver):
    async def connect(self) -> None:
        if self.url.startswith("mysql"):
            self.app = SqlHuey(database=self.url)
        else:
            self.app = SqliteHuey(filename=self.url.removeprefix("sqlite:///"), fsync=True)
        self.task = self.app.task()(handle)

    async def close(self) -> None:
        self.app.storage.close()

    async def add(self, number: int) -> None:
        self.task(number)

    async def add_many(self, numbers: range) -> None:
        self.task.map(numbers)

    async def work(self) -> None:
        self.app.create_consumer(workers=self.concurrency or 1).run()


if __name__ == "__main__":
    main(Huey)
