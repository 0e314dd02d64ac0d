"""The benchmark command: what it measures and records, but never how fast anything is."""

import json
import subprocess
from importlib import import_module
from types import SimpleNamespace

import pytest

from forks import python_for
from helpers import ROOT, environment_for_tests
from simstate.train.curve import Curve
from simstate_envs import Humanoid, quadruped

ANT = "simstate/Ant-v0"
SMALL = ["--num-envs=4", "--repeats=2", "--steps=4", "--long-steps=4", "--state-envs=100"]
# What `mjlab_task.py` would print, for a task on our own model.
PEER = {
    **{"rates": [1.0, 2.0], "robot": str(quadruped.MODEL), "num_envs": 4, "dofs": 18},
    **{"timestep": 0.005, "substeps": 4, "options": {"iterations": 10}, "versions": {"mjlab": "0"}},
}
FOUR_JOBS = """
import json, os, time
from functools import partial
from benchmarks import processes
from benchmarks.results import Table

def timed_job(ending):
    time.sleep(0.3 if ending == "slow build" else 0)
    built = time.time()
    processes.wait_for_turn()
    began = time.time()
    if ending == "exit":
        os._exit(3)
    if ending == "raise":
        raise ValueError("it broke")
    time.sleep(0.1)
    return Table(ending, details={"built": built, "began": began, "ended": time.time()})

if __name__ == "__main__":
    processes.usable_cores = lambda: 16
    jobs = [partial(timed_job, each) for each in ("plain", "exit", "raise", "slow build")]
    print(json.dumps([table.errors or table.details for table in processes.run_isolated(jobs)]))
"""


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("benchmark")


@pytest.fixture
def modules(benchmark_script):
    names = ("launches", "results", "scaling")
    return SimpleNamespace(**{name: import_module(f"benchmarks.{name}") for name in names})


def rows_of(report, part):
    return [
        row for table in report["parts"].get(part, {}).get("tables", []) for row in table["rows"]
    ]


def test_a_run_records_every_part(tmp_path, device, benchmark_script):
    peer = tmp_path / "peer"
    peer.write_text(f"#!/bin/sh\necho a log line\necho '{json.dumps(PEER)}'\n")
    peer.chmod(0o755)
    command = [python_for(device), ROOT / "scripts" / "benchmark.py", f"--device={device}", *SMALL]
    command += ["--tasks", ANT, "--sizes", "1", "4", "--start-repeats=1", f"--mjlab-python={peer}"]
    command += ["--parts", "speed", "debugging", "checks", "training", "memory", "planning"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    path = tmp_path / "runs" / "benchmark" / f"{device}.json"
    report = json.loads(path.read_text())

    assert report["hardware"]["cpu"] and bool(report["hardware"]["gpu"]) == (device == "cuda")
    assert report["versions"]["mujoco-warp"] and report["options"]["num_envs"] == 4
    on_gpu = device == "cuda"
    counts = {"set_state": 6, "start": 1, "scaling": 3, "debugging": 4, "training": 8, "checks": 2}
    counts |= {"launches": 2 * on_gpu, "steps": 2 + on_gpu, "joints": 6 + 6 * on_gpu}
    counts["planning"] = 1 + 3 * on_gpu
    assert {part: len(rows_of(report, part)) for part in counts} == counts
    staggered, *_, resetting = rows_of(report, "steps")
    assert len(staggered["physics alone"]["values"]) == 2
    assert resetting["resets a step"]["values"] == [4]
    assert rows_of(report, "peers")[0]["mjlab"]["values"] == PEER["rates"]
    assert rows_of(report, "memory")[0]["overflow"] == "none"

    of_other_parts = ("score on Ant", "with a viewer")
    summary = [
        row for row in report["summary"] if not any(x in row["what"] for x in of_other_parts)
    ]
    reasons = {row["measured"] for row in summary if row["result"] == "not run"}
    assert reasons <= {"newton is not installed", "another program used the device"}
    assert all(f"| {row['what']} |" in done.stdout for row in report["summary"])
    path.with_suffix(".png").unlink()
    assert benchmark_script.main([f"--redraw={path}"]) == 0
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_rough_ground_is_timed_beside_flat_ground_and_the_peers_own_settings(
    tmp_path, device, benchmark_script
):
    options = {"options": {"iterations": 10, "cone": "mjCONE_ELLIPTIC"}}
    biped = {"robot": str(Humanoid.model), "dofs": 27}
    go1, g1 = (json.dumps(PEER | options | more) for more in ({}, biped))
    peer = tmp_path / "peer"
    peer.write_text(f"#!/bin/sh\ncase $* in *=G1*) echo '{g1}';; *) echo '{go1}';; esac\n")
    peer.chmod(0o755)
    command = [python_for(device), ROOT / "scripts" / "benchmark.py", f"--device={device}", *SMALL]
    command += [f"--mjlab-python={peer}", "--parts", "walking", "rough_peers"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "runs" / "benchmark" / f"{device}.json").read_text())
    assert len(rows_of(report, "walking")) == (9 if device == "cuda" else 5)
    cones = [row["simstate"] for row in rows_of(report, "rough_peers") if row[""] == "cone"]
    assert cones == ["mjCONE_ELLIPTIC"] * 2


