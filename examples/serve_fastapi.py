"""Serves `Monitor.assess` over HTTP, for a fitted run and the ONNX model that it was built with.

Run: python examples/serve_fastapi.py RUN_FOLDER MODEL.onnx [--port 8000] [--record]
For a torch or Keras model, call `create_app(lk.Monitor.open(RUN_FOLDER, model))` yourself.
"""

import argparse
from typing import Annotated, Any

import numpy as np
import uvicorn
from fastapi import Body, FastAPI, HTTPException

import layerknn as lk

MOST_INPUTS = 256
NEIGHBOURS = 5


def create_app(monitor: lk.Monitor, record: bool = False) -> FastAPI:
    """An app whose `POST /assess` takes `{"inputs": [sample, ...]}`, as nested lists of numbers."""
    app = FastAPI(title="layerknn")

    # FastAPI runs a plain `def` in a pool of threads, and they may all share one monitor.
    @app.post("/assess")
    def assess(
        inputs: Annotated[list[list[Any]], Body(embed=True, min_length=1, max_length=MOST_INPUTS)],
    ) -> list[dict[str, Any]]:
        try:
            result = monitor.assess(np.array(inputs, dtype=float), record=record, threads=1)
        except (TypeError, ValueError) as error:
            # An lk.Error about the input is a ValueError too. Any other is the server's fault.
            raise HTTPException(422, str(error)) from error
        answers = result.to_frame().filter(regex="^(?!decision_change|layer_uncertainty)")
        # Without a valid budget, such as after a change of the rows, nothing is vouched for.
        answers["needs_review"] = ~result.accepted
        answers["nearest_ids"] = result.table.ids[:, -1, :NEIGHBOURS].tolist()
        return [{str(k): v for k, v in row.items()} for row in answers.to_dict("records")]

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--record", action="store_true", help="write to the run's journal")
    arguments = parser.parse_args()
    monitor = lk.Monitor.open(arguments.run, arguments.model)
    uvicorn.run(create_app(monitor, arguments.record), port=arguments.port)


if __name__ == "__main__":
    main()
