"""Training under torchrun: two gloo ranks on loopback, and one NCCL rank."""

import socket

import numpy as np
import pytest

import ranks_program
from forks import PYTHON, python_for
from helpers import assert_same_bits
from learning import SCRIPT, SMALL, curve_of, hash_of, run_script, start_script
from ranks_program import FLAGS


def torchrun(processes, script, *arguments, device="cpu", ranks_python=PYTHON):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    where = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *where]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHON_EXEC": ranks_python,
    }
    python = python_for(device)
    with start_script(
        *arguments, python=python, script=script, launcher=launcher, env=env
    ) as child:
        try:
            output = child.communicate(timeout=300)[0]
        finally:
            child.terminate()
    assert child.returncode == 0
    return output


def test_two_ranks_shard_the_envs_and_repeat(tmp_path, capsys):
    torchrun(2, ranks_program.__file__, tmp_path, ranks_python=python_for("cpu"))
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in range(2))

    alone = ranks_program.episodes([*FLAGS, "--num-envs=16"], tmp_path / "alone")
    assert_same_bits(np.concatenate([first["episodes"], second["episodes"]], axis=1), alone)
    ended, timed_out = alone[..., -2].sum(), alone[..., -1].sum()
    assert (
        ended > timed_out > 0 and (first["episodes"][0, :, 0] != second["episodes"][0, :, 0]).all()
    )
    together, single = curve_of(tmp_path / "episodes")[0], curve_of(tmp_path / "alone")[0]
    assert together == single and int(together["episodes"]) == ended

    assert_same_bits(first["weights"], second["weights"])  # so the gradients were averaged
    assert abs(np.corrcoef(first["noise"].ravel(), second["noise"].ravel())[0, 1]) < 0.5

    output = torchrun(2, SCRIPT, *FLAGS, "--iterations=5", "--out", tmp_path / "whole")
    assert output.count("weights sha256") == output.count("policy.onnx") == 1
    assert len({(tmp_path / x / "policy.onnx").read_bytes() for x in ("whole", "resumed")}) == 1
    assert output.endswith(f"weights sha256: {hash_of(tmp_path / 'resumed')}\n")
    assert curve_of(tmp_path / "whole") == curve_of(tmp_path / "resumed")
    assert hash_of(tmp_path / "whole") != hash_of(tmp_path / "other")

    assert run_script("--resume", "--out", tmp_path / "whole") == 1
    assert "the number of processes was 2, and is 1" in capsys.readouterr().err


@pytest.mark.cuda
def test_one_nccl_rank_resumes_to_the_same_weights(tmp_path):
    torchrun(1, SCRIPT, *SMALL, "--iterations=4", "--out", tmp_path / "whole", device="cuda")
    torchrun(1, SCRIPT, *SMALL, "--iterations=2", "--out", tmp_path / "resumed", device="cuda")
    torchrun(1, SCRIPT, "--resume", "--iterations=4", "--out", tmp_path / "resumed", device="cuda")
    assert curve_of(tmp_path / "whole") == curve_of(tmp_path / "resumed")
    assert len({row["weights_sha256"] for row in curve_of(tmp_path / "whole")}) == 4
