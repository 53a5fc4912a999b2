"""Reads an ONNX model, with any weights that it keeps in other files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerknn.core.errors import ArgumentError, require

onnx = require("onnx", "onnx")
onnxruntime = require("onnxruntime", "onnx")


def load(model: Any) -> Any:
    """A model of our own, from a path, a `ModelProto` or an `InferenceSession`."""
    if isinstance(model, onnxruntime.InferenceSession):
        model = model._model_path or model._model_bytes
    try:
        if isinstance(model, str | os.PathLike):
            path = Path(model).expanduser()
            proto = onnx.load(path, format="protobuf", load_external_data=False)
            for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(proto)):
                _fill(tensor, path)
        else:
            content = model if isinstance(model, bytes) else model.SerializeToString()
            proto = onnx.load_from_string(content)
        if not proto.graph.node or proto.ByteSize() >= onnx.checker.MAXIMUM_PROTOBUF:
            raise ValueError("it is empty or too large")
    except Exception as error:
        raise ArgumentError(
            f"Cannot read {model!r:.200} as an ONNX model: {error}. Pass an .onnx file of under "
            "2 GB with any data file beside it, or a loaded torch or Keras model."
        ) from error
    return proto


def _fill(tensor: Any, model: Path) -> None:
    """Reads a tensor's values. onnx itself refuses links, which are what model caches hold."""
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    location = Path(place.location)
    if location.anchor or ".." in location.parts:
        raise ValueError(f"its data file {location} is outside its folder")
    files = (folder / location for folder in (model.parent, model.resolve().parent))
    if (file := next((file for file in files if file.is_file()), None)) is None:
        raise ValueError(f"its data file {location} is missing")
    start = place.offset or 0
    left = file.stat().st_size - start
    length = left if place.length is None else place.length
    if not 0 <= length <= left:
        raise ValueError(f"its data file {location} is cut short")
    with file.open("rb") as stream:
        stream.seek(start)
        tensor.raw_data = stream.read(length)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _tensors(message: Any) -> Iterator[Any]:
    """The tensors anywhere in a model: weights, constants, and those of branches and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(item)