@pytest.mark.cuda
@pytest.mark.parametrize(("part", "rows"), [("arms", 11), ("cameras", 3)])
def test_a_part_passes_its_own_checks_and_measures_every_row(tmp_path, part, rows):
    command = [python_for("cuda"), ROOT / "scripts" / "benchmark.py", *SMALL, "--parts", part]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "runs" / "benchmark" / "cuda.json").read_text())
    assert len(rows_of(report, part)) == rows


def test_a_failed_part_keeps_its_results_and_stops_no_other(
    benchmark_script, modules, monkeypatch, tmp_path
):
    path, results = tmp_path / "run.json", modules.results

    def breaks(options):
        measured = {f"step {ANT}": results.Readings([0.1, 0.9, 0.8])}
        yield results.Table("Steps", measured=measured | {f"start {ANT}": results.Readings([6])})
        assert "steps" in json.loads(path.read_text())["parts"]
        raise RuntimeError("it broke")

    monkeypatch.setitem(benchmark_script.PARTS, "steps", breaks)
    command = ["--device=cpu", f"--json={path}", "--tasks", ANT, "--parts", "steps", "peers"]
    assert benchmark_script.main(command) == 1
    report = json.loads(path.read_text())
    assert "it broke" in report["parts"]["steps"]["tables"][1]["errors"][0]
    assert "--mjlab-python" in rows_of(report, "peers")[0]["not run"]
    assert [row["result"] for row in report["summary"][:3]] == ["met", "not run", "missed"]


def test_jobs_are_timed_alone_and_fail_alone(tmp_path):
    (tmp_path / "jobs.py").write_text(FOUR_JOBS)
    command = [python_for("cpu"), tmp_path / "jobs.py"]
    output = subprocess.check_output(command, env=environment_for_tests())
    first, died, raised, last = json.loads(output)
    assert "died with code 3" in died[0] and "it broke" in raised[0]
    assert last["built"] <= first["began"]
    assert first["ended"] <= last["began"]


def test_growth_is_judged_by_its_steepest_stretch(modules):
    steepest = modules.scaling.steepest_exponent
    assert steepest([(1, 5), (16, 5), (64, 20)]) == pytest.approx(1)
    assert steepest([(1, 5), (16, 5), (32, 20), (64, 21)]) == pytest.approx(2)


def test_a_curves_score_weighs_each_recent_episode_alike(benchmark_script):
    rows = [("0", ""), ("1", "4.0"), ("3", "8.0"), *[("0", "")] * 9, ("1", "1.0")]
    curve = Curve([{"episodes": count, "return": mean} for count, mean in rows])
    scores = import_module("benchmarks.learning").smoothed(curve, "return")
    assert scores.tolist() == pytest.approx([float("nan"), 4, *[7] * 9, 8, 1], nan_ok=True)


def test_launches_are_grouped_by_what_they_are_for(modules):
    launches = modules.launches
    expected = {
        launches.BOOKKEEPING: "_check",
        launches.TORCH: "at::add",
        launches.SETTERS: "_write",
        launches.CONSTANTS: "_collect _pick set_conditional_if",
        launches.PHYSICS: "_kinematics memset32 _solve",
        launches.KINEMATICS: "_kinematics _pull_poses _push _kinematics _pull_links",
    }
    pairs = [(name, group) for group, names in expected.items() for name in names.split()]
    pairs[3:9] = [("_push", launches.HAND_OVER), *pairs[3:9], ("_pull", launches.HAND_OVER)]
    names = [f"{x}_0123abcd_cuda_kernel_forward" if x[0] == "_" else x for x, _ in pairs]
    assert launches.group_launches(names) == [group for _, group in pairs]
