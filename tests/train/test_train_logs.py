"""The logs of a run, as TensorBoard and Weights & Biases read them."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from learning import SMALL, curve_of, run_script, script, start_script

FLAGS = [*SMALL, "--device=cpu"]
WITH_WANDB_WATCHED = """
import runpy, sys, wandb
start = wandb.init
def init(**options):
    run = start(**options)
    log, finish = wandb.log, wandb.finish
    wandb.log = lambda data, step: (print("logged", step, data), log(data, step=step))
    wandb.finish = lambda **how: (print("ended", run.project, run.name, how), finish(**how))
wandb.init = init
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def assert_tensorboard_shows_the_curve(folder):
    events, curve = EventAccumulator(str(folder)).Reload(), curve_of(folder)
    names = set(curve[0]) - {"iteration", "weights_sha256"}
    assert set(events.Tags()["scalars"]) == names | {"steps_per_second"}
    for name in names:
        rows = [row for row in curve if row[name]]
        assert [x.step for x in events.Scalars(name)] == [int(row["iteration"]) for row in rows]
        values = [float(row[name]) for row in rows]
        assert [x.value for x in events.Scalars(name)] == pytest.approx(values, rel=1e-6)


def test_each_iteration_is_shown_once_after_a_stop_and_only_of_the_newest_run(tmp_path):
    def fail_late(run, env, ppo):
        if run.iteration == 5:
            raise RuntimeError("it broke")
        return script().iterate(run, env, ppo)

    flags = [*FLAGS, "--checkpoint-every=3", "--out", tmp_path]
    assert run_script(*flags, "--iterations=7", iterate=fail_late) == 1
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("value_loss")) == 5
    assert run_script("--resume", "--out", tmp_path) == 0
    assert_tensorboard_shows_the_curve(tmp_path)

    (tmp_path / "events.out.tfevents.mine").touch()
    assert run_script(*flags, "--overwrite", "--seed=1", "--iterations=4") == 0
    assert len(list(tmp_path.glob("events.*"))) == 2
    (tmp_path / "events.out.tfevents.mine").unlink()
    assert_tensorboard_shows_the_curve(tmp_path)


def test_a_run_without_event_files_gets_its_whole_curve(tmp_path):
    assert run_script(*FLAGS, "--iterations=3", "--logger=none", "--out", tmp_path) == 0
    assert not list(tmp_path.glob("events.*"))
    assert run_script("--resume", "--iterations=5", "--out", tmp_path) == 0
    assert_tensorboard_shows_the_curve(tmp_path)


def test_wandb_gets_each_iteration(tmp_path):
    pytest.importorskip("wandb")
    env = {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_PROJECT": "mine"}
    flags = [*FLAGS, "--iterations=3", "--logger=wandb", "--out", tmp_path / "pole"]
    with start_script(*flags, launcher=["-c", WITH_WANDB_WATCHED], env=env) as child:
        lines = child.communicate()[0].splitlines()
    assert child.returncode == 0 and "ended mine pole {}" in lines
    for row in curve_of(tmp_path / "pole"):
        assert f"logged {row['iteration']} {{'value_loss': {row['value_loss']}}}" in lines
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert_tensorboard_shows_the_curve(tmp_path / "pole")


def test_without_wandb_the_error_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert run_script(*FLAGS, "--logger=wandb", "--out", tmp_path / "run") == 1
    assert "pip install 'simstate[wandb]'" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
