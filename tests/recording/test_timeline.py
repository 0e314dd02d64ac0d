"""Seeking through a recorded episode, whose frames are compared with those of the live batch."""

import json
import shutil
from math import nan
from pathlib import Path

import numpy as np
import pytest
import torch

import simstate as ss
import stored_corrections  # noqa: F401
from helpers import MODES, Yard, assert_close, assert_same_bits, make, random_actions
from simstate.recording.listing import find_rows, sort_rows
from simstate.recording.reader import Reader, key_of
from simstate.recording.remake import remake_alone, remake_to_watch
from simstate.recording.replay import play_back
from simstate.recording.timeline import ReplayEnv, Timeline

STORED = Path(__file__).parents[1] / "stored"


class Trapped(Yard):
    """Its sizes and colours vary. An action of 7 springs the trap."""

    episode_length = 9

    def __init__(self, trap=None, drift=0.0):
        super().__init__(ending=0)
        self.trap, self.drift = trap, drift

    def build(self, builder):
        super().build(builder)
        builder.enable(["size", "color"], self.yard.box)
        self.touch = builder.add_contact("touch", self.yard.box)
        self.sprung = builder.add_field("sprung", dtype=bool)
        self.eye = builder.add_camera("eye", size=(8, 6), position=(0.4, 0, 0.3), target=(0, 0, 0))

    def reset(self):
        super().reset()
        self.yard.box.set_size(self.rng.uniform("size", 0.03, 0.05, shape=3))

    def act(self, action):
        super().act(action.clamp(-1, 1) + self.drift * (self.steps.value[:, None] == 3))
        self.yard.box.set_color(self.rng.uniform("color", shape=3))
        self.sprung.set(action[:, 0] == 7)
        if self.trap == "ctrl":
            self.yard.crawler.set_ctrl([0, nan], mask=self.sprung.value)
        if self.trap == "field":
            self.yard.goal.set([0, nan, 0], mask=self.sprung.value)

    def observe(self):
        observation = super().observe()
        if self.trap == "observation":
            observation["state"][:, 5] += torch.where(self.sprung.value, nan, 0)
        return observation


ss.register("tests/Trapped-v0", Trapped)


def state_of(env, env_id=0):
    return env.snapshot()[env_id].data.parts()


def record(path, steps, env_id=2, meddle=None, num_envs=4, recorder=(), **options):
    """Returns one env's live state at the start and after each step, and each step's results."""
    task = options.pop("task", "tests/Trapped-v0")
    base = make(task, num_envs, **{"device": "cpu", "on_fault": "ignore"} | options)
    env = ss.Recorder(base, path, **{"chunk_steps": 4} | dict(recorder))
    env.reset(seed=3)
    states, results = [state_of(base, env_id)], []
    for step, action in enumerate(random_actions(env, steps), 1):
        if meddle:
            meddle(step, base.task, action)
        _, reward, _, _, info = env.step(action)
        states.append(state_of(base, env_id))
        results.append((action, reward, info))
    env.close()
    return states, results


def watch(path, env_id=2, episode=0, task=None, is_complete=True, **changes):
    reader = Reader(path)
    alone = ReplayEnv(remake_to_watch(reader.manifest, task, changes), reader.manifest)
    table = reader.trajectories()
    row = find_rows(reader, table, env_id, episode)[-1]
    timeline = Timeline(alone, *reader.read([key_of(table, row)]))
    while is_complete and not timeline.is_complete:
        timeline.advance(4)
    return timeline, alone.env


