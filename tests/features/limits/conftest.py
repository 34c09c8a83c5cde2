import pytest

SERVICES = """
    import asyncio

    from probes import FOLDER, note
    from queued import Snooze, current_task, service

    @service("shared_block", shared=True)
    async def shared_block(payload):
        note("start")
        while not (FOLDER / f"{payload['gate']}.open").exists():
            await asyncio.sleep(0.01)
        note("end")

    @service("sleeper")
    def sleeper(payload):
        current_task().sleep("rest", "1h")

    @service("awaits")
    def awaits(payload):
        current_task().wait_for(payload["signal"])

    def told_to_wait(payload):
        "Snooze at the first start."
        note("start")
        marker = FOLDER / f"{current_task().id}.snoozed"
        if not marker.exists():
            marker.touch()
            raise Snooze(payload["seconds"], limit=payload.get("limit", True))

    service("refused")(told_to_wait)

    @service("shared_refused", shared=True)
    def shared_refused(payload):
        told_to_wait(payload)
"""


@pytest.fixture
def project(project):
    project.add_services(SERVICES)
    project.configure(processor={"lease": "${LEASE:-1h}"}, defaults={"backoff": "1h"})
    return project
