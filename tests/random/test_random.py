import hashlib
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits, deterministic, no_host_sync

# Counter, key and result: the philox4x32-10 lines of Random123's tests/kat_vectors.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]

DRAWS = {
    "uniform": lambda rng: rng.uniform("x", [-1, 0, 0.1], 3.3, shape=(3, 3)),
    "normal": lambda rng: rng.normal("x", 0.1, 0.7, shape=7),
    "integers": lambda rng: rng.integers("x", -5, [6, 2**40, 0]),
    "bernoulli": lambda rng: rng.bernoulli("x", [0.1, 0.6]),
    "choice": lambda rng: rng.choice("x", [[0.5, 1], [2, 3], [4, 5]], shape=2),
    "weighted choice": lambda rng: rng.choice("x", 3, p=[0.1, 0.2, 0.7], shape=2),
    "yaw": lambda rng: rng.yaw("x"),
    "quaternion": lambda rng: rng.quaternion("x", shape=2),
    "multivariate": lambda rng: rng.multivariate_normal("x", [1, 2], [[0.3, 0], [0.2, 0.9]]),
    "per episode": lambda rng: rng.uniform("x", per="episode"),
    "per env": lambda rng: rng.normal("x", per="env"),
}
# A seed keeps its draws in every release. Never change these.
PINNED = {
    "uniform": "53bd77b82b87524e",
    "normal": "ff6c3f30304a0f45",
    "integers": "1551e2b2a37c5cf8",
    "bernoulli": "5ba4f6413d6344d5",
    "choice": "0ee777b4b192821c",
    "weighted choice": "64ea862a4f4f41e8",
    "yaw": "14f7f766ec7f91b0",
    "quaternion": "7031559a29efa958",
    "multivariate": "eb0f35bcd5c88b90",
    "per episode": "cebc1d468c9a7084",
    "per env": "eb3e0588674be13c",
}


def digest(tensor):
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()[:16]


def pinned_rng(**options):
    rng = ss.Random(2**63 + 12345, 20_000, env_offset=2**31, **options)
    rng.seek(episode=3, step=torch.arange(20_000))
    return rng


@pytest.fixture
def rng():
    return ss.Random(1, 100_000, device="cpu")


def assert_follows(samples, cdf):
    """The Kolmogorov-Smirnov test, at the 0.1% level."""
    probabilities = cdf(samples.flatten().double().sort().values)
    steps = (torch.arange(len(probabilities)) + 0.5) / len(probabilities)
    assert (probabilities - steps).abs().max() < 1.95 / math.sqrt(len(steps))


def assert_frequencies(samples, probabilities):
    found = torch.bincount(samples.flatten().long(), minlength=len(probabilities)) / samples.numel()
    assert_close(found, probabilities, atol=2 / math.sqrt(samples.numel()))


def test_philox_matches_the_published_vectors(device, backend):
    counter, key, expected = (
        torch.tensor(words, device=device) for words in zip(*KNOWN_ANSWERS, strict=True)
    )
    assert torch.equal(ss.philox4x32(counter, key, backend=backend), expected)


@pytest.mark.parametrize("name", DRAWS)
def test_pinned_draws(device, backend, name):
    for flag in (False, True):
        with deterministic(flag):
            assert digest(DRAWS[name](pinned_rng(device=device, backend=backend))) == PINNED[name]


def test_draws_follow_their_documented_definition(backend):
    rng = ss.Random(2**40 + 7, 1000, device="cpu", backend=backend, env_offset=5)
    rng.seek(episode=2, step=9)
    salt = hashlib.blake2b(b"step\0\0x", digest_size=8).digest()
    key = (2**40 + 7) ^ int.from_bytes(salt, "little")
    counter = [[0, 9, 2, 5 + env] for env in range(1000)]
    words = ss.philox4x32(counter, [[key % 2**32, key >> 32]] * 1000).numpy()

    assert_same_bits(rng.uniform("x", shape=4), ((words >> 8) / 2**24).astype(np.float32))
    radius = np.sqrt(-2 * np.log((words[:, 0] + 0.5).astype(np.float32).astype(float) / 2**32))
    angle = (words[:, 1] >> 8) * math.tau / 2**24
    assert_close(rng.normal("x", shape=2), (radius * [np.cos(angle), np.sin(angle)]).T, atol=2e-6)


def test_uniform(rng):
    x = rng.uniform("x", -2, 3, shape=5)
    assert x.min() >= -2 and x.max() < 3
    assert_follows(x, lambda x: (x + 2) / 5)
    assert_close(torch.corrcoef(x.T), torch.eye(5), atol=0.015)
    assert (rng.uniform("x", 2**24 - 2, 2**24) < 2**24).all()  # where rounding reaches the bound
    assert (rng.uniform("x", 0.3, 0.3) == 0.3).all()


