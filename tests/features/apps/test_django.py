"""docs/django.md from a fresh project on, and examples/django."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.manual import blocks, run_console
from tests.support.programs import require_program
from tests.support.project import REPOSITORY
from tests.support.waiting import wait_until


def follow(project, heading, scripts=None):
    """Run a section's commands, and append its code to the files that it names."""
    for block in blocks("django.md", heading):
        if block.file:
            with (project.path / block.file).open("a") as file:
                file.write(block.text)
        elif scripts:
            text = block.text.replace("$ python", f"$ {scripts}/python")
            text = text.replace("$ django-admin", f"$ {scripts}/django-admin")
            run_console(project, block._replace(text=text))
        else:
            run_console(project, block)


@pytest.mark.any_database
def test_a_fresh_project_runs_its_first_task(project):
    project.config_file.unlink()

    follow(project, "A first task")

    assert len([block for block in blocks("django.md", "A first task") if block.file]) <= 3


@pytest.mark.any_database
def test_a_fresh_project_on_django_6_runs_one_of_djangos_tasks(project):
    scripts = REPOSITORY / ".venv/django6/bin"
    require_program(str(scripts / "python"))
    project.config_file.unlink()

    follow(project, "A first task", scripts)
    follow(project, "Django's tasks", scripts)


@pytest.mark.every_database
def test_orders_get_labels_and_a_refused_one_leaves_no_task(example, serve):
    project = example("django")
    project.config_file.unlink()
    with (project.path / "mysite/settings.py").open("a") as settings:
        # No poll comes within a test, so only a commit's wake-up can start a task.
        settings.write('QUEUED["processor"] = {"workers": 1, "poll_interval": "1h"}\n')
        if "DATABASE_URL" in project.env:
            settings.write("import dj_database_url\n")
            settings.write('DATABASES = {"default": dj_database_url.config()}\n')
            settings.write('DATABASES["default"]["TEST"] = {"NAME": "queued_example_test"}\n')
    run_console(project, blocks("django.md", "Run the example", "console")[0])
    site = serve("gunicorn", "--preload", "--workers=2", "--bind=fd://{fd}", "mysite.wsgi")
    processor = project.spawn("manage.py", "queue", "processor", program=require_program("python"))
    processor.wait_for_log("processor started")

    def order(number):
        return site.post("/orders", data={"item": "kettle" if number else "anvil"})

    with ThreadPoolExecutor(4) as customers:
        refused, *accepted = customers.map(order, range(12))

    assert [refused.status_code, *{response.status_code for response in accepted}] == [409, 202]
    for placed in [response.json() for response in accepted]:
        wait_until(lambda id=placed["task"]: processor.logs("task complete", id=id), "the label")
        assert site.get(f"/orders/{placed['order']}").json()["label"].endswith(".pdf")
        assert processor.logs("printing a label for kettle", id=placed["task"])
    assert len(processor.logs("task complete")) == 11
    assert site.get("/queue/").headers["location"] == "/admin/login/?next=/queue/"
