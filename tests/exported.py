"""Opens an exported policy in onnxruntime, which is told to report nothing to its makers."""

import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from learning import run_script, script

TINY = ["--num-envs=8", "--iterations=1", "--threads=1", "--device=cpu", "--logger=none"]
TINY += [f"--set={x}" for x in ("steps=4", "hidden=[16]", "channels=8", "epochs=1")]


class Exported:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # From its bytes, so that it cannot reach a file beside it.
        self.session = onnxruntime.InferenceSession(path.read_bytes(), options)
        self.inputs = {x.name: x.shape for x in self.session.get_inputs()}
        self.outputs = {x.name: x.shape for x in self.session.get_outputs()}
        texts = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(x, parse_constant=_refuse) for key, x in texts.items()}

    def __call__(self, values):
        """Takes what it needs of some tensors or arrays, and returns its outputs by name."""
        feed = {name: np.asarray(values[name]) for name in self.inputs}
        return dict(zip(self.outputs, self.session.run(None, feed), strict=True))


def _refuse(constant):
    raise AssertionError(f"{constant} is no JSON")


def train(folder, task, *flags, **hooks):
    """Returns the last observation on the CPU, and the live actor."""
    kept = []

    def iterate(run, env, ppo):
        numbers = script().iterate(run, env, ppo)
        kept[:] = env.get_observations().cpu(), ppo.get_policy()
        return numbers

    assert (
        run_script(*TINY, f"--task={task}", *flags, "--out", folder, iterate=iterate, **hooks) == 0
    )
    return kept[0], kept[1].eval().requires_grad_(False)


def assert_near(actual, expected):
    assert actual.shape == tuple(expected.shape)
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=0, atol=1e-5)