def test_normal(rng):
    z = (rng.normal("x", 1, 2, shape=10) - 1) / 2
    assert_follows(z, torch.special.ndtr)
    assert_close(torch.corrcoef(z.T), torch.eye(10), atol=0.015)
    assert 35 < (z.abs() > 4).sum() < 95  # 63 expected


def test_discrete_draws(rng):
    assert_frequencies(rng.integers("x", -3, 4, shape=3) + 3, [1 / 7] * 7)
    assert_follows(rng.integers("x", 3 * 2**30), lambda x: x / (3 * 2**30))
    assert_frequencies(rng.bernoulli("x", 0.2), [0.8, 0.2])
    assert not rng.bernoulli("x", 0).any() and rng.bernoulli("x", 1).all()
    assert_frequencies(rng.choice("x", [0, 2]), [0.5, 0, 0.5])
    weighted = rng.choice("x", 4, p=[0, 1, 0, 3])
    assert_frequencies(weighted, [0, 0.25, 0, 0.75])
    assert weighted.unique().tolist() == [1, 3]


def test_rotations(rng):
    yaw, q = rng.yaw("x"), rng.quaternion("x")
    assert_close(torch.stack([yaw, q]).norm(dim=-1), 1, atol=1e-6)
    assert not yaw[:, 1:3].any()
    assert_follows(2 * torch.atan2(yaw[:, 3], yaw[:, 0]), lambda a: a / math.tau + 0.5)
    assert_follows(2 * q[:, 0].abs().clamp(max=1).acos(), lambda a: (a - a.sin()) / math.pi)
    assert_follows(ss.Pose(q=q).rotate([1, 0, 0])[:, 2], lambda z: (z + 1) / 2)


def test_multivariate_normal(rng):
    scale = torch.tensor([[1.0, 0, 0], [0.5, 0.7, 0], [-0.3, 0.2, 0.4]])
    x = rng.multivariate_normal("x", [1, 2, 3], scale)
    assert_close(x.mean(0), [1, 2, 3], atol=0.015)
    assert_close(x.T.cov(), scale @ scale.T, atol=0.015)


def test_names_seeds_and_counters_give_unrelated_streams(rng):
    draws = [rng.uniform("a"), rng.uniform("b"), rng.uniform("a").roll(1)]
    other = ss.Random(2, rng.num_envs, device="cpu").uniform("a")
    draws += [other, other.roll(1)]  # with `seed + i`, the second would equal the first draw
    for counters in ({"episode": 1, "step": 0}, {"episode": 0, "step": 1}):
        rng.seek(**counters)
        draws.append(rng.uniform("a"))
    assert_close(torch.corrcoef(torch.stack(draws)), torch.eye(7), atol=0.015)


@pytest.mark.parametrize("name", DRAWS)
def test_an_env_draws_the_same_alone(device, backend, name):
    batch = ss.Random(5, 100, device=device, backend=backend)
    alone = ss.Random(5, 1, device=device, backend=backend, env_offset=37)
    batch.normal("something else")
    assert_same_bits(DRAWS[name](alone), DRAWS[name](batch)[37:38])


def test_per_and_seek(backend):
    rng = ss.Random(0, 2, device="cpu", backend=backend)

    def draws():
        return torch.stack([rng.uniform("x", per=per) for per in ("step", "episode", "env")], 1)

    start = draws()
    rng.seek(step=4, mask=[True, False])
    assert (draws() != start).tolist() == [[True, False, False], [False] * 3]
    rng.seek(episode=[0, 1], step=0)
    assert (draws() != start).tolist() == [[False] * 3, [True, True, False]]


def test_shapes_and_per_env_arguments(device, backend):
    rng = ss.Random(0, 3, device=device, backend=backend)
    assert rng.uniform("x").shape == (3,)
    assert rng.uniform("x", shape=0).shape == (3, 0)
    low = torch.tensor([0.0, 10, 20], device=device)
    assert (rng.uniform("x", low, low + 1).floor() == low).all()  # per column
    assert (rng.uniform("x", low, low + 1, shape=()).floor() == low).all()  # per env
    assert rng.choice("x", 3, p=torch.eye(3)).tolist() == [0, 1, 2]
    assert_same_bits(rng.multivariate_normal("x", low[:, None], torch.zeros(3, 1, 1)), low[:, None])


