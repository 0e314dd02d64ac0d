"""Rewards and ends for each agent, against the same rules written for one env in plain Python."""

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from pyarrow import parquet

import robots
import simstate as ss
from helpers import assert_same_bits, make, play
from relay import RUNNERS, Panel, Relay, draw_actions, record
from simstate import control
from simstate.cli.main import main

RELAY = "stored/Relay-v0"
KEYS = ("reward", "terminated", "truncated", "active")


def strides(ann, bob, cyd=0.25, quit=0):
    """An action for one env."""
    return {"ann": [[ann]], "bob": [[bob]], "cyd": {"stride": [[cyd]], "quit": [quit]}}


def own(info, key):
    return [info["agents"][name][key].item() for name in RUNNERS]


class Race:
    """One episode of `Relay`."""

    def __init__(self, places):
        self.places = dict(zip(RUNNERS, np.float32(places), strict=True))
        self.running = list(RUNNERS)
        self.steps = 0

    def step(self, action, env):
        self.steps += 1
        found = dict.fromkeys(RUNNERS, (0, False, False, False))
        for name in list(self.running):
            stride = np.float32(
                (action[name]["stride"] if name == "cyd" else action[name])[env].item()
            )
            self.places[name] += stride
            quits = name == "cyd" and action["cyd"]["quit"][env].item() == 1
            found[name] = (stride, self.places[name] >= 1, quits or self.steps == 6, True)
            if any(found[name][1:3]):
                self.running.remove(name)
        return found


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_agent_and_the_env_end_as_the_rules_say(mode, device):
    env = make(RELAY, 16, autoreset_mode=mode, device=device)
    races = [Race(row[:3].tolist()) for row in env.reset(seed=3)[0]["critic"]]
    ends = set()
    for action in draw_actions(env, 25):
        action["ann"], action["bob"] = action["ann"].abs(), action["bob"] + 0.25
        observation, reward, terminated, truncated, info = env.step(action)
        for i, race in enumerate(races):
            only_resets = not race.running
            expected = race.step(action, i)
            found = {x: tuple(info["agents"][x][key][i].item() for key in KEYS) for x in RUNNERS}
            assert found == expected
            taking_part = [each for each in expected.values() if each[3]]
            is_over = not race.running and not only_resets
            assert reward[i].item() == sum((x[0] for x in expected.values()), np.float32(0))
            assert terminated[i] == (is_over and all(x[1] for x in taking_part))
            assert truncated[i] == (is_over and any(x[2] for x in taking_part))
            ends.add((terminated[i].item(), truncated[i].item(), len(taking_part)))
            if only_resets or (is_over and mode == "SameStep"):
                races[i] = Race(observation["critic"][i, :3].tolist())
        if mode == "SameStep":
            assert_same_bits(
                info["final_info"]["agents"]["bob"]["reward"], info["agents"]["bob"]["reward"]
            )
    assert ends >= {(True, False, 1), (True, False, 2), (False, True, 1), (False, False, 2)}


def test_an_agent_that_has_left_has_no_say_and_a_snapshot_remembers_it(device):
    env, other = (make(RELAY, 1, on_fault="raise", device=device) for _ in range(2))
    env.reset(seed=0)
    info = env.step(strides(1.0, 0.0, quit=1))[4]
    assert own(info, "terminated") == [True, False, False] == own(info, "truncated")[::-1]
    other.restore(env.snapshot())
    assert [other.task.is_active(name).item() for name in RUNNERS] == [False, True, False]

    result = other.step(strides(torch.nan, 0.125, cyd=torch.inf))
    assert_same_bits(result, env.step(strides(0.5, 0.125, cyd=1.0)))
    observation, reward, *_, info = result
    assert observation["critic"][0, 3:6].tolist() == [0, 0.125, 0.25]  # as near to 0 as may be
    assert own(info, "reward") == [0, 0.125, 0] and reward == 0.125 and not info["fault"]
    assert env.reset()[0]["critic"][0, 6:].all()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.filterwarnings("error:compile=True")
def test_a_controller_confined_to_its_agents_envs_holds_the_last_target(
    compile, device, monkeypatch
):
    class Posing(ss.Task):
        timestep, substeps, episode_length = 0.005, 10, 50
        possible_agents = ("arm", "judge")

        def build(self, builder):
            self.arm = robots.add(builder, "ur5", self_collision=False)
            self.controller = control.JointPosition(builder, self.arm)
            self.leaves = builder.add_field("leaves", dtype=bool)
            self.action_space = Dict(arm=self.controller.action_space, judge=Box(0, 1, ()))

        def act(self, action):
            with self.scene.only(self.is_active("arm")):
                self.controller.apply(action["arm"])
            self.leaves.set(action["judge"] > 0.5)

        def evaluate(self):
            return ss.Outcome(terminated={"arm": self.leaves.value, "judge": False})

        def observe(self):
            return self.arm.qpos

    if device == "cpu":  # which would spend most of the time in a C++ compiler
        monkeypatch.setattr("simstate.vector.fusion.program.compile_graph", lambda graph, *_: graph)
    env = make(Posing, 2, device=device, compile=compile)
    home = env.reset(seed=0)[0]
    env.step({"arm": home + 0.1, "judge": [1.0, 0.0]})
    for _ in range(20):
        qpos = env.step({"arm": home - 0.1, "judge": [0.0, 0.0]})[0]
    assert np.allclose((qpos - home).cpu(), [[0.1], [-0.1]], atol=0.01)


