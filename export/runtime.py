"""Running a model in ONNX Runtime."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..utils.errors import MatineeError, require

Arrays = dict[str, np.ndarray]


def runner(model: Any) -> Callable[[Mapping[str, np.ndarray]], Arrays]:
    """A function from named inputs to named outputs that runs the graph as it is written."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    names = [output.name for output in model.graph.output]

    def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:  # its errors share no narrower base
            raise MatineeError(f"ONNX Runtime cannot run the model: {error}") from error

    data, providers = model.SerializeToString(), ["CPUExecutionProvider"]
    session = attempt(runtime.InferenceSession, data, options, providers)
    return lambda feed: dict(zip(names, attempt(session.run, names, feed), strict=True))
