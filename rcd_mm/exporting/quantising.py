"""A backbone's graph in 8-bit integers, as pairs of QuantizeLinear and DequantizeLinear, which runtimes fuse.

Every scale is fixed here, from a few photos. One that is computed at run time would be shared by a batch, so that a
photo's score would depend on its neighbours.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from rcd_mm.exporting.graphs import save
from rcd_runtime.images.files import file_digest
from rcd_runtime.predict.onnx_model import open_session, run_each
from rcd_runtime.utils.errors import RCDError

HEADROOM = 1.25
"""How far a linear layer's range reaches past what the photos showed. Unknown photos drive other channels."""
LARGEST_WEIGHT = 64
"""An x86 processor without VNNI adds two products in 16 bits. With weights up to 127 it would saturate."""
_LAYERS = ("MatMul", "Conv")
_TINY = 1e-12

Range = tuple[np.ndarray, np.ndarray]
"""The least and the greatest value of each channel."""


class OnnxBackbone(nn.Module):
    """A saved graph in the place of a backbone, so that all that fits a decision can work through it."""

    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__()
        self.session = open_session(files[-1])
        # The feature cache knows a backbone by its state.
        self.digest = hashlib.sha256("".join(map(file_digest, files)).encode()).digest()
        self.register_buffer("identity", torch.tensor(list(self.digest)))

    def forward(self, images: Tensor) -> Tensor:
        return torch.from_numpy(run_each(self.session, list(images.contiguous().numpy()))[0])


def quantise(model: ir.Model, images: np.ndarray, scratch: Path) -> None:
    """Quantise the linear layers or the convolutions, whichever hold more weights. `images` set the ranges."""
    graph = model.graph
    weighted = [each for each in graph if each.op_type in _LAYERS and _input(each, 1).const_value is not None]
    linear = [node for node in weighted if node.op_type == "MatMul" and _array(node.inputs[1]).ndim == 2]
    # A depthwise convolution has few weights, and loses much.
    convolutions = [node for node in weighted if node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1]
    if not linear and not convolutions:
        raise RCDError("This backbone has no linear layer or convolution to quantise. Leave out --int8.")
    if _size(linear) > _size(convolutions):
        readers = defaultdict(list)
        for node in linear:
            readers[_input(node)].append(node)
        for value, observed in _observe(model, list(readers), images, scratch).items():
            _quantise_linear(graph, value, readers[value], observed)
    else:
        values = dict.fromkeys(value for node in convolutions for value in (_input(node), _activation(node)))
        _quantise_convolutions(graph, convolutions, _observe(model, list(values), images, scratch))
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def _array(value: Any) -> np.ndarray:
    return value.const_value.numpy()


def _input(node: Any, slot: int = 0) -> ir.Value:
    return node.inputs[slot]


def _size(nodes: Sequence[ir.Node]) -> int:
    return sum(_array(node.inputs[1]).size for node in nodes)


def _activation(convolution: ir.Node) -> ir.Value:
    """The convolution's output, after the ReLU that a runtime can merge into it."""
    match convolution.outputs[0].consumers():
        case [reader] if reader.op_type == "Relu":
            return reader.outputs[0]
    return convolution.outputs[0]


def _observe(model: ir.Model, values: list[ir.Value], images: np.ndarray, scratch: Path) -> dict[ir.Value, Range]:
    """The range of each value along its last axis.

    A value with one row a photo, such as a class token, is left out: a few photos cannot show its range, and it costs
    no time.
    """
    outputs = list(model.graph.outputs)
    values = [value for value in values if value not in outputs and not value.is_graph_input()]
    model.graph.outputs.extend(values)
    save(model, scratch / "observed.onnx")
    del model.graph.outputs[len(outputs) :]
    session = open_session(scratch / "observed.onnx")
    ranges: dict[ir.Value, Range] = {}
    for image in images:
        for value, array in zip(values, run_each(session, [image])[len(outputs) :], strict=True):
            rows = array.reshape(-1, array.shape[-1])
            if len(rows) > 1:
                low, high = ranges.get(value, (np.float32(0), np.float32(0)))
                ranges[value] = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
    return ranges


def _constant(graph: ir.Graph, array: Any) -> ir.Value:
    value = ir.val(f"int8.{len(graph.initializers)}", const_value=ir.tensor(np.asarray(array)))
    graph.register_initializer(value)
    return value