def test_a_draw_does_not_depend_on_the_arguments_of_earlier_ones(backend):
    def fresh():
        return ss.Random(0, 4, device="cpu", backend=backend)

    rng, means = fresh(), [1.0, 2.0]
    with torch.inference_mode():
        rng.normal("x", means)
    means[0] = 5.0
    cases = [(means, 1.0), ([1.0, 2.0], 1.0), (0.0, 0.0), (-0.0, 0.0), (0.0, 0.0, 3)]
    for arguments in 2 * (cases + [(float(i), 1.0) for i in range(70)]):
        drawn = rng.normal("x", *arguments)
        assert_same_bits(drawn, fresh().normal("x", *arguments))
        drawn.add_(1)

    rng.integers("x", 0, 3)
    for _ in range(2):
        with pytest.raises(TypeError, match="must be integers"):
            rng.integers("x", 0, 3.0)
        with pytest.raises(ValueError, match="low <= high"):
            rng.uniform("x", 1.0, 0.0)


def test_threads_do_not_mix_their_draws():
    def draws(seed):
        rng = ss.Random(seed, 2, device="cpu")
        return torch.stack([rng.uniform("x") for _ in range(3000)])

    expected, interval = [draws(seed) for seed in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert_same_bits(list(pool.map(draws, range(3))), expected)
    finally:
        sys.setswitchinterval(interval)


def test_a_missing_seed_can_be_read_back():
    first, second = ss.Random(None, 4, device="cpu"), ss.Random(None, 4, device="cpu")
    assert first.seed != second.seed
    assert_same_bits(ss.Random(first.seed, 4, device="cpu").normal("x"), first.normal("x"))
    assert ss.Random(2**64 - 1, 1).seed == 2**64 - 1


@pytest.mark.cuda
def test_draws_never_wait_for_the_device(backend):
    rng = pinned_rng(device="cuda", backend=backend)
    with no_host_sync():
        drawn = {name: draw(rng) for name, draw in DRAWS.items()}
    assert {name: digest(values) for name, values in drawn.items()} == PINNED


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rng: ss.Random(-1, 2), ValueError, "seed must be at least 0"),
        (lambda rng: ss.Random(1.5, 2), TypeError, "seed must be an int"),
        (lambda rng: ss.Random(0, 0), ValueError, "num_envs must be at least 1"),
        (lambda rng: ss.Random(0, 2, env_offset=2**32 - 1), ValueError, "env_offset"),
        (lambda rng: rng.uniform(0, 1), TypeError, "its name"),
        (lambda rng: rng.uniform("x", 1, 0), ValueError, "low <= high"),
        (lambda rng: rng.uniform("x", 0, math.inf), ValueError, "finite"),
        (lambda rng: rng.uniform("x", [0, 0], [1, 1, 1]), ValueError, "must broadcast"),
        (lambda rng: rng.uniform("x", np.zeros((4, 1)), shape=3), ValueError, r"\(4, 3\)"),
        (lambda rng: rng.uniform("x", per="run"), ValueError, "'step', 'episode', 'env'"),
        (lambda rng: rng.normal("x", std=-1), ValueError, "std >= 0"),
        (lambda rng: rng.integers("x", 2, 2), ValueError, "high - low"),
        (lambda rng: rng.integers("x", 0, 2.5), TypeError, "integers"),
        (lambda rng: rng.bernoulli("x", 1.5), ValueError, "0 <= p <= 1"),
        (lambda rng: rng.choice("x", []), ValueError, "number of options"),
        (lambda rng: rng.choice("x", 2, p=[0, 0]), ValueError, "not all zero"),
        (lambda rng: rng.choice("x", 2, p=[1]), ValueError, r"shape \(2,\)"),
        (lambda rng: rng.multivariate_normal("x", [0, 0], [1, 1]), ValueError, "scale_tril"),
        (lambda rng: rng.seek(episode=1, step=-1), ValueError, "step must be at least 0"),
        (lambda rng: rng.seek(episode=[1, 2]), ValueError, r"shape \(4,\)"),
        (lambda rng: ss.philox4x32([[0] * 4], [[0] * 3]), ValueError, r"\(n, 2\)"),
    ],
)
def test_bad_arguments(call, error, message):
    rng = ss.Random(0, 4, device="cpu")
    before = rng.uniform("x")
    with pytest.raises(error, match=message):
        call(rng)
    assert_same_bits(rng.uniform("x"), before)


def test_seed_everything(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")

    def draws(seed):
        ss.seed_everything(seed)
        return random.random(), np.random.rand(), torch.rand(1, device=device).item()

    with deterministic(False):
        assert draws(2**40) == draws(2**40)
        assert all(a != b for a, b in zip(draws(3), draws(4), strict=True))
        assert torch.are_deterministic_algorithms_enabled() and torch.backends.cudnn.deterministic
        assert ss.seed_everything(5, deterministic=False) == 5
        assert not torch.are_deterministic_algorithms_enabled()
