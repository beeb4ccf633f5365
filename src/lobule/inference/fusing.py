"""Rewriting a U-Net's ONNX graph so that it gives the same scores with less arithmetic and memory."""

from collections import Counter
from itertools import product

import numpy as np
import onnx
from onnx import helper, numpy_helper

PLAIN = {"dilations": [1, 1], "group": 1}
DOUBLING = PLAIN | {"kernel_shape": [2, 2], "pads": [0] * 4, "strides": [2, 2]}
THREE_BY_THREE = PLAIN | {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [1, 1]}


def fuse_upsampling(graph: onnx.GraphProto) -> None:
    """Where a skip connection is joined to an upsampled map and convolved, never make either of those two maps.

    The skip connection is convolved on its own. The upsampling and its share of the convolution become one
    convolution at the coarser level, whose channels are the four pixels that each coarse one turns into.
    """
    makers = {name: node for node in graph.node for name in node.output}
    uses = Counter(name for node in graph.node for name in node.input)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for conv in list(graph.node):
        join = makers.get(conv.input[0]) if _is(conv, "Conv", THREE_BY_THREE) else None
        if not (join and _is(join, "Concat", {"axis": 1}) and len(join.input) == 2):
            continue
        up = makers.get(join.input[1])
        if not (up and _is(up, "ConvTranspose", DOUBLING)):
            continue
        replaced = [conv.input[1], *up.input[1:]]
        is_shared = any(uses[name] > 1 for name in (*replaced, join.output[0], up.output[0]))
        if is_shared or not weights.keys() >= set(replaced):
            continue
        nodes, constants = _fused(
            conv, join.input[0], up, *(numpy_helper.to_array(weights[n]) for n in replaced)
        )
        position = list(graph.node).index(conv)
        for node in reversed(nodes):
            graph.node.insert(position, node)
        for node in (conv, join, up):
            graph.node.remove(node)
        for name in replaced:
            graph.initializer.remove(weights[name])
        graph.initializer.extend(constants)


def _is(node: onnx.NodeProto, kind: str, attributes: dict) -> bool:
    return node.op_type == kind and attributes == {
        each.name: helper.get_attribute_value(each) for each in node.attribute
    }


def _fused(
    conv: onnx.NodeProto,
    skip: str,
    up: onnx.NodeProto,
    kernel: np.ndarray,
    doubling: np.ndarray,
    bias: np.ndarray | None = None,
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """The nodes and constants that stand in for `up`, the join and `conv`."""
    nodes, constants = list[onnx.NodeProto](), list[onnx.TensorProto]()

    def constant(values: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(values, f"{conv.output[0]}.constant{len(constants)}"))
        return constants[-1].name

    def node(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{conv.output[0]}.{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def cut(source: str, start: list[int], end: list[int], axes: list[int]) -> str:
        return node("Slice", source, *(constant(np.array(each, np.int64)) for each in (start, end, axes)))

    of_skip, of_up = np.split(kernel, [-doubling.shape[1]], axis=1)
    coarse = node("Conv", up.input[0], constant(_composed(doubling, of_up)), pads=[1] * 4)
    if bias is not None:
        # The padding has no bias, so the bias is treated as one more input channel that is 1 everywhere.
        one = numpy_helper.from_array(np.ones(1, np.float32))
        ones = node("ConstantOfShape", node("Shape", cut(up.input[0], [0], [1], [1])), value=one)
        of_bias = _composed(np.broadcast_to(bias[None, :, None, None], (1, len(bias), 2, 2)), of_up)
        coarse = node("Add", coarse, node("Conv", ones, constant(of_bias), pads=[1] * 4))
    # DepthToSpace, spelt out as two moves of one axis each, which ONNX Runtime does three times as fast.
    sides = cut(node("Shape", coarse), [2], [4], [0])

    def reshaped(source: str, front: list[int], factors: list[int]) -> str:
        scaled = node("Mul", sides, constant(np.array(factors, np.int64)))
        return node("Reshape", source, node("Concat", constant(np.array(front, np.int64)), scaled, axis=0))

    across = node("Transpose", reshaped(coarse, [-1, 2], [1, 1]), perm=[0, 2, 3, 1])
    down = node("Transpose", reshaped(across, [-1, 2], [1, 2]), perm=[0, 2, 1, 3])
    fine = cut(reshaped(down, [-1, len(kernel)], [2, 2]), [1, 1], [-1, -1], [2, 3])
    node("Add", node("Conv", skip, constant(of_skip), *conv.input[2:], pads=[1] * 4), fine)
    nodes[-1].output[0] = conv.output[0]
    return nodes, constants


def _composed(doubling: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """The 2 x 2 kernel that equals a transposed convolution and then a 3 x 3 one, with a pixel to spare all round."""
    composed = np.zeros((len(kernel), 2, 2, len(doubling), 2, 2), np.float32)
    for row, column, down, across in product(range(2), range(2), range(3), range(3)):
        (y, fine_y), (x, fine_x) = divmod(row + down, 2), divmod(column + across, 2)
        composed[:, row, column, :, y, x] += kernel[:, :, down, across] @ doubling[:, :, fine_y, fine_x].T
    return composed.reshape(-1, *composed.shape[3:])
