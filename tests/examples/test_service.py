"""The FastAPI example, on a free port of the loopback interface."""

import contextlib
import http.client
import json
import runpy
import socket
import threading
import time
from pathlib import Path

import uvicorn
from support.processes import HANG_SECONDS
from support.stopping import FOR_EVER, counting_loop

import clika_core as clika

make_app = runpy.run_path(str(Path(__file__).parents[2] / "examples/serve_with_fastapi.py"))["make_app"]


@contextlib.contextmanager
def serving(graph, timeout):
    """Gives a function that sends a request, and returns its connection."""
    server = uvicorn.Server(uvicorn.Config(make_app(graph, timeout), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as connections:

        def post(**inputs):
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=HANG_SECONDS)
            connections.callback(connection.close)
            connection.request("POST", "/run", json.dumps(inputs), {"Content-Type": "application/json"})
            return connection

        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield post
        finally:
            server.should_exit = True
            connections.close()
            thread.join(HANG_SECONDS)


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_client_that_disconnects_stops_its_run(caplog):
    graph = clika.load(counting_loop())
    runs = graph._engine.running
    with serving(graph, timeout=None) as post:
        connection = post(x=[0], n=int(FOR_EVER))
        wait_until(lambda: runs)
        connection.close()
        wait_until(lambda: not runs)
        assert json.load(post(x=[1, 2], n=3).getresponse()) == {"y": [4, 5]}
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_bad_input_and_a_run_that_takes_too_long_have_their_statuses():
    with serving(clika.load(counting_loop()), timeout=1) as post:
        assert post(x=[0]).getresponse().status == 400
        assert post(x=[0], n=int(FOR_EVER)).getresponse().status == 504
