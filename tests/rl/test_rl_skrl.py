"""The adapter, against skrl itself."""

from collections import defaultdict

import gymnasium as gym
import pytest
import torch

import clock
import simstate as ss
import simstate.rl
from helpers import assert_close
from learning import CARTPOLE, assert_equal, assert_repeats, clocks, flat, same_step

pytestmark = pytest.mark.usefixtures("learner")
QUIET = {"write_interval": 0, "checkpoint_interval": 0}


def agent_of(kind, env, steps, num_envs=None, experiment=QUIET, **cfg):
    from skrl.agents.torch.ppo import PPO
    from skrl.agents.torch.sac import SAC
    from skrl.memories.torch import RandomMemory
    from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    spaces |= {"state_space": env.state_space, "device": env.device}

    def model(make, output):
        is_dict = isinstance(env.observation_space, gym.spaces.Dict)
        source = 'OBSERVATIONS["counts"]' if is_dict else "OBSERVATIONS"
        layers = [{"name": "net", "input": source, "layers": [8], "activations": "tanh"}]
        made = make(**spaces, network=layers, output=output).to(env.device)
        made.act({"observations": torch.zeros(1, made.num_observations, device=env.device)})
        return made  # with its lazy layers made

    critics = ["value"] if kind == "PPO" else ["critic_1", "critic_2"]
    critics += [] if kind == "PPO" else ["target_critic_1", "target_critic_2"]
    models = {name: model(deterministic_model, "ONE") for name in critics}
    models["policy"] = model(gaussian_model, "ACTIONS")
    memory = RandomMemory(memory_size=steps, num_envs=num_envs or env.num_envs, device=env.device)
    own = {"rollouts": steps, "learning_epochs": 1}
    cfg = (own if kind == "PPO" else {"learning_starts": 100}) | cfg | {"experiment": experiment}
    return {"PPO": PPO, "SAC": SAC}[kind](models=models, memory=memory, cfg=cfg, **spaces)


def train(env, agents, steps, **options):
    from skrl.trainers.torch import SequentialTrainer

    cfg = {"timesteps": steps, "headless": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=agents, cfg=cfg, **options).train()


def test_it_trains_cartpole_repeatably(device):
    def run(seed):
        ss.seed_everything(seed)
        env = simstate.rl.SkrlEnv(same_step(CARTPOLE, 8, device), seed=seed)
        agent = agent_of("PPO", env, 16)
        env.connect(agent)
        start = flat(agent.policy)
        train(env, agent, 48)
        return start, flat(agent.policy)

    assert_repeats(run)


def test_its_replay_memory_and_log_hold_the_true_transitions(device, tmp_path, monkeypatch):
    logged = defaultdict(list)
    monkeypatch.setattr(
        "skrl.utils.tensorboard.SummaryWriter.add_scalar",
        lambda _, tag, value, timestep: logged[tag].append(value),
    )
    env = simstate.rl.SkrlEnv(clocks(device), seed=0)
    experiment = {**QUIET, "write_interval": 6, "directory": str(tmp_path)}
    agent = agent_of("SAC", env, 6, experiment=experiment)
    env.connect(agent)
    env.connect(agent)  # twice is as once
    train(env, agent, 6)

    stored, true = agent.memory.tensors, clock.transitions(6)
    assert stored["observations"].device == env.device
    assert_equal(stored["observations"][..., :2], true["before"])
    assert_equal(stored["next_observations"][..., :2], true["after"])
    assert_equal(stored["next_observations"][..., 2:], stored["actions"])
    assert_equal(stored["rewards"], true["reward"])
    assert_equal(stored["terminated"], true["terminated"])
    for name, mean in clock.MEANS_OF_SIX_STEPS.items():
        assert logged[f"Episode / {name}"] == [pytest.approx(mean)]


def test_its_state_is_the_critics_groups_with_the_final_one_at_an_ending(device):
    env = simstate.rl.SkrlEnv(same_step("tests/WatchedClock-v0", clock.NUM_ENVS, device), seed=0)
    assert list(env.observation_space) == ["counts"]
    assert list(env.state_space) == ["counts", "critic"]
    agent = agent_of("SAC", env, 6)
    env.connect(agent)
    train(env, agent, 6)
    stored, true = agent.memory.tensors, clock.transitions(6)
    assert_equal(stored["observations"], true["before"])
    assert_equal(stored["states"][..., :2], true["before"])
    assert_equal(stored["next_states"][..., :2], true["after"])
    assert_equal(stored["next_states"][..., 2:], stored["actions"])
    plain = simstate.rl.SkrlEnv(clocks(device), seed=0)
    assert plain.state_space is None and plain.state() is None


def test_its_ppo_bootstraps_from_the_final_observation_of_a_time_out_alone():
    env = simstate.rl.SkrlEnv(clocks(), seed=0)
    agent = agent_of("PPO", env, 6, discount_factor=0.9, learning_rate=0.0)
    env.connect(agent)
    train(env, agent, 6)
    stored, true = agent.memory.tensors, clock.transitions(6)
    final = torch.cat([torch.tensor(true["after"]), stored["actions"]], dim=2).flatten(0, 1)
    values = agent.value.act({"observations": final})[0].detach().view(6, 3).numpy()
    assert_equal(stored["truncated"], true["timed_out"])
    assert_close(stored["rewards"][..., 0], true["reward"] + 0.9 * values * true["timed_out"])


def test_one_env_skips_no_episode_when_the_trainer_resets_it():
    env = simstate.rl.SkrlEnv(same_step(CARTPOLE, 1, episode_length=2), seed=3)
    agent = agent_of("SAC", env, 6)
    env.connect(agent)
    train(env, agent, 6)
    plain = same_step(CARTPOLE, 1)
    starts = [plain.reset(seed=3, options={"episode": k})[0] for k in range(3)]
    assert_equal(agent.memory.tensors["observations"][::2], torch.stack(starts))


def test_agents_that_share_the_envs_each_get_their_own_rows():
    env = simstate.rl.SkrlEnv(clocks(), seed=0)
    scopes = [slice(0, 1), slice(1, 3)]
    agents = [agent_of("SAC", env, 6, num_envs=count) for count in (1, 2)]
    for agent, scope in zip(agents, scopes, strict=True):
        env.connect(agent, scope)
    train(env, agents, 6, scopes=[1, 2])
    for agent, scope in zip(agents, scopes, strict=True):
        stored = agent.memory.tensors["next_observations"]
        assert_equal(stored[..., :2], clock.transitions(6)["after"][:, scope])


def test_envs_without_an_agent_are_an_error():
    env = simstate.rl.SkrlEnv(clocks(), seed=0)
    with pytest.raises(RuntimeError, match=r"env 0 has no agent.*call env.connect\(agent\)"):
        train(env, agent_of("PPO", env, 6), 6)
    env.connect(agent_of("PPO", env, 6), slice(0, 2))
    with pytest.raises(RuntimeError, match="env 2 has no agent"):
        env.step(torch.zeros(3, 1))


def test_a_dict_unflattens_as_skrl_expects_and_discrete_actions_arrive():
    from skrl.utils.spaces.torch import unflatten_tensorized_space

    env = simstate.rl.SkrlEnv(clocks(action_space=gym.spaces.Discrete(3, start=5)), seed=0)
    env.connect(None)
    observation = env.step(torch.tensor([[0], [1], [2]]))[0]
    parts = unflatten_tensorized_space(env.observation_space, observation)
    assert_equal(parts["counts"], [[0, 1]] * 3)
    assert_equal(parts["inner"]["action"], [5, 6, 7])
