"""Serve a model over HTTP. A run stops when it takes too long, or when its client disconnects.

pip install fastapi uvicorn
python examples/serve_with_fastapi.py model.onnx
curl localhost:8000/run --json '{"x": [[1, 2, 3]]}'
"""

import argparse
import asyncio
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request

import clika_core as clika

HTTP_STATUS = {clika.Status.INVALID_ARGUMENT: 400, clika.Status.DEADLINE_EXCEEDED: 504}
CLIENT_IS_GONE = 499


async def cancel_on_disconnect(request, task):
    """FastAPI lets a handler go on after its client has left, so the handler must watch for that itself."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    task.cancel()


def make_app(graph, timeout):
    app, options = FastAPI(), clika.ExecutionOptions(timeout=timeout)

    @app.post("/run")
    async def run(inputs: dict[str, Any], request: Request):
        """Takes nested lists by input name, and gives nested lists by output name."""
        running = asyncio.create_task(graph.run_async(inputs, options=options))
        watching = asyncio.create_task(cancel_on_disconnect(request, running))
        try:
            outputs = await running
        except clika.ClikaError as error:
            raise HTTPException(HTTP_STATUS.get(error.code, 500), error.message) from error
        except asyncio.CancelledError:
            if watching.done():
                raise HTTPException(CLIENT_IS_GONE) from None
            raise
        finally:
            watching.cancel()
        return {name: output.tolist() for name, output in zip(graph.output_names, outputs, strict=True)}

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--timeout", type=float, default=10, help="seconds for each request, its wait included")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    with clika.load(args.model, args.device) as graph:
        uvicorn.run(make_app(graph, args.timeout), host="127.0.0.1", port=args.port)


if __name__ == "__main__":
    main()
