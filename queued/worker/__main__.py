"""Starts a worker, as `python -m queued.worker`."""

from queued.worker.main import main

if __name__ == "__main__":
    main()
