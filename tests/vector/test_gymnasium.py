import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import ArrayConversion, NormalizeObservation, RecordEpisodeStatistics

import simstate as ss
from forks import python_for
from helpers import (
    MODES,
    TASKS,
    Yard,
    assert_same_bits,
    in_new_process,
    make,
    random_actions,
    shrink_pictures,
)
from simstate.vector import registration
from simstate.vector.results import map_tensors

SEEDS = [5, 1, 5]


def native_and_sync(task, mode, physics):
    options = {"episode_length": 5, **physics}
    native = make(task, len(SEEDS), autoreset_mode=mode, **options)
    return native, SyncVectorEnv([lambda: gym.make(task, **options)] * 3, autoreset_mode=mode)


def as_numpy(env):
    return ArrayConversion(env, env_xp=torch, target_xp=np, target_device="cpu")


def assert_same_info(info, expected, valid):
    """Under Gymnasium's masks. It leaves out a key that no env has."""
    assert set(expected) <= set(info)
    for key in (key for key in info if not key.startswith("_")):
        mask = expected.get(f"_{key}", np.zeros(3, bool))
        assert_same_bits(info[f"_{key}"][valid], mask[valid])
        if key == "final_obs":
            for env in np.flatnonzero(mask):
                row = map_tensors(lambda rows, env=env: rows[env], info[key])
                assert_same_bits(row, expected[key][env])
        elif isinstance(info[key], dict):
            assert_same_info(info[key], expected.get(key, {}), mask)
        elif key in expected:
            np.testing.assert_array_equal(info[key].cpu().numpy()[mask], expected[key][mask])


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("task", [*TASKS, "tests/Yard-v0"])
def test_check_env_passes(task, device, monkeypatch):
    if device == "cpu":
        shrink_pictures(monkeypatch)
    env = gym.make(task, device=device)
    check_env(env)
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space and not isinstance(env, gym.vector.VectorEnv)


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", [*TASKS, "tests/Yard-v0"])
def test_the_native_env_equals_a_sync_vector_env(task, mode, physics):
    native, sync = native_and_sync(task, mode, physics)
    assert native.observation_space == sync.observation_space
    assert native.action_space == sync.action_space
    assert_same_bits(native.reset(seed=SEEDS), sync.reset(seed=SEEDS))
    for action in random_actions(native, 14):
        observation, reward, *flags, info = native.step(action)
        *expected, expected_info = sync.step(action.cpu().numpy())
        assert_same_bits((observation, reward.double(), *flags), expected)
        assert_same_info(info, expected_info, np.ones(3, bool))
        done = expected[2] | expected[3]
        if mode is AutoresetMode.DISABLED and done.any():
            assert_same_bits(*(env.reset(options={"reset_mask": done}) for env in (native, sync)))
    assert native.episode.min() >= 2


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_wrappers_work_as_on_gymnasiums_own_env(mode, device):
    native, sync = native_and_sync("simstate/Ant-v0", mode, {"device": device})
    actions = random_actions(native, 13).cpu().numpy()
    envs = [RecordEpisodeStatistics(env) for env in (as_numpy(native), sync)]
    if mode is AutoresetMode.NEXT_STEP:  # the only autoreset that NormalizeObservation allows
        envs = [NormalizeObservation(env) for env in envs]
    assert_same_bits(*(env.reset(seed=SEEDS) for env in envs))
    lengths = []
    for action in actions:
        (observation, *_, info), (expected, *_, expected_info) = (env.step(action) for env in envs)
        assert_same_bits(observation, expected)
        if "episode" in expected_info:
            assert_same_bits(info["episode"]["r"], expected_info["episode"]["r"])
            lengths += info["episode"]["l"][info["_episode"]].tolist()
    assert len(lengths) >= 6 and max(lengths) == 5


def test_make_and_make_vec_give_the_same_native_env():
    made = gym.make("tests/Yard-v0", num_envs=3, episode_length=2, ending=0)
    vec = gym.make_vec("tests/Yard-v0", num_envs=3, max_episode_steps=2, ending=0)
    assert type(made) is type(vec) and isinstance(made, gym.vector.VectorEnv)
    assert made.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    assert_same_bits(made.reset(seed=1), vec.reset(seed=1))
    for action in random_actions(made, 2):
        result = made.step(action)
        assert_same_bits(result, vec.step(action))
    assert result[3].tolist() == [True] * 3
    assert gym.make_vec("tests/Yard-v0").num_envs == 1


def test_max_episode_steps_can_lengthen_a_single_envs_episode():
    env = gym.make("tests/Yard-v0", device="cpu", max_episode_steps=9, ending=0)
    env.reset()
    assert [env.step(np.zeros(4))[3] for _ in range(9)] == [False] * 8 + [True]


def test_register_takes_defaults_and_only_task_classes():
    ss.register("tests/Brief-v0", Yard, episode_length=2, ending=0.5)
    env = gym.make("tests/Brief-v0", num_envs=1, ending=0.25)
    assert (env.episode_length, env.task.ending) == (2, 0.25)
    with pytest.raises(TypeError, match="subclass of simstate.Task"):
        ss.register("tests/Wrong-v0", Yard())


def test_a_spec_goes_through_json_and_makes_the_same_env_in_another_process():
    env = gym.make("tests/Yard-v0", device="cpu", ending=0.5)
    vec = gym.make_vec("simstate/Cartpole-v0", 3, output="numpy", device="cpu")
    again = gym.make_vec(EnvSpec.from_json(vec.spec.to_json()))
    assert_same_bits(again.reset(seed=1), vec.reset(seed=1))
    assert EnvSpec.from_json(gym.spec("tests/Yard-v0").to_json()) == gym.spec("tests/Yard-v0")
    code = """
import sys, gymnasium as gym
env = gym.make(gym.envs.registration.EnvSpec.from_json(sys.argv[1]))
print(env.task.ending, env.reset(seed=1)[0]["state"].tolist())"""
    done = in_new_process(
        code,
        env.spec.to_json(),
        python=python_for("cpu"),
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.splitlines()[-1] == f"0.5 {env.reset(seed=1)[0]['state'].tolist()}"


def test_a_spec_of_a_local_class_travels_by_pickle_and_says_why_not_by_json():
    class Local(Yard):
        pass

    ss.register("tests/Local-v0", Local, device="cpu", guarantee=ss.Guarantee.NONE)
    spec = gym.spec("tests/Local-v0")
    text, pickled = spec.to_json(), cloudpickle.dumps(spec)
    del registration._entry_points[spec.entry_point]  # as in a new process
    with pytest.raises(ImportError, match="Local, which cannot be imported.*simstate.register"):
        gym.make(EnvSpec.from_json(text))
    assert type(gym.make(cloudpickle.loads(pickled)).task).__name__ == "Local"
