import pytest

SERVICES = """
    import asyncio, ctypes, logging, os, sqlite3, sys, time
    from probes import note, pass_gate
    from queued import current_task, service

    log = logging.getLogger("shop")
    EXTRA = {"task_id": "crm-7", "token": "secret"}

    @service("talk")
    def talk(payload):
        log.debug("hidden")
        log.info("record of trial %d", current_task().number_of_trials, extra=EXTRA)
        current_task().log.bind(sku="A1").warning("own")
        print("printed")
        sys.stderr.buffer.write(b"bytes \\xff\\x00\\x1b[2J\\n")
        if current_task().number_of_trials <= payload.get("fails", 0):
            raise ValueError("out of paper")

    def wait_for_partner(how):
        if how == "crash":
            os._exit(1)
        if how == "wakes":
            return ctypes.CDLL(None).sleep(600)
        if how == "c":
            query = "WITH n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
            sqlite3.connect(":memory:").execute(query)
        time.sleep(600)

    def hang(payload):
        log.info("calling the partner")
        print("no end of line", end="")
        wait_for_partner(payload.get("how"))

    async def hang_async(payload):
        async def wait_for_partner():
            await asyncio.sleep(600)

        log.info("calling the partner")
        print("no end of line", end="")
        await wait_for_partner()

    service("hang")(hang)
    service("hang.async")(hang_async)
    service("hang.shared", shared=True)(lambda payload: hang(payload))

    @service("hang.loop", shared=True)
    async def hang_on_loop(payload):
        await hang_async(payload)

    @service("rolled_back", transactional=True, max_executions=1)
    def rolled_back():
        log.info("about to fail")
        raise ValueError("no")

    @service("flood")
    def flood(payload):
        for number in range(payload["lines"]):
            print(f"line {number:07} ".ljust(63, "."))
            if number % 5000 == 0:
                time.sleep(0.15)

    @service("own.async", shared=True)
    async def own_async(payload):
        for _ in range(3):
            log.info("%d", payload["n"])
            await asyncio.sleep(0.01)

    @service("own.thread", shared=True)
    def own_thread(payload):
        for _ in range(3):
            print(payload["n"])
            time.sleep(0.01)

    @service("gated")
    def gated():
        print("before")
        pass_gate()
        print("after")

    @service("bulk", chunk=10)
    def bulk(payloads: list[dict]):
        print(len(payloads))
"""


def set_up(project):
    project.add_services(SERVICES)
    command = {"command": ["sh", "-c", "echo out; echo err >&2"]}
    project.configure(defaults={"backoff": 0}, services={"command": command})
    return project


@pytest.fixture
def project(project):
    return set_up(project)


@pytest.fixture(scope="module")
def running(module_project):
    set_up(module_project).start()
    return module_project
