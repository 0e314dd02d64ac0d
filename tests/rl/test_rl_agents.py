"""The adapters for several agents, against PettingZoo and skrl themselves."""

import copy
import pickle
import sys
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import simstate as ss
import simstate.rl
from helpers import assert_close, assert_same_bits, make
from learning import CARTPOLE, assert_equal, assert_repeats, flat, same_step
from relay import RUNNERS, Relay, draw_actions
from simstate.vector.results import map_tensors
from simstate.wrappers import NormalizeReward

RELAY = "stored/Relay-v0"
QUIET = {"write_interval": 0, "checkpoint_interval": 0}


def zoo(task=RELAY, **options):
    return simstate.rl.PettingZooEnv(gym.make(task, device="cpu", **options))


def strides(ann=0.0, bob=0.0, cyd=0.25, quit=0):
    return {"ann": [ann], "bob": [bob], "cyd": {"stride": [cyd], "quit": quit}}


@pytest.mark.parametrize("task", [RELAY, "simstate/Handover-v0"])
def test_pettingzoos_own_tests_pass_with_no_warning(task, recwarn):
    from pettingzoo.test import parallel_api_test, parallel_seed_test

    env = zoo(task)
    recwarn.clear()
    parallel_api_test(env, num_cycles=200)
    assert not recwarn.list
    parallel_seed_test(lambda: zoo(task))


@pytest.mark.filterwarnings("ignore::UserWarning")  # its advice on names and bounds
def test_its_turn_based_form_passes_pettingzoos_test_too():
    from pettingzoo.test import api_test
    from pettingzoo.utils import parallel_to_aec

    api_test(parallel_to_aec(zoo()), num_cycles=50)


def test_a_pettingzoo_episode_is_that_of_the_batch_without_the_agents_that_left():
    batch = make(RELAY, 4, device="cpu", autoreset_mode="Disabled")
    first = batch.reset(seed=5)[0]
    actions = draw_actions(batch, 6)
    results = [batch.step(action) for action in actions]
    lengths = set()
    for i in range(4):
        env = zoo(env_offset=i)
        assert_same_bits(env.reset(seed=5)[0], {name: first[name][i] for name in RUNNERS})
        for action, (observation, *_, info) in zip(actions, results, strict=True):
            active = [name for name in RUNNERS if info["agents"][name]["active"][i]]
            if not env.agents:
                break
            assert env.agents == active
            lengths.add(len(active))
            seen, *ends, _ = env.step(
                {x: map_tensors(lambda a, i=i: a[i], action[x]) for x in active}
            )
            assert_same_bits(seen, {name: observation[name][i] for name in active})
            for found, key in zip(ends, ("reward", "terminated", "truncated"), strict=True):
                assert found == {name: info["agents"][name][key][i].item() for name in active}
            state = torch.cat([observation[key][i] for key in sorted(observation)])
            assert_same_bits(env.state(), state)
            assert env.state() in env.state_space
        assert env.agents == []
    assert lengths >= {2, 3}


def test_an_agents_info_has_the_shared_entries_and_its_own():
    env = zoo()
    places = env.reset(seed=0)[0]
    infos = env.step(strides(cyd=1.0))[4]
    lead = places["cyd"][0] + 1
    assert infos["bob"] == {"lead": lead, "fault": 0}
    assert infos["ann"] == {"lead": lead, "fault": 0, "place": places["ann"][0]}


def test_a_fault_or_a_wrappers_limit_truncates_the_agents():
    env = zoo(on_fault="ignore")
    before = env.reset(seed=0)[0]
    seen, _, terminations, truncations, infos = env.step(strides(bob=np.nan))
    assert_same_bits(seen, before)
    assert all(truncations.values()) and not any(terminations.values()) and env.agents == []
    assert infos["ann"]["fault"] == ss.Fault.ACTION

    env = simstate.rl.PettingZooEnv(gym.wrappers.TimeLimit(gym.make(RELAY), 1))
    env.reset(seed=0)
    assert env.step(strides(ann=1.0))[3] == {"ann": False, "bob": True, "cyd": True}


