"""A pre-forking server makes its Queue, perhaps uses it, and then forks."""

import sys

SERVER = """
    import gc, os

    from queued import Queue

    queue = Queue.from_config()
    for _ in range(5):
        queue.add("parent")
    children = []
    for _ in range(3):
        if not (pid := os.fork()):
            gc.collect()
            for n in range(20):
                payload = {"pid": os.getpid(), "n": n}
                assert queue.get(queue.add("child", payload)).payload == payload
            queue.close()
            raise SystemExit
        children.append(pid)
        queue.add("parent")
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
    queue.add("parent")
"""


def test_the_parent_and_its_children_all_go_on_using_it(project, queue):
    server = project.spawn(project.write("server.py", SERVER), program=sys.executable)

    assert server.wait() == 0, server.stderr
    assert (queue.count(model="parent"), queue.count(model="child")) == (9, 60)
