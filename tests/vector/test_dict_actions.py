"""`Dict` action spaces, in the env and in all that handles its actions."""

import json

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.utils.env_checker import check_env
from pyarrow import parquet

import simstate as ss
from helpers import assert_same_bits, leaves, make, no_host_sync, play
from relay import Panel, draw_actions, record
from simstate.cli.main import main
from simstate.recording.reader import Reader
from simstate.recording.remake import remake_to_watch
from simstate.recording.timeline import ReplayEnv, Timeline
from simstate.vector.results import map_tensors

PANEL = "tests/Panel-v0"


def side_by_side(action):
    """`(n, 8)`, as the task observes it."""
    parts = [torch.as_tensor(x).cpu() for x in leaves(action)]
    return torch.cat([x.reshape(len(x), -1).float() for x in parts], dim=1)


def test_the_task_gets_every_part_as_tensors_or_arrays_gave_it(device):
    env, as_numpy = (make(PANEL, 4, device=device, output=x) for x in ("torch", "numpy"))
    assert env.graph == (device == "cuda")
    env.reset(seed=0), as_numpy.reset(seed=0)
    env.action_space.seed(0)
    for action in (*draw_actions(env, 2), env.action_space.sample()):
        observation = env.step(action)[0]
        assert_same_bits(observation[:, :8], side_by_side(action))
        assert_same_bits(as_numpy.step(action)[0], observation)


@pytest.mark.filterwarnings("ignore:.*(infinity|alternative render)")
def test_the_single_env_takes_one_action():
    env = gym.make(PANEL, device="cpu")
    check_env(env.unwrapped, skip_render_check=True)
    action = {
        "arm": [0.5, 1],
        "hand": {"twist": 0.25, "grip": -1},
        "lamps": [1, 0],
        "tools": [0, 4],
    }
    observation, reward, *_ = env.step(action)
    assert observation[:8].tolist() == [0.5, 1, -1, 0.25, 1, 0, 0, 4] and reward == -0.5


def test_a_nan_in_any_part_ends_that_env_alone(device):
    env, healthy = (make(PANEL, 4, device=device, on_fault="ignore") for _ in range(2))
    env.reset(seed=0), healthy.reset(seed=0)
    (action,) = draw_actions(env, 1)
    expected = healthy.step(action)
    action["arm"][1, 1] = torch.nan
    action["hand"]["twist"][3] = torch.inf
    found = env.step(action)
    assert found[4]["fault"].tolist() == [0, ss.Fault.ACTION] * 2
    assert found[2].tolist() == [False, True] * 2
    assert_same_bits(found, expected, rows=[0, 2])


def test_an_action_that_is_no_choice_ends_that_env_alone_and_never_reaches_act(device):
    class Indexing(Panel):
        def act(self, action):
            torch.nn.functional.one_hot(action["tools"][:, 1], 5)  # which asserts on a GPU
            super().act(action)

    env, healthy = (make(Indexing, 8, device=device, on_fault="ignore") for _ in range(2))
    env.reset(seed=0), healthy.reset(seed=0)
    (action,) = draw_actions(env, 1)
    action["hand"]["grip"][6:] = torch.tensor([-1, 1])
    action["tools"][6:] = torch.tensor([[0, 0], [1, 4]])
    expected = healthy.step(action)
    action["hand"]["grip"][:2] = torch.tensor([-2, 2])
    action["lamps"][2, 1] = 2
    action["tools"][3:6] = torch.tensor([[2, 0], [0, 5], [0, 2**32]])
    found = env.step(action)
    assert found[4]["fault"].tolist() == [ss.Fault.ACTION] * 6 + [0, 0]
    assert found[2].tolist() == [True] * 6 + [False] * 2
    assert_same_bits(found, expected, rows=[6, 7])


