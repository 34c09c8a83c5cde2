"""queued as a producer. Its tasks are run by the real command line, not from here."""

from benchmarks.drivers.driver import Driver, main
from queued import Queue


class Queued(Driver):
    async def connect(self) -> None:
        self.queue = Queue(self.url)

    async def close(self) -> None:
        self.queue.close()

    async def install(self) -> None:
        self.queue.list()  # any first use creates the tables

    async def add(self, number: int) -> None:
        self.queue.add("bench.task", {"n": number}, run_category=self.category(number))

    async def add_many(self, numbers: range) -> None:
        self.queue.add_many(
            {"model": "bench.task", "payload": {"n": n}, "run_category": self.category(n)}
            for n in numbers
        )


if __name__ == "__main__":
    main(Queued)