def as_if_from_a_gpu(path):
    manifest = json.loads((path / "recording.json").read_text())
    manifest["setup"]["device_type"] = "cuda"
    (path / "recording.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_frame_is_the_live_batchs_in_any_order(tmp_path, mode, states):
    def meddle(step, task, action):
        task.bonus.set(step // 3)
        if step == 5:
            task.yard.box.set_linear_velocity([0, 0, 1])

    live, results = record(
        tmp_path, 9, meddle=meddle, recorder={"states": states}, autoreset_mode=mode
    )
    timeline, env = watch(tmp_path, is_complete=False)
    while not timeline.is_complete:  # seeking does not disturb the replay
        timeline.advance(2)
        timeline.seek(1)
    assert timeline.steps == range(10) and not timeline.problem
    last = 8 if mode is mode.SAME_STEP else 9
    for step in [*range(10), *range(9, -1, -1), 7, 2, 8]:
        frame = timeline.seek(step)
        assert frame.shown == min(step, last) and bool(frame.why_not_shown) == (step > last)
        assert_same_bits(state_of(env), live[frame.shown])
        assert env.task.bonus.value == max(frame.shown, 1) // 3
        if step:
            action, reward, info = results[step - 1]
            expected = {"reward": reward, "steps": info["steps"], "crane/tip": info["crane"]["tip"]}
            assert_same_bits(frame.results, {name: x[2] for name, x in expected.items()})
            assert_same_bits(frame.action["action"], action[2])
    assert timeline.series()["steps"][:, 0].tolist() == list(range(1, 10))


@pytest.mark.cuda
@pytest.mark.parametrize("task", ["simstate/PickClutter-v0", "simstate/QuadrupedRough-v0"])
def test_every_frame_is_that_of_a_batch_of_thousands(tmp_path, task):
    """It is watched on the GPU from a replay, and on a CPU from the stored states."""
    batch = {"env_id": 1234, "num_envs": 4096, "task": task, "device": "cuda"}
    for states in (False, True):
        path = tmp_path / str(states)
        live, _ = record(path, 40, **batch, recorder={"states": states, "env_ids": [0, 1234]})
        timeline, env = watch(path, 1234, **{"device": "cpu"} if states else {})
        assert len(timeline.steps) > 3 and bool(timeline.problem) == states
        for step in [*timeline.steps, *timeline.steps[::-1]]:
            assert timeline.seek(step).shown == step
            found, expected = state_of(env), live[step]
            if states:  # the other engine keeps other things, and lays out its sensors otherwise
                names = [x for x in expected if not x.startswith(("engine/", "readings/"))]
                found, expected = ({name: x[name] for name in names} for x in (found, expected))
            assert_same_bits(found, expected)


def test_a_frame_gives_the_live_links_contacts_and_pictures(tmp_path):
    seen = []

    def look(task, env_id):
        tip = task.yard.crane.links_map["tip"]
        return [x[env_id] for x in (tip.state, task.touch.force, task.eye.rgb, task.yard.box.size)]

    def meddle(step, task, action):
        seen.append(look(task, 2))
        action[2, 1] = nan if step == 6 else 0

    record(tmp_path, 6, meddle=meddle)
    timeline, env = watch(tmp_path)
    for step in (5, 1, 4):
        timeline.seek(step)
        assert_same_bits(look(env.task, 0), seen[step])
    assert not torch.equal(seen[1][2], seen[4][2])


def spring(step, task, action):
    action[2, 0] = 7 if step == 4 else 0


def spoil_the_action(step, task, action):
    action[2, 3] = nan if step == 4 else 0


def spoil_a_joint(step, task, action):
    if step == 4:
        task.yard.crane.set_qvel([nan], joints=["swing"], env_ids=[2])


@pytest.mark.parametrize(
    ("meddle", "trap", "fault", "cause", "without_a_replay"),
    [
        (spoil_the_action, None, "ACTION", "action[3] is nan", "action[3] is nan"),
        (spoil_a_joint, None, "STATE", "qvel/crane is nan in swing (hinge)", "qvel/crane is nan"),
        (spring, "ctrl", "STATE", "ctrl/crawler is nan in ", "has been replaced"),
        (spring, "field", "TASK", "act() wrote NaN to the field 'goal'", "the task gave a NaN"),
        (spring, "observation", "TASK", "observation['state'] at index 5", "the task gave a NaN"),
    ],
)
def test_a_fault_shows_the_last_finite_state_and_its_cause(
    tmp_path, meddle, trap, fault, cause, without_a_replay
):
    recorder = {"faults_only": True, "states": True}
    live, _ = record(tmp_path, 6, meddle=meddle, trap=trap, recorder=recorder)
    for expected in (cause, without_a_replay):
        timeline, env = watch(tmp_path, device="cpu")
        frame = timeline.seek(timeline.steps[-1])
        assert (frame.step, frame.shown, frame.fault) == (4, 3, ss.Fault[fault])
        assert expected in frame.causes[0] and "fault replaced" in frame.why_not_shown
        assert_same_bits(state_of(env), live[3])
        assert not timeline.seek(3).fault and not timeline.seek(3).causes
        as_if_from_a_gpu(tmp_path)


@pytest.mark.parametrize("states", [False, True])
def test_a_replay_that_differs_is_never_shown(tmp_path, states):
    def meddle(step, task, action):
        if step == 8:  # which stores the state again
            task.yard.box.set_linear_velocity([0, 0, 1])

    live, _ = record(tmp_path, 9, meddle=meddle, recorder={"states": states})
    timeline, env = watch(tmp_path, drift=0.01)
    assert "differs at step 4 in the state" in timeline.problem
    for step in (3, 4, 6, 8, 9):
        frame = timeline.seek(step)
        assert frame.shown == (step if states or step > 7 else 3)
        assert ("steps" in frame.results) == (step in (3, 8, 9))
        assert_same_bits(state_of(env), live[frame.shown])
    assert np.isnan(timeline.series()["steps"][3:7]).all()


@pytest.mark.parametrize("states", [False, True])
def test_a_gpus_recording_is_shown_on_a_cpu_without_a_step(tmp_path, monkeypatch, states):
    live, results = record(tmp_path, 5, recorder={"states": states})
    as_if_from_a_gpu(tmp_path)
    monkeypatch.delattr("simstate.vector.env.TaskVectorEnv.step")
    timeline, env = watch(tmp_path, device="cpu")
    assert "recorded on cuda" in timeline.problem
    for step in (5, 2):
        frame = timeline.seek(step)
        assert frame.shown == (step if states else 0)
        assert_same_bits(state_of(env), live[frame.shown])
        assert_same_bits(frame.results, {"reward": results[step - 1][1][2]})


def test_playback_has_the_recorded_sizes(tmp_path):
    live, _ = record(tmp_path, 2, recorder={"states": True})
    reader = Reader(tmp_path)
    env = remake_alone(reader.manifest, None, {"device": "cpu"}, only_draws=True)
    env.reset(seed=0)
    for step in play_back(env, reader.manifest.provenance, *reader.read([(2, 0, 0)])):
        assert_same_bits(state_of(env), live[step.step])


def test_an_episode_begins_again_after_a_lost_chunk(tmp_path):
    def meddle(step, task, action):
        if step == 7:
            task.yard.box.set_linear_velocity([0, 0, 1])

    live, _ = record(tmp_path, 9, meddle=meddle, recorder={"chunk_steps": 2})
    (tmp_path / "chunk-000001.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="are lost"):
        timeline, env = watch(tmp_path)
    assert timeline.steps == range(6, 10)
    assert timeline.seek(8).shown == 8
    assert_same_bits(state_of(env), live[8])


def test_a_start_that_is_not_finite_is_not_shown(tmp_path):
    def meddle(step, task, action):
        task.yard.crane.set_qpos([nan], joints=["swing"], env_ids=[2])

    record(tmp_path, 1, meddle=meddle)
    timeline, env = watch(tmp_path)
    assert [timeline.seek(step).shown for step in timeline.steps] == [None, None]
    assert timeline.seek(1).causes == ["qpos/crane is nan in swing (hinge)"]
    assert env.task.yard.crane.qpos.isfinite().all()


@pytest.mark.parametrize("name", ["v1", "v2", "v3", "v2-target", "v3-target", "v4-relay"])
def test_each_released_format_replays_to_its_end(name):
    task = "stored_task:stored/" + ("Target-v0" if "target" in name else "Ball-v0")
    task = "relay:stored/Relay-v0" if "relay" in name else task
    timeline, _ = watch(STORED / f"recording-{name}", 1, task=task)
    assert not timeline.problem and timeline.replayed == timeline.steps[-1] > 0
    steps = timeline.steps[: -1 if "target" in name else None]  # which resets in the same step
    assert [timeline.seek(step).shown for step in steps] == list(steps)


def test_the_states_of_mujoco_warp_are_shown_by_the_other_engine(tmp_path):
    path = shutil.copytree(STORED / "recording-v1-winch", tmp_path / "run")
    as_if_from_a_gpu(path)
    timeline, env = watch(path, 1, task="stored_task:stored/Winch-v0", device="cpu")
    (trajectory,) = Reader(path).read([(1, 0, 0)])
    assert env.scene.engine == "mujoco" and timeline.seek(5).shown == 5
    qpos = trajectory["steps/state/qpos/winch"][4]
    assert_same_bits(env.task.winch.qpos[0], qpos)
    heights = [link.pose.p[0, 2] for link in env.task.winch.links_map.values()]
    assert_close(heights, qpos + 0.099, atol=1e-7)


def test_a_terrain_of_mujoco_warp_is_shown_by_the_other_engine(tmp_path):
    options = {"task": "simstate/QuadrupedRough-v0", "engine": "mujoco_warp"}
    live, _ = record(tmp_path, 2, recorder={"states": True}, **options)
    as_if_from_a_gpu(tmp_path)
    timeline, env = watch(tmp_path, device="cpu")
    assert env.scene.engine == "mujoco" and timeline.seek(2).shown == 2
    names = [name for name in live[2] if not name.startswith(("engine/", "readings/"))]
    assert_same_bits(*({name: x[name] for name in names} for x in (state_of(env), live[2])))

    manifest = json.loads((tmp_path / "recording.json").read_text())
    manifest["origin"]["model"]["terrain_heights"] = "of another terrain"
    (tmp_path / "recording.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="differs in terrain_heights$"):
        watch(tmp_path, device="cpu")


@pytest.mark.parametrize("name", ["prop", "lid", "attribute"])
@pytest.mark.filterwarnings("ignore")
def test_a_recording_from_before_a_correction_shows_its_stored_states(name):
    path = STORED / "corrected" / name / "recording"
    timeline, env = watch(path, 1)
    (trajectory,) = Reader(path).read([(1, 0, 0)])
    for step in (4, 1):
        assert timeline.seek(step).shown == step
        assert_same_bits(env.task.robot.qpos[0], trajectory["steps/state/qpos/robot"][step - 1])


def test_episodes_are_ordered_with_faults_first():
    table = {"fault": [0, 0, 2, 0, 1], "take": [5, 0, 9, 3, 1], "reward": [1, 3, 2, 0, 4]}
    table = {name: np.array(column) for name, column in table.items()}
    assert sort_rows(table, np.arange(5), "faults first").tolist() == [4, 2, 1, 3, 0]
    assert sort_rows(table, np.array([0, 1, 3]), "lowest return").tolist() == [3, 0, 1]
