"""Start several workers of one command on this machine, joined by TF_CONFIG."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

from tfpipe.plumbing import accelerators
from tfpipe.plumbing.errors import UserError, check_range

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


def gpu_shares(count: int) -> list[dict[str, str]]:
    """For each worker, the variables that give it GPUs of its own."""
    found = accelerators.find()
    if found.kind == "TPU" and count > 1:
        raise UserError("One process drives all of a TPU host's cores. Leave --local-workers out.")
    if len(found.gpus) % count:
        raise UserError(
            f"{len(found.gpus)} GPU(s) do not divide among {count} workers. Give another "
            "--local-workers, or name the GPUs to use in CUDA_VISIBLE_DEVICES."
        )
    each = len(found.gpus) // count
    shares = (",".join(found.gpus[n * each : (n + 1) * each]) for n in range(count))
    return [{"CUDA_VISIBLE_DEVICES": share} if share else {} for share in shares]


def launch(arguments: list[str], count: int) -> int:
    """Runs `tfpipe ARGUMENTS` in each worker. The first failure ends all, and is the result."""
    check_range(1, _MOST_WORKERS, local_workers=count)
    cluster = {"worker": free_addresses(count)}
    workers, shares = [], gpu_shares(count)
    for number in range(count):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": number}})
        command = [sys.executable, "-m", "tfpipe", *arguments]
        environment = {**os.environ, "TF_CONFIG": config, _NUMBER: str(number)} | shares[number]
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
