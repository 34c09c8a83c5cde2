import pytest
from jinja2 import FileSystemBytecodeCache

from tests.support.dashboard import Visitor, open_app


@pytest.fixture(scope="session")
def make_app(tmp_path_factory):
    """`open_app`, but the templates are compiled once for all tests."""
    compiled = FileSystemBytecodeCache(tmp_path_factory.mktemp("templates"))

    def make(queue, **options):
        app = open_app(queue, **options)
        app.jinja_env.bytecode_cache = compiled
        return app

    return make


@pytest.fixture
def visitor(make_app, queue):
    return Visitor(make_app(queue))
