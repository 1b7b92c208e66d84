"""Start several workers of one command on this machine, joined by TF_CONFIG."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

from tfpipe.plumbing.errors import check_range

# How long the others may take to save a checkpoint once one worker has ended badly.
_GRACE_SECONDS = 60
_MOST_WORKERS = 64
_NUMBER = "TFPIPE_LOCAL_WORKER"


def worker_number() -> int | None:
    """This process's number, if `launch` started it."""
    return int(os.environ[_NUMBER]) if _NUMBER in os.environ else None


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def launch(arguments: list[str], count: int) -> int:
    """Runs `tfpipe ARGUMENTS` in each worker. The first failure ends all, and is the result."""
    check_range(1, _MOST_WORKERS, local_workers=count)
    cluster = {"worker": free_addresses(count)}
    workers = []
    for number in range(count):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": number}})
        command = [sys.executable, "-m", "tfpipe", *arguments]
        environment = {**os.environ, "TF_CONFIG": config, _NUMBER: str(number)}
        workers.append(subprocess.Popen(command, env=environment))

    def pass_on(*_: object) -> None:
        for worker in workers:
            worker.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    try:
        while True:
            statuses = [worker.poll() for worker in workers]
            failure = next(filter(None, statuses), 0)
            if failure or None not in statuses:
                break
            time.sleep(0.1)
        if failure > 0:  # It chose to stop, so the chief may be about to say why.
            workers[0].wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return failure if failure >= 0 else 128 - failure
