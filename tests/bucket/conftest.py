import json
import os
import socket
import urllib.request

import pytest


@pytest.fixture
def service():
    """Calls the stand-in's controls. It grants rights on objects alone."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]

    def call(control):
        with urllib.request.urlopen(f"{os.environ['FAKE_GCS']}/_{control}") as answer:
            return json.load(answer)

    call("roles?objects_only=1")
    call("stats")
    yield call
    call("fail?share=0")


@pytest.fixture
def far(service, request):
    """A folder in the bucket."""
    return f"gs://bucket/{request.node.originalname}"
