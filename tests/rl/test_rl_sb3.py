"""The adapter, against Stable-Baselines3 itself."""

import numpy as np
import pytest

import clock
import simstate as ss
import simstate.rl
from helpers import assert_same_bits
from learning import (
    CARTPOLE,
    DISCRETE_ACTIONS,
    assert_equal,
    assert_repeats,
    clocks,
    flat,
    same_step,
)

pytestmark = pytest.mark.usefixtures("learner")


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "device": "cpu"}  # SAC changes what it is given


def test_it_trains_cartpole_repeatably(device):
    from stable_baselines3 import PPO

    def train(seed):
        ss.seed_everything(seed)
        env = simstate.rl.Sb3Env(same_step(CARTPOLE, 8, device))
        model = PPO("MlpPolicy", env, n_steps=16, n_epochs=1, seed=seed, **small())
        return flat(model.policy), flat(model.learn(3 * 16 * 8).policy)

    assert_repeats(train)


def test_its_replay_buffer_and_log_hold_the_true_transitions(device):
    from stable_baselines3 import SAC

    model = SAC("MultiInputPolicy", simstate.rl.Sb3Env(clocks(device)), buffer_size=18, **small())
    stored, true = model.learn(18).replay_buffer, clock.transitions(6)
    assert_equal(stored.observations["counts"], true["before"])
    assert_equal(stored.next_observations["counts"], true["after"])
    np.testing.assert_allclose(stored.next_observations["inner/action"], stored.actions, atol=1e-6)
    assert_equal(stored.rewards, true["reward"])
    assert_equal(stored.dones, true["terminated"] | true["timed_out"])
    assert_equal(stored.timeouts, true["timed_out"])
    for name, mean in clock.MEANS_OF_SIX_STEPS.items():
        key = {"return": "r", "length": "l"}.get(name, name)
        assert np.mean([episode[key] for episode in model.ep_info_buffer]) == pytest.approx(mean)
    assert np.mean(model.ep_success_buffer) == pytest.approx(clock.MEANS_OF_SIX_STEPS["success"])


@pytest.mark.filterwarnings("error:Evaluation environment is not wrapped")
@pytest.mark.parametrize("space", DISCRETE_ACTIONS, ids=lambda x: type(x).__name__)
def test_its_evaluation_and_normaliser_work_with_each_kind_of_action(space):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(simstate.rl.Sb3Env(clocks(action_space=space)))
    model = PPO("MultiInputPolicy", env, n_steps=4, batch_size=12, n_epochs=1, **small()).learn(12)
    returns, lengths = evaluate_policy(model, env, 3, return_episode_rewards=True)
    assert (returns, lengths) == ([4, 7.5, 7.5], [2, 3, 3])


def test_choices_count_from_the_spaces_start():
    env = simstate.rl.Sb3Env(clocks(action_space=DISCRETE_ACTIONS[0]))
    assert env.action_space.start == 0 and env.action_space.n == 3
    assert_equal(env.step(np.array([0, 1, 2]))[0]["inner/action"], [5, 6, 7])


def test_a_seed_and_options_go_to_the_whole_batch_at_the_next_reset():
    env, plain = simstate.rl.Sb3Env(same_step(CARTPOLE, 4)), same_step(CARTPOLE, 4)
    env.seed(5)
    env.set_options({"episode": 2})
    assert_same_bits(env.reset(), plain.reset(seed=5, options={"episode": 2})[0])
    assert_same_bits(env.reset(), plain.reset()[0])
    assert env.get_attr("episode_length", [1, 2]) == [500, 500] and not env.has_attr("nothing")
    assert len(env.env_method("snapshot")) == 4
    with pytest.raises(ValueError, match="whole batch"):
        env.env_method("reset", indices=0)
    env.set_options([{"episode": k} for k in range(4)])
    with pytest.raises(ValueError, match="one dict"):
        env.reset()
