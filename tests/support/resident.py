"""The least that a resident command does, in Python without queued. Payloads make it misbehave."""

import json
import os
import sys
import time
from pathlib import Path

if Path("broken").exists():
    sys.exit("the application is broken")
if Path("hangs").exists():
    print("connecting", flush=True)
    time.sleep(600)

with open(os.environ["QUEUED_INPUT"]) as tasks, open(os.environ["QUEUED_OUTPUT"], "a", 1) as output:
    print(json.dumps({"ready": True}), file=output)
    if Path("leaves").exists():
        sys.exit()
    for line in tasks:
        task = json.loads(line)["task"]
        payload = task["payload"]
        with open("starts", "a") as starts:
            print(task["id"], task["step"], file=starts)
        print(payload.get("print", ""), end="", flush=True)
        print(payload.get("write", ""), end="", file=output, flush=True)
        time.sleep(payload.get("sleep", 0))
        if "exit" in payload:
            sys.exit(payload["exit"])
        held = b"x" * payload.get("hold", 0)
        result = {"pid": os.getpid(), "env": os.environ.get("APP_ENV"), "size": len(line)}
        print(json.dumps({"task": task["id"], "result": result}), file=output)
        if payload.get("leave"):
            break
