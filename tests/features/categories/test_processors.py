"""What a task waits for when the trouble is with the processors."""

PROCESSORS = 0
SETTINGS = {"processor": {"workers": 1}}


def test_no_processor_then_no_free_worker_then_a_dead_processor(project, queue, cause):
    running, behind = queue.add_many([{"model": "block", "run_category": "import:1"}] * 2)
    assert cause(running) == cause(behind) == ("no_processor", None)

    processor = project.start("--name", "importer", "--category", "import:*")
    project.wait_for_start(running)
    first, second = queue.add_many([{"model": "echo", "run_category": "import:2"}] * 2)
    unserved = queue.add("echo", run_category="mail")
    assert cause(unserved) == ("no_processor", None)
    assert (cause(first), cause(second)) == (("worker", None), ("behind", first))
    assert [(p.name, p.pid, p.alive) for p in queue.processors()] == [
        ("importer", processor.pid, True)
    ]

    processor.kill()
    project.sql("UPDATE queue_processors SET expires = '2020-01-01'")
    assert cause(running) == ("dead_processor", None)
    assert '"importer" has gone silent' in queue.status().notes[0]