def test_a_fault_terminates_the_agents_that_were_left(device):
    env = make(RELAY, 1, on_fault="ignore", device=device)
    env.reset(seed=0)
    env.step(strides(1.0, 0.0))
    _, reward, terminated, _, info = env.step(strides(0.0, torch.nan, quit=1))
    assert terminated and reward == 0 and info["fault"] == ss.Fault.ACTION
    assert own(info, "terminated") == own(info, "active") == [False, True, True]
    assert own(info, "reward") == [0, 0, 0] and not any(own(info, "truncated"))


def test_a_nan_in_one_agents_reward_is_a_fault():
    class Spoiled(Relay):
        def evaluate(self):
            return ss.Outcome({"ann": 1.0, "bob": 1 / self.stride.value[:, 1], "cyd": 2})

    env = make(Spoiled, 1, on_fault="ignore")
    env.reset(seed=0)
    assert own(env.step(strides(0.0, 0.5))[4], "reward") == [1, 2, 2]
    info = env.step(strides(0.0, 0.0))[4]
    assert info["fault"] == ss.Fault.TASK and own(info, "reward") == [0, 0, 0]


def test_shared_values_count_for_every_agent_and_once_for_the_env():
    class Team(Relay):
        def evaluate(self):
            return ss.Outcome(self.stride.value[:, 0], self.quit.value)

    env = gym.vector.VectorWrapper(make(Team, 1, autoreset_mode="Disabled"))
    env.reset(seed=0)
    for quit in (0, 1, 0):  # an env that has ended can be stepped on, as any other
        _, reward, terminated, _, info = env.step(strides(0.5, 0.0, quit=quit))
        assert own(info, "reward") == [0.5] * 3 and reward == 0.5
        assert own(info, "terminated") == [quit] * 3 and terminated == quit


def test_any_env_repeats_alone(device):
    def run(num_envs, env_offset=0, seed=1):
        env = make(RELAY, num_envs, env_offset=env_offset, device=device)
        env.reset(seed=seed)
        return play(env, draw_actions(env, 15, env_offset))

    batch = run(5)
    assert_same_bits(run(1, 3), batch, rows=0, expected_rows=3)
    assert not torch.equal(run(5, seed=2)[0][0]["critic"], batch[0][0]["critic"])


def outcome(**fields):
    return {"evaluate": lambda self: ss.Outcome(**fields)}


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        (Relay, {"possible_agents": "ann"}, "must be a tuple of names"),
        (Relay, {"possible_agents": ("ann", "bob")}, "a Dict with one key for each"),
        (Relay, {"possible_agents": (*RUNNERS, "ann")}, "a Dict with one key for each"),
        (Relay, {"action_space": Box(0, 1)}, "a Dict with one key for each"),
        (Relay, {"possible_agents": ["_a"], "action_space": Dict(_a=Box(0, 1))}, "have '_a'"),
        (Relay, outcome(reward={"ann": 0.0}), "Outcome.reward must have a key for each"),
        (Relay, outcome(terminated=dict.fromkeys(RUNNERS, 1)), r"terminated\['ann'\] must have dt"),
        (Relay, outcome(reward=dict.fromkeys(RUNNERS, [0.0] * 3)), r"\['ann'\] must have shape"),
        (Relay, outcome(info={"agents": torch.zeros(2)}), "cannot have the key 'agents'"),
        (Relay, {"observe": lambda self: self.is_active("dan")}, "has no agent 'dan'"),
        (Panel, outcome(reward={"arm": 0.0}), "Outcome.reward cannot be a dict, unless"),
    ],
)
def test_a_mistake_in_the_task_is_named(base, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(type("Bad", (base,), changes), 2)


def test_recordings_and_data_sets_hold_each_agents_results(tmp_path, capsys, monkeypatch, device):
    _, results = record(RELAY, tmp_path / "run", device=device)
    episode = ss.Recording(tmp_path / "run").episodes[0]
    infos = [info["agents"] for *_, info in results[: episode.length]]
    seen = {x: {k: torch.stack([info[x][k][0] for info in infos]) for k in KEYS} for x in RUNNERS}
    assert_same_bits(episode.agents, seen)
    assert not episode.agents["cyd"]["active"].all()

    for format in ("minari", "lerobot"):
        paths = (str(tmp_path / name) for name in ("run", format))
        assert main(["export", *paths, f"--format={format}"]) == 0
    stored = minari.MinariDataset(tmp_path / "minari/data")[0].infos["agents"]
    assert_same_bits(stored, seen, rows=slice(1, None), expected_rows=...)
    frames = parquet.read_table(next((tmp_path / "lerobot/data").glob("*/*"))).to_pydict()
    assert frames["next.agents.bob.reward"][: episode.length] == seen["bob"]["reward"].tolist()

    def swapped(self, evaluate=Relay.evaluate):
        true = evaluate(self)
        reward = true.reward | {"ann": true.reward["bob"], "bob": true.reward["ann"]}
        return ss.Outcome(reward, true.terminated, true.truncated)

    monkeypatch.setattr(Relay, "evaluate", swapped)
    assert main(["replay", str(tmp_path / "run"), "--env=0", "--episode=0"]) == 1
    assert "differed at step 1: agents/ann/reward" in capsys.readouterr().out
