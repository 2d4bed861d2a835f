"""A model's weights as ONNX Runtime graphs, in each layout that could be the fastest."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

LAYOUTS = ("batch first", "time first")


def graph(model, layout, batch=None):
    """Input (batch, 10, 40), or (10, batch, 40) with time first, where every product is one plain GEMM."""
    nodes, constants, time_first = [], [], layout == "time first"

    def op(kind, *inputs, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(
                    numpy_helper.from_array(np.ascontiguousarray(value), f"c{len(constants)}")
                )
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(kind, names, [f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def over_time(x, weight, features):
        if not time_first:
            return op("MatMul", weight.T, x)
        flat = op("MatMul", weight.T, op("Reshape", x, np.array([len(weight), -1])))
        return op("Reshape", flat, np.array([weight.shape[1], -1, features]))

    x = "x"
    for number, layer in enumerate(model.spec.layers):
        w1, w, w2, bias, share = (
            model.weights.get(f"{number}.{name}") for name in ("w1", "w", "w2", "bias", "lam")
        )
        if layer.kind == "bl" and w2.shape[1] < len(w2):  # the cheaper order, as in our kernel
            x = op("MatMul", over_time(x, w2, w1.shape[1]), w1.T)
        else:
            x = op("MatMul", x, w1.T)
            if layer.kind == "tabl":
                attention = op("Softmax", over_time(x, w, len(w1)), axis=0 if time_first else 1)
                x = op("Mul", x, op("Add", op("Mul", attention, share), 1 - share))
            x = over_time(x, w2, len(w1))
        x = op("Add", x, bias.T[:, None] if time_first else bias.T)
        x = (
            op("Relu", x)
            if number < len(model.spec.layers) - 1
            else op("Reshape", x, np.array([-1, 3]))
        )
    shape = [10, batch, 40] if time_first else [batch, 10, 40]
    ends = [
        [helper.make_tensor_value_info(name, 1, dims)]
        for name, dims in (("x", shape), (op("Softmax", x), [batch, 3]))
    ]
    made = helper.make_graph(nodes, "tabl", *ends, constants)
    return helper.make_model(
        made, opset_imports=[helper.make_opsetid("", 20)], ir_version=onnx.IR_VERSION_2024_3_25
    )


def session(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def call(model, windows, layout):
    """The bare call on these windows, laid out and bound beforehand, and the array that it fills."""
    runner = session(graph(model, layout, len(windows)).SerializeToString())
    x = np.ascontiguousarray(windows.transpose(1, 0, 2) if layout == "time first" else windows)
    out, binding = np.empty((len(windows), 3), np.float32), runner.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output(
        runner.get_outputs()[0].name, "cpu", 0, np.float32, out.shape, out.ctypes.data
    )
    return (lambda kept=(x, out): runner.run_with_iobinding(binding)), out
