"""NumPy output, and the wrappers for tensors, against Gymnasium's own wrappers."""

from contextlib import nullcontext
from math import inf

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import vector

import simstate as ss
import spot
from helpers import MODES, assert_same_bits, leaves, make, no_host_sync, play, random_actions
from simstate import wrappers
from simstate.rl.batch import Totals
from simstate_envs import Cartpole

CARTPOLE, YARD = "simstate/Cartpole-v0", "tests/Yard-v0"


def both_forms(task, num_envs=6, **options):
    return (gym.make_vec(task, num_envs, output=form, **options) for form in ("torch", "numpy"))


def assert_near(tensor, array):
    np.testing.assert_allclose(tensor.cpu().numpy(), array, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_numpy_output_has_the_bits_of_the_tensors(device, mode):
    env, as_numpy = both_forms(YARD, autoreset_mode=mode, device=device)
    results = [(env.reset(seed=0), as_numpy.reset(seed=0))]
    snapshot = as_numpy.snapshot()
    results += [(env.step(x), as_numpy.step(x.cpu().numpy())) for x in random_actions(env, 9)]
    results.append((env.restore(snapshot), as_numpy.restore(snapshot)))
    for tensors, arrays in results:
        assert all(type(x) is np.ndarray for x in leaves(arrays))
        assert_same_bits(arrays, tensors)
    assert results[-1][1] in as_numpy.observation_space and as_numpy.task.ending == 0.15


@pytest.mark.parametrize(
    "wrap",
    [
        vector.FlattenObservation,
        vector.ClipAction,
        vector.DictInfoToList,
        vector.NumpyToTorch,
        lambda env: vector.FilterObservation(env, ["state"]),
        lambda env: vector.ClipReward(env, -1, 1),
        lambda env: vector.RescaleAction(env, np.float32(-2), np.float32(2)),
        lambda env: vector.TransformReward(env, np.sign),
    ],
)
def test_gymnasiums_other_wrappers_work_on_numpy_output(wrap):
    options = {"device": "cpu", "episode_length": 2, "ending": 0}
    env = wrap(gym.make(YARD, num_envs=2, output="numpy", **options))
    sync = wrap(gym.make_vec(YARD, 2, vectorization_mode="sync", **options))
    assert_same_bits(env.reset(seed=[3, 4])[0], sync.reset(seed=[3, 4])[0])
    for action in random_actions(env.unwrapped, 4):
        action = action if wrap is vector.NumpyToTorch else action.numpy()
        for ours, theirs in zip(*(leaves(x.step(action)[:4]) for x in (env, sync)), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("mode", MODES)
def test_the_wrappers_for_tensors_equal_gymnasiums(device, mode):
    options = {"episode_length": 14, "stagger": True, "autoreset_mode": mode, "device": device}
    stacks = []
    for env, module in zip(both_forms(CARTPOLE, **options), (wrappers, vector), strict=True):
        counter = module.RecordEpisodeStatistics(env, buffer_length=4)
        scaler = module.NormalizeReward(counter, gamma=0.9)
        is_allowed = mode.value == "NextStep"  # by Gymnasium
        env = module.NormalizeObservation(scaler) if is_allowed else scaler
        stacks.append((env, scaler, counter))
    (ours, our_scaler, our_counter), (theirs, scaler, counter) = stacks
    assert_near(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    ends = np.zeros(2, int)
    for step, action in enumerate(random_actions(ours, 60).abs()):
        for each in (ours, theirs, our_scaler, scaler):
            each.update_running_mean = step < 50
        with no_host_sync() if device == "cuda" else nullcontext():
            *result, info = ours.step(action)
        *expected, expected_info = theirs.step(action.cpu().numpy())
        for tensor, array in zip(result, expected, strict=True):
            assert_near(tensor, array)
        done = expected[2] | expected[3]
        ends += np.sum(expected[2:], axis=1)
        assert result[1].dtype == torch.float32 and info["_episode"].tolist() == done.tolist()
        for key in "rl":
            assert_near(info["episode"][key], expected_info.get("episode", {}).get(key, 0))
        assert (info["episode"]["t"] > 0).tolist() == done.tolist()
        assert our_counter.length_queue == counter.length_queue
        np.testing.assert_allclose(our_counter.return_queue, counter.return_queue)
        if mode.value == "Disabled" and done.any():
            for each in (ours, theirs):
                each.reset(options={"reset_mask": done})
    assert our_counter.episode_count == counter.episode_count > 10 and ends.all()
    assert_near(our_scaler.return_rms.var, scaler.return_rms.var)


def test_a_dict_its_final_observations_and_partial_resets_are_normalized(device):
    plain, env = (gym.make_vec(YARD, 6, autoreset_mode="SameStep", device=device) for _ in "ab")
    env = wrappers.NormalizeObservation(env)
    seen, mask = [plain.reset(seed=0)[0]["state"]], {"reset_mask": [True] + [False] * 5}
    env.reset(seed=0)
    seen.append(plain.reset(options=mask)[0]["state"][:1])
    env.reset(options=mask)
    for action in random_actions(env, 7):
        (observation, *_, info), (raw, *_, raw_info) = env.step(action), plain.step(action)
        seen.append(raw["state"])
    rows = torch.cat(seen).double().cpu().numpy()
    varies = rows.std(axis=0) > 0.5
    assert info["_final_obs"].any() and varies.sum() > 5
    restored = env.restore(env.snapshot())
    for scaled, given in [(observation, raw), (info["final_obs"], raw_info["final_obs"])]:
        expected = (given["state"].cpu().numpy() - rows.mean(axis=0))[:, varies]
        assert_near(scaled["state"][:, varies], expected / rows.std(axis=0)[varies])
        assert_same_bits(scaled["counts"], given["counts"])
    assert_same_bits(restored, observation)


@pytest.mark.parametrize("before", [3, 5])
def test_an_episode_counts_from_a_restore(device, before):
    env = gym.make_vec(CARTPOLE, 2, episode_length=5, device=device)
    env = wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(env))
    env.reset(seed=0)
    start = env.snapshot()
    play(env, torch.zeros(before, 2, 1))
    env.restore(start[[0]], env_ids=[0])
    lengths = [info["episode"]["l"] for *_, info in play(env, torch.zeros(6, 2, 1))]
    assert lengths[4][0] == 5 and sum(lengths).tolist() == [5, 5]


def test_an_infinity_stays_out_of_the_statistics():
    class Ranger(Cartpole):
        def observe(self):
            return torch.tensor([1, 3, inf])

    ss.register("tests/Ranger-v0", Ranger)
    env = wrappers.NormalizeObservation(gym.make_vec("tests/Ranger-v0", 3, device="cpu"))
    np.testing.assert_allclose(env.reset()[0], [-1, 1, inf], atol=1e-3)


@pytest.mark.parametrize("name", wrappers.__all__)
def test_a_wrapper_on_the_wrong_form_says_which_to_use(name):
    env, as_numpy = both_forms(CARTPOLE, 2, device="cpu")
    clipped = vector.ClipReward(vector.ClipAction(env), -1, 1)
    for inner in (env, clipped, wrappers.NormalizeReward(env)):
        with pytest.raises(TypeError, match=f"Use simstate.wrappers.{name}, or .*output='numpy'"):
            getattr(vector, name)(inner).reset(seed=0)
    with pytest.raises(TypeError, match=f"use gymnasium.wrappers.vector.{name}"):
        getattr(wrappers, name)(vector.ClipAction(as_numpy))
    with pytest.raises(TypeError, match="wraps a simstate vector env"):
        getattr(wrappers, name)(gym.make_vec("CartPole-v1", 2))


def test_a_bad_output_is_refused_and_a_tasks_own_is_passed_on():
    class Own(Cartpole):
        def __init__(self, output):
            self.output = output

    ss.register("tests/Output-v0", Own)
    assert gym.make_vec("tests/Output-v0", 2, output="speed", device="cpu").task.output == "speed"
    with pytest.raises(ValueError, match="output must be one of 'torch', 'numpy'"):
        gym.make_vec(CARTPOLE, 2, output="jax")
    with pytest.raises(TypeError, match="output='torch' needs num_envs"):
        gym.make(CARTPOLE, output="torch")


def test_no_entry_of_info_is_lost_to_another_of_its_name():
    one, two, three, four = torch.arange(1.0, 5.0)[:, None]
    info = {
        "return": one,
        "info": {"return": two},
        "a": {"b": three},
        "a/b": four,
        "fault": 0 * one,
    }
    figures = Totals(1, one.device).add(0 * one, one < 0, one < 0, info)
    names = ("return", "info/info/return", "info/return", "a/b", "a/b_")
    assert [figures[name].item() for name in names] == [0, 1, 2, 3, 4]


def test_pictures_are_not_normalised_but_a_history_of_points_is(device):
    class Watched(spot.Spot):
        def observe(self):
            obs = super().observe()
            points = obs["critic"][:, None, None, :].repeat(1, 5, 4, 1)
            return obs | {"points": points, "floats": obs["front_rgb"] / 255}

    options = {"obs_mode": spot.EVERY_KIND, "size": (16, 16), "autoreset_mode": "SameStep"}
    plain, env = (make(Watched, 8, device=device, **options) for _ in range(2))
    env = wrappers.NormalizeObservation(env)
    for each in (plain, env):
        each.reset(seed=0)
    raw, scaled = (each.step(torch.zeros(8, 1, device=device)) for each in (plain, env))
    assert set(env.obs_rms) == {"proprioception", "critic", "points"}
    for name in ("front_rgb", "front_depth", "front_segmentation", "floats"):
        assert env.single_observation_space[name] == plain.single_observation_space[name]
        assert_same_bits(scaled[0][name], raw[0][name])
        assert_same_bits(scaled[4]["final_obs"][name], raw[4]["final_obs"][name])

    lone = make(spot.Spot, 8, device=device, size=(16, 16), is_lone=True)
    lone = wrappers.NormalizeObservation(lone)
    lone.reset(seed=0)
    assert lone.single_observation_space == plain.single_observation_space["front_rgb"]
    assert_same_bits(
        lone.step(torch.zeros(8, 1, device=device))[0], raw[4]["final_obs"]["front_rgb"]
    )
