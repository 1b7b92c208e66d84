"""Run inside a loopback-only network namespace: convert on two Ray nodes, then on a local Ray."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
ADDRESS = "127.0.0.1:6379"


def ray_workers():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if path.read_bytes().startswith((b"ray::IDLE", b"ray::_call")):
                yield int(path.parent.name)
        except OSError:
            continue


def main():
    output, arguments = Path(sys.argv[1]), sys.argv[2:]
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    command = [sys.executable, "-m", "tfpipe", *arguments]
    subprocess.run([*command, output / "local", "--engine", "ray"], check=True)

    start = [*RAY, "start", "--num-cpus=1", "--object-store-memory=100000000"]
    head = ["--head", "--node-ip-address=127.0.0.1", "--include-dashboard=false"]
    subprocess.run([*start, *head, "--disable-usage-stats"], check=True)
    subprocess.run([*start, f"--address={ADDRESS}", "--node-ip-address=127.0.0.2"], check=True)
    os.environ["RAY_ADDRESS"] = ADDRESS
    with subprocess.Popen([*command, output / "cluster", "--engine", "ray"]) as process:
        while not any(output.glob("cluster/*/*/20.keys")):
            assert process.poll() is None
            time.sleep(0.002)
        workers = list(ray_workers())
        assert len(workers) >= 2
        for pid in workers:  # Whichever is in mid-task is among them.
            os.kill(pid, signal.SIGKILL)
        assert not (output / "cluster" / "manifest.json").exists()
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
