"""The adapter, against TorchRL itself."""

import pytest
import torch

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


def collect(env, policy, steps, batches):
    from torchrl.collectors import Collector

    frames = steps * env.batch_size[0]
    return Collector(env, policy, frames_per_batch=frames, total_frames=batches * frames)


def test_it_trains_cartpole_repeatably(device):
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import ClipPPOLoss

    def train(seed):
        ss.seed_everything(seed)
        env = simstate.rl.TorchRlEnv(same_step(CARTPOLE, 8, device))
        env.set_seed(seed)
        net = torch.nn.Sequential(torch.nn.Linear(4, 2, device=device), NormalParamExtractor())
        actor = ProbabilisticActor(
            TensorDictModule(net, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            distribution_class=TanhNormal,
            return_log_prob=True,
        )
        loss = ClipPPOLoss(actor, ValueOperator(torch.nn.Linear(4, 1, device=device)))
        optimiser, start = torch.optim.Adam(loss.parameters()), flat(net)
        for batch in collect(env, actor, 16, 3):
            terms = loss(batch)
            optimiser.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"]).backward()
            optimiser.step()
        return start, flat(net)

    assert_repeats(train)


def test_its_collector_holds_the_true_transitions(device):
    env = simstate.rl.TorchRlEnv(clocks(device), seed=0)
    stored = torch.cat([batch.clone() for batch in collect(env, None, 3, 2)], dim=1).transpose(0, 1)
    true, after = clock.transitions(6), stored["next"]
    assert after["reward"].device == env.device
    assert_equal(stored["observation", "counts"], true["before"])
    assert_equal(after["observation", "counts"], true["after"])
    assert_equal(stored["action"], after["observation", "inner", "action"])
    assert_equal(after["reward"], true["reward"])
    assert_equal(after["terminated"], true["terminated"])
    assert_equal(after["truncated"], true["timed_out"])
    assert_equal(after["done"], true["terminated"] | true["timed_out"])
    assert_equal(after["info", "success"], true["terminated"])
    for name, mean in clock.MEANS_OF_SIX_STEPS.items():
        assert after["episode", name][after["done"]].float().mean().item() == pytest.approx(mean)


def test_a_transforms_own_time_limit_resets_the_envs():
    from torchrl.envs import StepCounter, TransformedEnv

    env = TransformedEnv(simstate.rl.TorchRlEnv(clocks(), seed=0), StepCounter(2))
    stored = env.rollout(4, break_when_any_done=False)
    assert_equal(stored["observation", "counts"], [[[0, 0], [0, 1], [1, 0], [1, 1]]] * 3)
    assert_equal(stored["next", "episode", "return"], [[1.5, 4, 1.5, 4]] * 3)


def test_a_frame_skip_misses_no_end():
    from torchrl.envs import FrameSkipTransform, TransformedEnv

    env = TransformedEnv(simstate.rl.TorchRlEnv(clocks(), seed=0), FrameSkipTransform(4))
    stored = env.rollout(2, break_when_any_done=False)
    assert stored["next", "done"].all() and not stored["observation", "counts"][..., 1].any()
    assert_equal(stored["next", "observation", "counts"][..., 1], [[2, 2], [3, 3], [3, 3]])
    assert_equal(stored["next", "reward"], [[4, 4], [7.5, 7.5], [7.5, 7.5]])
    assert_equal(stored["next", "truncated"], [[0, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize("space", [None, *DISCRETE_ACTIONS], ids=lambda x: type(x).__name__)
def test_its_own_check_passes_for_each_kind_of_action(space):
    from torchrl.envs.utils import check_env_specs

    env = simstate.rl.TorchRlEnv(clocks(action_space=space), seed=0)
    check_env_specs(env, break_when_any_done="both")
    stored = env.rollout(2)
    start = getattr(space, "start", 0)
    expected = (stored["action"] + torch.as_tensor(start)).reshape(3, 2, -1).sum(dim=2)
    assert_equal(stored["next", "observation", "inner", "action"], expected)


def test_learning_the_specs_leaves_no_trace(physics):
    options = {**physics, "episode_length": 4}
    env = simstate.rl.TorchRlEnv(same_step("tests/Yard-v0", 4, **options), seed=0)
    plain = same_step("tests/Yard-v0", 4, **options)
    plain.reset(seed=0)
    stored = env.rollout(6, break_when_any_done=False)
    for step in stored.unbind(1):
        expected = plain.step(step["action"])[4]["final_obs"]
        assert_same_bits(step["next", "observation"].to_dict(), expected)
