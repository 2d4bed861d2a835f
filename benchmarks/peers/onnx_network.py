"""A model's weights as ONNX Runtime graphs, in each layout that could be the fastest."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from adapters.spec import CONTEXT, WIDTH, WINDOW

LAYOUTS = ("batch first", "time first")


class _Graph:
    def __init__(self, layout):
        self.time_first = layout == "time first"
        self.nodes = []
        self.constants = []

    def op(self, kind, *inputs, **attributes):
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"n{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def over_time(self, x, weight, features):
        if not self.time_first:
            return self.op("MatMul", weight.T, x)
        flat = self.op("MatMul", weight.T, self.op("Reshape", x, np.array([len(weight), -1])))
        return self.op("Reshape", flat, np.array([weight.shape[1], -1, features]))

    def layer(self, x, kind, w1, w, w2, share):
        if kind == "bl" and w2.shape[1] < len(w2):  # the cheaper order, as in our kernel
            return self.op("MatMul", self.over_time(x, w2, w1.shape[1]), w1.T)
        x = self.op("MatMul", x, w1.T)
        if kind == "tabl":
            energies = self.over_time(x, w, len(w1))
            attention = self.op("Softmax", energies, axis=0 if self.time_first else 1)
            x = self.op("Mul", x, self.op("Add", self.op("Mul", attention, share), 1 - share))
        return self.over_time(x, w2, len(w1))

    def context(self, weight, steps):
        if self.time_first:
            return self.op("MatMul", "context", weight.reshape(steps, -1, CONTEXT).mT)
        flat = self.op("MatMul", "context", weight.T)
        return self.op("Reshape", flat, np.array([-1, steps, len(weight) // steps]))

    def _constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.ascontiguousarray(value), name))
        return name


def graph(model, layout, batch=None, whole=False):
    """Input (batch, 10, 40), or (10, batch, 40) with time first, where each product is one GEMM.

    It gives the probabilities. Only the `whole` graph also reads the context and gives the heads.
    """
    made = _Graph(layout)
    shape = [WINDOW, batch, WIDTH] if made.time_first else [batch, WINDOW, WIDTH]
    inputs = {"x": shape}
    x = "x"
    for number, layer in enumerate(model.spec.layers):
        names = ("w1", "w", "w2", "bias", "lam", "context")
        w1, w, w2, bias, share, context = (model.weights.get(f"{number}.{name}") for name in names)
        is_last = number == len(model.spec.layers) - 1
        if is_last and not whole:
            w1 = w1[:3]
            bias = bias[:3]
        x = made.layer(x, layer.kind, w1, w, w2, share)
        x = made.op("Add", x, bias.T[:, None] if made.time_first else bias.T)
        if whole and context is not None:
            inputs["context"] = [batch, CONTEXT]
            x = made.op("Add", x, made.context(context, layer.steps))
        x = made.op("Reshape", x, np.array([-1, len(w1)])) if is_last else made.op("Relu", x)
    outputs = {}
    if len(w1) > 3:
        outputs[x] = [batch, len(w1)]
        x = made.op("Slice", x, np.array([0]), np.array([3]), np.array([1]))
    outputs = {made.op("Softmax", x): [batch, 3]} | outputs
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims) for name, dims in end]
        for end in (inputs.items(), outputs.items())
    ]
    return helper.make_model(
        helper.make_graph(made.nodes, "tabl", *ends, made.constants),
        opset_imports=[helper.make_opsetid("", 20)],
        ir_version=onnx.IR_VERSION_2024_3_25,
    )


def session(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def call(model, windows, layout):
    """The bare call of the whole graph, and the array that it fills with probabilities.

    The windows are (batch, 10, width). They are laid out and bound beforehand.
    """
    runner = session(graph(model, layout, len(windows), whole=True).SerializeToString())
    x = windows[:, :, :WIDTH]
    given = {
        "x": x.transpose(1, 0, 2) if layout == "time first" else x,
        "context": windows[:, -1, WIDTH:],
    }
    binding = runner.io_binding()
    inputs = [np.ascontiguousarray(given[end.name]) for end in runner.get_inputs()]
    outputs = [np.empty(end.shape, np.float32) for end in runner.get_outputs()]
    for end, array in zip(runner.get_inputs(), inputs, strict=True):
        binding.bind_cpu_input(end.name, array)
    for end, array in zip(runner.get_outputs(), outputs, strict=True):
        binding.bind_output(end.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    return (lambda kept=(inputs, outputs): runner.run_with_iobinding(binding)), outputs[0]
