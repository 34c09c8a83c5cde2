"""A project's own tests (site/shop/tests.py) pass, and leave its development database alone."""

import pytest
import sqlalchemy


def assert_untouched(project):
    assert not (project.path.parent / "queue.db").exists()
    assert not (project.path / ".queued").exists()
    assert sqlalchemy.inspect(project.engine).get_table_names() == []


@pytest.mark.every_database
def test_djangos_runner(site):
    assert "Ran 27 tests" in site.manage("test", "--noinput")

    assert_untouched(site.project)


@pytest.mark.parametrize("site", ["6"], indirect=True)
def test_django_6_in_parallel_with_the_task_backend(site):
    output = site.manage("test", "shop.tests", "shop.backend_tests", "--noinput", "--parallel=2")

    assert "Ran 44 tests" in output
    assert_untouched(site.project)


@pytest.mark.sqlite_only
def test_a_test_database_in_a_file_is_copied_whole_for_parallel_runs(site):
    site.override(default_database={"TEST": {"NAME": "test.sqlite3"}})

    assert "Ran 27 tests" in site.manage("test", "--noinput", "--parallel=2")

    assert_untouched(site.project)


@pytest.mark.without_mariadb
@pytest.mark.every_database
def test_pytest_django(site, database):
    site.project.write(
        "shop/test_functions.py",
        """
        import pytest

        from queued.django import queue
        from queued.testing import drain

        def test_an_unmarked_test_is_refused():
            with pytest.raises(RuntimeError, match="not allowed"):
                queue.add("count")

        @pytest.mark.parametrize("repeat", [1, 2])
        def test_each_starts_with_an_empty_queue(repeat, db):
            queue.add("create", {"item": "a"})
            assert [task.result for task in drain(queue)] == ["a"]
            assert queue.count() == 1

        @pytest.mark.django_db(transaction=True)
        @pytest.mark.parametrize("repeat", [1, 2])
        def test_with_commits(repeat):
            queue.add("create", {"item": "a"})
            assert (len(drain(queue)), queue.count()) == (1, 1)
        """,
    )
    flags = ["--no-migrations"] if database == "sqlite" else ["-n2"]

    output = site.run("-m", "pytest", "--ds=mysite.settings", "shop/test_functions.py", *flags)

    assert "5 passed" in output
    assert_untouched(site.project)
