"""Standard-library logging from a service comes out in the processor's format."""

import pytest

from tests.support.processes import json_lines

pytestmark = pytest.mark.any_database

SERVICES = """
    import logging
    import threading
    import warnings

    from queued import service

    logger = logging.getLogger("shop")
    logger.info("imported")

    @service("talk")
    def talk(payload):
        logger.debug("whisper")
        logger.info("order %s", 7, extra={"carrier": "post", "id": "theirs"})
        logger.warning("two\\nlines")
        warnings.warn("old carrier")
        try:
            1 / 0
        except ZeroDivisionError:
            logger.exception("recovered")
        thread = threading.Thread(target=logger.info, args=["from a thread"])
        thread.start()
        thread.join()
"""


@pytest.fixture(scope="module")
def processor(module_project):
    module_project.add_services(SERVICES)
    module_project.queue.add("talk", run_category="order:7")
    return module_project.drain()


def test_a_record_names_its_task_and_logger_and_keeps_its_extras(processor):
    [line] = processor.logs("order 7")

    task = {"id": 1, "model": "talk", "category": "order:7", "trial": 1}
    assert line.items() >= (task | {"logger": "shop", "level": "info", "carrier": "post"}).items()


def test_every_line_is_json(processor):
    assert len(json_lines(processor.stderr)) == len(processor.stderr.splitlines())
    assert processor.logs("two\nlines", level="warning")
    assert "ZeroDivisionError" in processor.logs("recovered")[0]["exception"]
    assert any("old carrier" in line["event"] for line in processor.logs(id=1))


def test_a_thread_belongs_to_the_task_and_an_import_to_none(processor):
    assert processor.logs("from a thread", id=1)
    assert "id" not in processor.logs("imported")[0]


def test_debug_records_are_left_out(processor):
    assert not processor.logs("whisper")


def drain_with(project, set_up):
    project.add_services(f"""
        import logging, sys

        from queued import current_task, service

        {set_up}

        @service("talk")
        def talk(payload):
            logging.getLogger("shop").debug("whisper")
            logging.info("speak")
            current_task().log.debug("own whisper")
    """)
    project.queue.add("talk")
    return project.drain()


def test_a_log_file_gets_its_records_beside_the_processors_log(project):
    processor = drain_with(project, "logging.basicConfig(filename='app.log', level=logging.DEBUG)")

    assert (project.path / "app.log").read_text() == "DEBUG:shop:whisper\nINFO:root:speak\n"
    assert processor.logs("speak", id=1)
    assert not processor.logs("whisper")


def test_a_level_alone_keeps_the_processors_format(project):
    processor = drain_with(project, "logging.basicConfig(level='DEBUG')")

    assert processor.logs("whisper", id=1, level="debug")
    assert processor.logs("own whisper", id=1, level="debug")


def test_one_logger_can_ask_for_debug_records(project):
    processor = drain_with(project, "logging.getLogger('shop').setLevel(logging.DEBUG)")

    assert processor.logs("whisper", id=1)
    assert not processor.logs("own whisper")


def test_a_format_of_the_applications_replaces_the_processors(project):
    processor = drain_with(project, "logging.basicConfig(format='app: %(message)s')")

    assert [line for line in processor.stderr.splitlines() if "speak" in line] == ["app: speak"]
