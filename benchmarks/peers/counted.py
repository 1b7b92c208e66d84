"""Usage, beside the stand-in: counted.py ARGUMENTS. Runs tfpipe, and prints what that cost."""

import json
import os
import subprocess
import sys
import time
import urllib.request

started = time.perf_counter()
subprocess.run([sys.executable, "-m", "tfpipe", *sys.argv[1:]], check=True)
seconds = time.perf_counter() - started
with urllib.request.urlopen(f"{os.environ['FAKE_GCS']}/_stats") as answer:
    print(json.dumps({"seconds": seconds} | json.load(answer)))
