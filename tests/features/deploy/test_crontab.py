import subprocess

import pytest

pytestmark = pytest.mark.any_database


@pytest.fixture
def tick(deployed, tmp_path):
    """Runs the crontab's line as cron would: with sh, at home, in a bare environment."""
    [line] = [line for line in deployed("crontab").splitlines() if line and line[0] != "#"]
    command = line.split(maxsplit=5)[5].partition("%")[0]

    def run():
        done = subprocess.run(
            ["/bin/sh", "-c", command],
            cwd=tmp_path,
            env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "SHELL": "/bin/sh"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.returncode, done.stdout + done.stderr

    return run


def test_the_line_yields_to_a_running_processor_and_never_sends_idle_mail(project, queue, tick):
    project.configure(processor={"workers": 1})
    running = queue.add("block", run_category="slow")
    holder = project.start()
    project.wait_for_start(running)
    waiting = queue.add("echo", run_category="slow")

    assert tick() == (0, "")
    assert project.starts() == [running]

    holder.kill()
    project.open_gate()

    code, mail = tick()
    assert (code, "task complete" in mail) == (0, False)
    assert queue.get(waiting).status == "Complete"