def test_a_recording_names_the_entry_that_was_no_choice(tmp_path, device):
    env = ss.Recorder(gym.make_vec(PANEL, 2, device=device), tmp_path)
    env.reset(seed=0)
    good, bad = draw_actions(env.unwrapped, 2)
    bad["tools"][1, 1] = -1
    seen = env.step(good)[0]
    with pytest.warns(RuntimeWarning, match=r"no choice of its space, in env 1 \(episode 0\)"):
        env.step(bad)
        env.close()
    reader = Reader(tmp_path)
    alone = ReplayEnv(remake_to_watch(reader.manifest, None, {}), reader.manifest)
    timeline = Timeline(alone, *reader.read([(1, 0, 0)]))
    timeline.advance(2)
    assert timeline.seek(2).causes == ["action/tools[1] is -1, and its choices are 0 to 4"]
    assert not timeline.problem
    assert_same_bits(alone.env.task.observe(), seen[1:])


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x["arm"], TypeError, r"a dict with the keys \['arm', 'hand', .*got Tensor"),
        (lambda x: x | {"leg": 0}, ValueError, "must have the keys .* got .*'leg'"),
        (lambda x: x | {"hand": {}}, ValueError, r"action\['hand'\] must have the keys \['grip'"),
        (lambda x: x | {"tools": x["arm"]}, TypeError, r"action\['tools'\] is discrete"),
        (lambda x: x | {"tools": x["tools"][0]}, ValueError, r"\['tools'\] must have shape \(2, 2"),
    ],
)
def test_a_bad_action_is_refused_by_its_key_and_changes_nothing(spoil, error, message):
    env = make(PANEL, 2)
    env.reset(seed=0)
    before = [
        env.snapshot().data.rows,
        *map(torch.clone, leaves(env.runner.episodes.actions.value)),
    ]
    with pytest.raises(error, match=message):
        env.step(spoil(draw_actions(env, 1)[0]))
    assert_same_bits([env.snapshot().data.rows, env.runner.episodes.actions.value], before)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"a": Discrete(2)}, "or a gymnasium.spaces.Dict"),
        (Dict({"a": Tuple([Discrete(2)])}), r"action_space\['a'\] must be the Box"),
        (Dict({"a": Dict()}), r"action_space\['a'\] is an empty Dict"),
        (Dict({"a/b": Discrete(2)}), "cannot have the key 'a/b'"),
        (Dict({0: Discrete(2)}), "cannot have the key 0"),
        (Dict({"a": Box(0, 1, (0,))}), "has no entries"),
    ],
)
def test_a_space_that_cannot_be_held_is_refused(space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(type("Bad", (Panel,), {"action_space": space}), 1)


@pytest.mark.parametrize("task", [PANEL, "stored/Relay-v0"])
def test_a_captured_rollout_equals_its_steps(task, device):
    env, plain = (make(task, 5, device=device, graph=x) for x in (None, False))
    env.reset(seed=0), plain.reset(seed=0)
    actions = draw_actions(env, 4)
    rollout = env.capture(lambda: play(env, actions))
    for _ in range(4):
        assert_same_bits(rollout(), play(plain, actions))


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("task", [PANEL, "stored/Relay-v0"])
def test_a_step_is_one_graph_and_never_waits(task, compile):
    options = {"device": "cuda", "autoreset_mode": "SameStep"}
    env = make(task, 64, graph=True, compile=compile, **options)
    eager = make(task, 64, graph=False, **options)
    env.reset(seed=0), eager.reset(seed=0)
    actions = draw_actions(env, 14)
    with no_host_sync():
        results = play(env, actions)
    assert_same_bits(results, play(eager, actions))


@pytest.mark.filterwarnings("error:compile=True")
@pytest.mark.parametrize("task", [PANEL, "stored/Relay-v0"])
def test_the_reordered_hooks_give_the_same_results(task, monkeypatch):
    monkeypatch.setattr("simstate.vector.fusion.program.compile_graph", lambda graph, *_: graph)
    fused, plain = (make(task, 5, device="cpu", compile=x) for x in (True, False))
    fused.reset(seed=0), plain.reset(seed=0)
    actions = draw_actions(plain, 14)
    assert_same_bits(play(fused, actions), play(plain, actions))


def test_a_recording_holds_and_replays_every_part(tmp_path, capsys, monkeypatch, device):
    actions, results = record(PANEL, tmp_path, device=device)
    episode = ss.Recording(tmp_path).episodes[4]
    assert (episode.env_id, episode.number, episode.agents) == (1, 1, {})
    steps = range(6, 11)  # after five steps and the one that resets
    assert episode.actions["hand"]["grip"].dtype == np.int64
    given = torch.stack([side_by_side(actions[step])[1] for step in steps])
    assert_same_bits(side_by_side(episode.actions), given)
    assert_same_bits(episode.observations()[1:], torch.stack([results[x][0][1] for x in steps]))
    command = ["replay", str(tmp_path), "--env=1", "--episode=1"]
    assert main(command) == 0 and "matched: all 5 steps" in capsys.readouterr().out

    monkeypatch.setattr(Panel, "action_space", Dict({**Panel.action_space, "leg": Discrete(2)}))
    assert main(command) != 0 and "has the parts ['action/arm'" in capsys.readouterr().err


def test_data_sets_hold_every_part(tmp_path):
    actions, _ = record(PANEL, tmp_path / "run", steps=5)
    given = torch.stack([side_by_side(action)[0] for action in actions])
    for format in ("minari", "lerobot"):
        paths = (str(tmp_path / name) for name in ("run", format))
        assert main(["export", *paths, f"--format={format}"]) == 0

    dataset = minari.MinariDataset(tmp_path / "minari/data")
    assert dataset.action_space == Panel.action_space
    assert_same_bits(side_by_side(dataset[0].actions), given)
    assert dataset[0].actions["lamps"].dtype == np.int8

    frames = parquet.read_table(next((tmp_path / "lerobot/data").glob("*/*"))).to_pydict()
    assert frames["action"][:5] == given.tolist()
    feature = json.loads((tmp_path / "lerobot/meta/info.json").read_text())["features"]["action"]
    assert feature["names"][:4] == ["arm.0", "arm.1", "hand/grip.0", "hand/twist.0"]


def test_random_actions_lie_in_the_space_and_differ_between_parts():
    env = make("stored/Relay-v0", 64, device="cpu")
    action = map_tensors(torch.Tensor.numpy, draw_actions(env, 1)[0])
    assert action in env.action_space and (action["ann"] != action["bob"]).all()


def test_the_commands_run_and_verify_such_a_task(capsys):
    assert main(["run", "relay:stored/Relay-v0", "--num-envs=2", "--steps=8"]) == 0
    assert "state hash" in capsys.readouterr().out
    report = ss.verify("relay:stored/Relay-v0", num_envs=4, steps=9)
    assert report.ok, report
