"""The adapters for several agents, against PettingZoo and skrl themselves."""

import sys
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiBinary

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
    from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

    def model(agent, make, source, output):
        layers = [{"name": "net", "input": source, "layers": [8], "activations": "tanh"}]
        spaces = {f"{x}_space": getattr(env, f"{x}_space")(agent) for x in names}
        made = make(**spaces, device=env.device, network=layers, output=output)
        made.init_state_dict()
        return made

    names = ("observation", "state", "action")
    judged = "STATES" if kind == "MAPPO" else "OBSERVATIONS"
    models = {
        agent: {
            "policy": model(agent, gaussian_model, "OBSERVATIONS", "ACTIONS"),
            "value": model(agent, deterministic_model, judged, "ONE"),
        }
        for agent in env.agents
    }
    memory = {"memory_size": steps, "num_envs": env.num_envs, "device": env.device}
    for name in ("learning_rate_scheduler", *(f"{x}_preprocessor" for x in (*names[:2], "value"))):
        cfg[f"{name}_kwargs"] = {agent: {} for agent in env.agents}  # skrl refuses its own default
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


def test_normalised_rewards_of_the_agents_add_up_to_the_envs(device):
    env, plain = NormalizeReward(same_step(RELAY, 8, device)), same_step(RELAY, 8, device)
    env.reset(seed=0), plain.reset(seed=0)
    for action in draw_actions(plain, 8):
        _, reward, *_, info = env.step(action)
        for agents in (info["agents"], info["final_info"]["agents"]):
            assert_close(sum(agents[name]["reward"] for name in RUNNERS), reward)
        assert not torch.allclose(reward, plain.step(action)[1])
