"""Turns an actor into an ONNX graph whose batch is free.

It uses torch's tracing exporter. The one behind `torch.export` takes seconds for each policy, and
writes source paths into the graph. A trace holds only the path that its example took, so two
examples of different sizes must give the same graph.
"""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from tensordict import TensorDict
from torch import Tensor

from simstate.rl.batch import prefix_taken_names

OPSET = 17
ACTIONS = "actions"
_BATCH = "batch"
_BATCHES = (3, 7)  # the sizes of the two examples
_STATE_AXIS = -2  # the batch's, in a hidden state

Groups = Mapping[str, tuple[list[int], str]]  # each one's shape in one env, and its dtype's name
Parts = Callable[[Tensor], dict[str, Tensor]]


class _Policy(torch.nn.Module):
    """An actor as a function of its groups and hidden state, to its actions and next state."""

    def __init__(self, actor: Any, groups: Groups, parts: Parts) -> None:
        super().__init__()
        self.actor = actor
        self.groups = groups
        self.parts = parts

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        state = inputs[len(self.groups) :]
        self.actor.reset(hidden_state=state[0] if len(state) == 1 else state or None)
        groups: dict[Any, Tensor] = dict(zip(self.groups, inputs, strict=False))
        actions = self.actor(TensorDict(groups, inputs[0].shape[:1]))
        state = self.actor.get_hidden_state()
        state = (state,) if isinstance(state, Tensor) else state or ()
        return actions, *self.parts(actions).values(), *state

    def example(self, batch: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return random groups, and the hidden state that they leave."""
        rng = np.random.default_rng(batch)

        def draw(shape: list[int], dtype: str) -> Tensor:
            values = torch.from_numpy(rng.standard_normal((batch, *shape)))
            kind = getattr(torch, dtype)
            if not kind.is_floating_point:
                values = (50 * values).abs().clamp(max=127)
            return values.to(kind)

        groups = tuple(draw(*each) for each in self.groups.values())
        actions, *rest = self(*groups)
        return groups, tuple(rest[len(self.parts(actions)) :])


def trace_actor(actor: Any, groups: Groups, parts: Parts) -> onnx.ModelProto:
    """Return the graph of an actor on the CPU, or raise if no one graph does what it does.

    Args:
        actor: One of rsl-rl's models, in evaluation mode.
        groups: The groups that it sees, which become the first inputs.
        parts: A function of its actions, whose named results become further outputs.
    """
    policy = _Policy(actor, groups, parts).eval()
    with torch.random.fork_rng(devices=[]), torch.no_grad(), _tracing():
        model, other = (_trace(policy, batch) for batch in _BATCHES)
    if model != other:
        raise ValueError(
            "its graph depends on the example that it is given. Its forward must not turn a tensor "
            "or the batch's size into a Python value, or keep any state but get_hidden_state's"
        )
    onnx.checker.check_model(model)
    return model


def _trace(policy: _Policy, batch: int) -> onnx.ModelProto:
    """Return the graph of what the policy does with one random batch."""
    observation, state = policy.example(batch)
    inputs = (*observation, *state)
    outputs = policy(*inputs)

    letters = "hc" if len(state) <= 2 else [f"state{i}" for i in range(len(state))]
    state_axes = {name: x.ndim + _STATE_AXIS for name, x in zip(letters, state, strict=False)}
    taken = set(policy.groups)
    more = {f"{name}_in": axis for name, axis in state_axes.items()}
    input_axes = dict.fromkeys(policy.groups, 0) | prefix_taken_names(more, "state/", taken)
    output_axes = dict.fromkeys([ACTIONS, *policy.parts(outputs[0])], 0)
    output_axes |= {f"{name}_out": axis for name, axis in state_axes.items()}
    output_axes = prefix_taken_names(output_axes, "output/", taken)

    # Torch refuses or changes some names, so it gets plain ones.
    axes = input_axes | output_axes
    names = {f"simstate_port_{i}": name for i, name in enumerate(axes)}
    file: Any = io.BytesIO()
    torch.onnx.export(
        policy,
        inputs,
        file,
        dynamo=False,
        opset_version=OPSET,
        input_names=list(names)[: len(inputs)],
        output_names=list(names)[len(inputs) :],
        dynamic_axes={port: {axes[name]: _BATCH} for port, name in names.items()},
    )
    model = onnx.load_model_from_string(file.getvalue())
    graph = model.graph
    _rename(graph, names)
    # Torch leaves out an input that is not used, and does not know every output's shape.
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(map(_declare, input_axes.items(), inputs))
    graph.output.extend(map(_declare, output_axes.items(), outputs))
    return model


@contextmanager
def _tracing() -> Iterator[None]:
    """Teach the exporter an op that it lacks, and hide warnings that two traces settle."""
    op = "aten::asinh"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.register_custom_op_symbolic(op, lambda graph, x: graph.op("Asinh", x), OPSET)
        try:
            yield
        finally:
            torch.onnx.unregister_custom_op_symbolic(op, OPSET)


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename some values wherever a node uses them, within branches too."""
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            _rename(attribute.g, names)


def _declare(port: tuple[str, int], example: Tensor) -> onnx.ValueInfoProto:
    """Declare an input or an output, given its name and the axis of its batch."""
    name, axis = port
    shape = [_BATCH if i == axis else size for i, size in enumerate(example.shape)]
    dtype = onnx.helper.np_dtype_to_tensor_dtype(example.numpy().dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, shape)