def test_a_wrapper_may_terminate_the_agents_but_not_merge_their_actions():
    class Ending(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, True, truncated, info

    env = simstate.rl.PettingZooEnv(Ending(gym.make(RELAY, device="cpu")))
    env.reset(seed=0)
    terminations, truncations = env.step(strides(quit=1))[2:4]
    assert terminations == {"ann": True, "bob": True, "cyd": False}
    assert truncations == {"ann": False, "bob": False, "cyd": True} and env.agents == []
    with pytest.raises(TypeError, match="cannot be copied with the wrapper Ending"):
        copy.deepcopy(env)
    with pytest.raises(TypeError, match="a wrapper has made the action space into Box"):
        simstate.rl.PettingZooEnv(gym.wrappers.TransformAction(env.env, dict, Box(0, 1)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_is_a_new_env_with_the_same_options_and_wrappers(clone):
    def episode(env):
        results = [env.reset(seed=4)[0]]
        while env.agents:
            results.append(env.step(strides())[:4])
        return repr(results), len(results) - 1

    single = gym.make(RELAY, device="cpu", env_offset=3)
    env = simstate.rl.PettingZooEnv(gym.wrappers.TimeLimit(single, 2))
    env.reset(seed=0)
    env.step(strides())
    other = clone(env)
    with pytest.raises(gym.error.ResetNeeded):
        other.step(strides())
    played = episode(other)
    assert single.episode_step == 1 and env.agents
    assert played == episode(env) != episode(zoo(episode_length=2)) and played[1] == 2


def test_pettingzoo_refuses_bad_calls_and_loses_no_step():
    env = zoo()
    with pytest.raises(gym.error.ResetNeeded):
        env.step(strides())
    with pytest.raises(ValueError, match="'epsiode'"):
        env.reset(options={"epsiode": 1})
    env.reset(seed=0, options={"episode": 3})
    for bad in ({"ann": [0.0]}, strides() | {"dan": [0.0]}):
        with pytest.raises(ValueError, match=r"for the agents \['ann', 'bob', 'cyd'\]"):
            env.step(bad)
    with pytest.raises(ValueError, match=r"action\['bob'\] must have shape \(1,\)"):
        env.step(strides() | {"bob": [0.0, 0.0]})
    assert (env.env.episode, env.env.episode_step) == (3, 0)


@pytest.mark.parametrize(
    ("observe", "keys"),
    [
        (lambda self: self.place.value, None),
        (lambda self: {"all": self.place.value, "critic": self.stride.value}, ["all"]),
        (lambda self: Relay.observe(self) | {"all": self.place.value}, ["bob", "all"]),
    ],
)
def test_an_agent_sees_what_is_not_another_agents(observe, keys):
    ss.register("tests/Seen-v0", type("Seen", (Relay,), {"observe": observe}))
    env, batch = zoo("tests/Seen-v0"), same_step("tests/Seen-v0", 2)
    del gym.registry["tests/Seen-v0"]
    seen = env.reset(seed=0)[0]["bob"]
    assert seen in env.observation_space("bob")
    assert_same_bits(seen["all"] if keys else seen, env.env.task.place.value[0])
    assert keys is None or list(seen) == keys
    rows = simstate.rl.SkrlMultiAgentEnv(batch, seed=0).reset()[0]["bob"]
    assert_equal(rows[0], np.concatenate([seen[key] for key in sorted(keys)]) if keys else seen)


def test_a_wrong_env_is_refused_by_name():
    with pytest.raises(TypeError, match="PettingZooEnv wraps a single simstate env"):
        simstate.rl.PettingZooEnv(same_step(RELAY, 2))
    with pytest.raises(TypeError, match="PettingZooEnv needs .* Cartpole names no possible_agents"):
        zoo(CARTPOLE)
    with pytest.raises(TypeError, match="SkrlMultiAgentEnv needs .* Cartpole names no"):
        simstate.rl.SkrlMultiAgentEnv(same_step(CARTPOLE, 2))
    blind = type("Blind", (Relay,), {"observe": lambda self: {"ann": self.place.value}})
    with pytest.raises(ValueError, match="'bob' would see nothing"):
        simstate.rl.SkrlMultiAgentEnv(make(blind, 2, autoreset_mode="SameStep"))
    space = Dict({**Relay.action_space, "ann": MultiBinary(1)})
    with pytest.raises(TypeError, match="no MultiBinary"):
        binary = type("Binary", (Relay,), {"action_space": space})
        simstate.rl.SkrlMultiAgentEnv(make(binary, 2, autoreset_mode="SameStep"))


def test_without_pettingzoo_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    monkeypatch.delitem(sys.modules, "simstate.rl.pettingzoo", raising=False)
    with pytest.raises(ImportError, match=r"PettingZooEnv needs .* 'simstate\[pettingzoo\]'"):
        simstate.rl.PettingZooEnv  # noqa: B018


def learner_of(kind, env, steps, experiment=QUIET, **cfg):
    from skrl.memories.torch import RandomMemory
    from skrl.multi_agents.torch.ippo import IPPO
    from skrl.multi_agents.torch.mappo import MAPPO
    from skrl.utils.model_instantiators.torch import (
        categorical_model,
        deterministic_model,
        gaussian_model,
        multicategorical_model,
    )

    def model(agent, make, source, output):
        layers = [{"name": "net", "input": source, "layers": [8], "activations": "tanh"}]
        spaces = {f"{x}_space": getattr(env, f"{x}_space")(agent) for x in names}
        made = make(**spaces, device=env.device, network=layers, output=output)
        made.init_state_dict()
        return made

    names = ("observation", "state", "action")
    heads = {
        Box: gaussian_model,
        Discrete: categorical_model,
        MultiDiscrete: multicategorical_model,
    }
    judged = "STATES" if kind == "MAPPO" else "OBSERVATIONS"
    models = {
        agent: {
            "policy": model(agent, heads[type(env.action_space(agent))], "OBSERVATIONS", "ACTIONS"),
            "value": model(agent, deterministic_model, judged, "ONE"),
        }
        for agent in env.agents
    }
    memory = {"memory_size": steps, "num_envs": env.num_envs, "device": env.device}
    for name in ("learning_rate_scheduler", *(f"{x}_preprocessor" for x in (*names[:2], "value"))):
        # skrl refuses its own default.
        cfg.setdefault(f"{name}_kwargs", {agent: {} for agent in env.agents})
    learner = {"IPPO": IPPO, "MAPPO": MAPPO}[kind](
        possible_agents=env.possible_agents,
        models=models,
        memories={agent: RandomMemory(**memory) for agent in env.agents},
        device=env.device,
        cfg={"rollouts": steps, "learning_epochs": 1, "experiment": experiment} | cfg,
        **{f"{x}_spaces": getattr(env, f"{x}_spaces") for x in names},
    )
    env.connect(learner)
    return learner


def train(env, learner, steps):
    from skrl.trainers.torch import SequentialTrainer

    cfg = {"timesteps": steps, "headless": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=learner, cfg=cfg).train()


@pytest.mark.usefixtures("learner")
@pytest.mark.parametrize("kind", ["IPPO", "MAPPO"])
def test_skrls_learners_train_repeatably(kind, device):
    def run(seed):
        ss.seed_everything(seed)
        env = simstate.rl.SkrlMultiAgentEnv(same_step(RELAY, 8, device), seed=seed)
        learner = learner_of(kind, env, 8)
        policies = torch.nn.ModuleList(learner.policies.values())
        start = flat(policies)
        train(env, learner, 16)
        return start, flat(policies)

    assert_repeats(run)


@pytest.mark.usefixtures("learner")
def test_mappo_stores_and_logs_each_agents_true_transitions(device, tmp_path, monkeypatch):
    logged = defaultdict(list)
    monkeypatch.setattr(
        "skrl.utils.tensorboard.SummaryWriter.add_scalar",
        lambda _, tag, value, timestep: logged[tag].append(value),
    )
    ss.seed_everything(0)
    env = simstate.rl.SkrlMultiAgentEnv(same_step(RELAY, 8, device), seed=0)
    experiment = {**QUIET, "write_interval": 14, "directory": str(tmp_path)}
    learner = learner_of("MAPPO", env, 14, experiment, discount_factor=0.9, learning_rate=0.0)
    train(env, learner, 14)
    stored = {name: learner.memories[name].tensors for name in RUNNERS}

    plain = same_step(RELAY, 8, device)
    observation = plain.reset(seed=0)[0]
    running, returns, kinds = torch.zeros(8, device=device), [], set()
    for step in range(14):
        action = {name: stored[name]["actions"][step] for name in RUNNERS}
        scores, stride = action["cyd"].split([2, 1], dim=1)
        action["cyd"] = {"quit": (scores[:, 1] > scores[:, 0]).long(), "stride": stride}
        before = observation
        observation, _, terminated, truncated, info = plain.step(action)
        final = torch.cat([info["final_obs"][key] for key in sorted(before)], dim=1)
        for name in RUNNERS:
            own, kept = info["agents"][name], {key: x[step] for key, x in stored[name].items()}
            timed_out = own["truncated"] & ~own["terminated"]
            value = learner.values[name].act({"states": final})[0].detach()[:, 0]
            assert_equal(kept["observations"], before[name])
            assert_equal(kept["terminated"], own["terminated"] | ~own["active"])
            assert_equal(kept["truncated"], timed_out)
            assert_close(kept["rewards"][:, 0], own["reward"] + 0.9 * value * timed_out)
            kinds |= set(zip(own["active"].tolist(), timed_out.tolist(), strict=True))
        running += info["agents"]["bob"]["reward"]
        returns += running[terminated | truncated].tolist()
        running[terminated | truncated] = 0
    assert len(kinds) == 3
    assert logged["Episode / agents/bob/return"] == [pytest.approx(np.mean(returns), abs=1e-5)]


def test_skrl_gets_a_fault_as_a_time_out_of_the_agents_that_were_left():
    env = simstate.rl.SkrlMultiAgentEnv(same_step(RELAY, 1, on_fault="ignore"), seed=0)
    assert env.action_space("cyd") == Box(np.float32([-1, -1, 0.25]), np.float32([1, 1, 1]))
    actions = {"ann": torch.ones(1, 1), "bob": torch.zeros(1, 1), "cyd": torch.zeros(1, 3)}
    with pytest.raises(RuntimeError, match=r"call env.connect\(learner\)"):
        env.step(actions)
    env.connect(None)
    with pytest.raises(ValueError, match="must be a dict for the agents"):
        env.step({"ann": actions["ann"]})
    before = env.step(actions)[0]
    _, _, terminated, truncated, infos = env.step(actions | {"bob": torch.full((1, 1), torch.nan)})
    assert [terminated[name].item() for name in RUNNERS] == [True, False, False]
    assert [truncated[name].item() for name in RUNNERS] == [False, True, True]
    assert_same_bits(infos["final_obs"], before)


class Mixed(ss.Task):
    """Agents with every kind of action that skrl has, which earn the sum of its entries."""

    timestep, episode_length = 0.01, 3
    action_space = Dict(
        grid=Box(-1, 1, (2, 3)),
        count=Box(-9, 9, (2,), np.int64),
        choice=Discrete(4, start=-1),
        choices=MultiDiscrete([2, 3], start=[5, 0]),
    )
    possible_agents = tuple(action_space)

    def build(self, builder):
        builder.add_sphere("ball", 0.1, mass=1)
        self.luck = builder.add_field("luck", 2)
        self.sums = {name: builder.add_field(name) for name in self.possible_agents}

    def reset(self):
        self.luck.set(self.rng.normal("luck", mean=[3, 3], std=5))

    def act(self, action):
        for name, field in self.sums.items():
            field.set(action[name].reshape(self.num_envs, -1).sum(dim=1))

    def evaluate(self):
        return ss.Outcome({name: field.value for name, field in self.sums.items()})

    def observe(self):
        return self.luck.value


@pytest.mark.usefixtures("learner")
def test_a_trained_learner_is_evaluated_by_its_likeliest_actions(device):
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    ss.seed_everything(0)
    envs = make(Mixed, 8, autoreset_mode="SameStep", device=device)
    env = simstate.rl.SkrlMultiAgentEnv(envs, seed=0)
    scaling = {"observation_preprocessor": RunningStandardScaler}
    scaling["observation_preprocessor_kwargs"] = {"size": 2, "device": device}
    learner = learner_of("MAPPO", env, 4, **scaling)
    train(env, learner, 4)
    report = ss.evaluate(envs, env.make_policy(learner), 8, seed=1, policy_batch=8, progress=False)

    luck = envs.reset(seed=1)[0]
    outputs = {}
    for name in env.agents:
        seen = learner.checkpoint_modules[name]["observation_preprocessor"](luck)
        assert not torch.allclose(seen, luck)
        outputs[name] = learner.policies[name].compute({"observations": seen})[0].detach().cpu()
    expected = {
        "grid": outputs["grid"].sum(1),
        "count": outputs["count"].round().sum(1),
        "choice": outputs["choice"].argmax(1) - 1,
        "choices": 5 + outputs["choices"][:, :2].argmax(1) + outputs["choices"][:, 2:].argmax(1),
    }
    for name, reward in expected.items():
        assert_close(report.episodes[f"agents/{name}/return"], 3.0 * reward)


@pytest.mark.usefixtures("learner")
def test_skrls_runner_trains_once_its_agent_is_connected():
    from skrl.utils.runner.torch import Runner

    layers = [{"name": "net", "input": "OBSERVATIONS", "layers": [8], "activations": "elu"}]
    policy = {"class": "GaussianMixin", "network": layers, "output": "ACTIONS"}
    value = {"class": "DeterministicMixin", "network": layers, "output": "ONE"}
    agent = {"class": "IPPO", "rollouts": 8, "learning_epochs": 1, "experiment": QUIET}
    agent["learning_rate_scheduler_kwargs"] = {name: {} for name in RUNNERS}
    trainer = {"class": "SequentialTrainer", "timesteps": 8, "close_environment_at_exit": False}
    config = {"seed": 0, "models": {"separate": True, "policy": policy, "value": value}}
    config |= {"memory": {"class": "RandomMemory", "memory_size": -1}}
    env = simstate.rl.SkrlMultiAgentEnv(same_step(RELAY, 4), seed=0)
    runner = Runner(env, config | {"agent": agent, "trainer": trainer})
    for adapter in (env, simstate.rl.SkrlEnv(same_step(CARTPOLE, 1))):
        with pytest.raises(TypeError, match="such as a Runner's .agent, or None; got a Runner"):
            adapter.connect(runner)
    with pytest.raises(RuntimeError, match="no learner is connected"):
        runner.run()
    env.connect(runner.agent)
    start = flat(runner.agent.policies["bob"])
    runner.run()
    assert not torch.equal(flat(runner.agent.policies["bob"]), start)


@pytest.mark.parametrize("shape", [(6, 2), (12,), (2, 3, 2), (2, 5), (1, 6)])
def test_skrls_adapters_refuse_actions_of_another_shape(shape):
    envs = make(Mixed, 2, autoreset_mode="SameStep", device="cpu")
    env = simstate.rl.SkrlMultiAgentEnv(envs, seed=0)
    env.connect(None)
    actions = {"count": torch.tensor([[1.6, 2.6], [-0.6, 0.4]]), "choice": torch.tensor([0, 3])}
    actions["choices"] = torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"action\['grid'\] must have shape \(2, 6\), got"):
        env.step(actions | {"grid": torch.zeros(shape)})
    assert not envs.episode_step.any()
    rewards = env.step(actions | {"grid": torch.ones(2, 2, 3)})[1]
    found = {name: x[:, 0].tolist() for name, x in rewards.items()}
    assert found == {"grid": [6, 6], "count": [5, -1], "choice": [-1, 2], "choices": [5, 5]}

    single = simstate.rl.SkrlEnv(envs, seed=0)
    single.connect(None)
    with pytest.raises(ValueError, match=r"action must have shape \(2, 17\), got \(17, 2\)"):
        single.step(torch.zeros(17, 2))


def test_normalised_rewards_of_the_agents_add_up_to_the_envs(device):
    env, plain = NormalizeReward(same_step(RELAY, 8, device)), same_step(RELAY, 8, device)
    env.reset(seed=0), plain.reset(seed=0)
    for action in draw_actions(plain, 8):
        _, reward, *_, info = env.step(action)
        for agents in (info["agents"], info["final_info"]["agents"]):
            assert_close(sum(agents[name]["reward"] for name in RUNNERS), reward)
        assert not torch.allclose(reward, plain.step(action)[1])
