"""What the tests of queued.php share."""

import json
import subprocess

from sqlalchemy import make_url

from tests.support.programs import require_program
from tests.support.project import REPOSITORY

LIBRARY = REPOSITORY / "queued" / "php" / "queued.php"


def dsn(database_url):
    """On MySQL it names no charset, which an application's own connection may not either."""
    url = make_url(database_url)
    if url.get_backend_name() == "sqlite":
        return f"sqlite:{url.database}"
    driver = "pgsql" if url.get_backend_name() == "postgresql" else "mysql"
    password = f";password={url.password}" if url.password else ""
    address = f"host={url.host};port={url.port};dbname={url.database}"
    return f"{driver}:{address};user={url.username}{password}"


def php_arguments(code):
    return [
        require_program("php"),
        "-d",
        "error_reporting=-1",
        "-r",
        f"require '{LIBRARY}'; {code}",
    ]


def run_producer(project, code, arguments=""):
    """Run PHP code that has `$pdo` and `$queue`, and return the value of its `$said`."""
    project.invoke("db", "upgrade")
    start = f"$pdo = new PDO('{dsn(project.database_url)}');"
    start += f"$queue = new Queued\\Queue($pdo, {arguments});"
    script = php_arguments(f"{start} {code} echo json_encode($said);")
    done = subprocess.run(script, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return json.loads(done.stdout)