def _add_before(reader: ir.Node, kind: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
    reader.prepend(node := ir.node(kind, inputs, attributes))
    return node.outputs[0]


def _grid(low: float, high: float) -> tuple[np.float32, np.uint8]:
    """The step and the zero of 256 levels over a range that includes zero."""
    step = np.float32(max((high - low) / 255, _TINY))
    return step, np.uint8(round(-low / step))


def _set_weights(graph: ir.Graph, node: ir.Node, weights: np.ndarray, axis: int) -> np.ndarray:
    """Give the node these weights in int8, with a step for each output channel. Returns the steps."""
    others = tuple(each for each in range(weights.ndim) if each != axis)
    steps = (np.abs(weights).max(others, keepdims=True) / LARGEST_WEIGHT).clip(_TINY).astype(np.float32)
    parts = (weights / steps).round().astype(np.int8), steps.ravel(), np.zeros(steps.size, np.int8)
    constants = (_constant(graph, part) for part in parts)
    node.replace_input_with(1, _add_before(node, "DequantizeLinear", *constants, axis=axis))
    return steps.ravel()


def _quantise_linear(graph: ir.Graph, value: ir.Value, readers: list[ir.Node], observed: Range) -> None:
    """Quantise the layers that read `value`, after moving half of each channel's excess into their weights.

    A transformer has a few channels far larger than the rest (SmoothQuant: Xiao et al., 2023).
    """
    low, high = observed
    joined = np.abs(np.concatenate([_array(node.inputs[1]) for node in readers], axis=1))
    reach, pull = np.maximum(-low, high), (joined / joined.max(0).clip(_TINY)).max(1)
    # A channel that was quiet in these photos may not be in others, so none counts as quieter than the median.
    shares = np.sqrt(reach.clip(max(np.median(reach), _TINY)) / pull.clip(1e-3)).astype(np.float32)
    grid = [_constant(graph, part) for part in _grid(HEADROOM * (low / shares).min(), HEADROOM * (high / shares).max())]
    levels = _add_before(readers[0], "QuantizeLinear", _scaled(graph, value, readers, 1 / shares), *grid)
    for node in readers:
        node.replace_input_with(0, _add_before(node, "DequantizeLinear", levels, *grid))
        _set_weights(graph, node, _array(node.inputs[1]) * shares[:, None], axis=1)


def _scaled(graph: ir.Graph, value: ir.Value, readers: list[ir.Node], factors: np.ndarray) -> ir.Value:
    """`value` times the factors. A layer norm that serves only these readers multiplies at no cost."""
    norm: Any = value.producer()
    is_norm = norm.op_type == "LayerNormalization" and all(part.const_value is not None for part in norm.inputs[1:])
    if not is_norm or set(value.consumers()) != set(readers):
        return _add_before(readers[0], "Mul", value, _constant(graph, factors))
    for slot, part in enumerate(norm.inputs[1:], 1):
        norm.replace_input_with(slot, _constant(graph, _array(part) * factors))
    return value


def _quantise_convolutions(graph: ir.Graph, convolutions: list[ir.Node], observed: dict[ir.Value, Range]) -> None:
    """Quantise the maps on both sides of each convolution, so that they can stay in 8 bits from one to the next."""
    grids = {value: _grid(low.min(), high.max()) for value, (low, high) in observed.items()}
    for node in convolutions:
        if _input(node) in grids and _activation(node) in grids:
            steps = grids[_input(node)][0] * _set_weights(graph, node, _array(node.inputs[1]), axis=0)
            if len(node.inputs) > 2 and node.inputs[2] is not None:
                levels = (_array(node.inputs[2]) / steps.astype(float)).round().clip(-(2**31), 2**31 - 1)
                constants = (_constant(graph, part) for part in (levels.astype(np.int32), steps))
                node.replace_input_with(2, _add_before(node, "DequantizeLinear", *constants, axis=0))
    position = {node: number for number, node in enumerate(graph)}
    for value, numbers in grids.items():
        grid = [_constant(graph, part) for part in numbers]
        uses = sorted(value.uses(), key=lambda use: position[use.node])
        levels_of_map = _add_before(uses[0].node, "QuantizeLinear", value, *grid)
        for reader, slot in uses:
            reader.replace_input_with(slot, _add_before(reader, "DequantizeLinear", levels_of_map, *grid))
