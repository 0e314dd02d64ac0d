"""The hashes that are part of a recording's format, and what pictures cost a recorder."""

import numpy as np
import pytest
import torch

import simstate as ss
from helpers import make, no_host_sync, play, random_actions
from simstate.cli.main import main
from simstate.recording.hashes import ObservationHasher, hash_rows
from simstate.recording.reader import Reader, key_of
from sketched import SKETCH, Sketch, watch


def mix(state):
    product = state * 0x5851F42D4C957F2D % 2**64
    return product ^ product >> 32


def test_the_hash_of_a_state_follows_its_definition(device):
    rows = torch.randint(-(2**31), 2**31, (2, 3, 5), generator=torch.Generator().manual_seed(0))
    expected = []
    for row in rows.view(6, 5)[:, [4, 0, 2]].tolist():
        state = 1
        for word in row:
            state = mix(state ^ word % 2**32)
        expected.append(state)
    columns = torch.tensor([4, 0, 2], dtype=torch.int32, device=device)
    hashes = hash_rows(rows.int().to(device), columns)
    assert [x % 2**64 for x in hashes.flatten().tolist()] == expected


def test_the_hash_of_an_observation_follows_its_definition(device):
    rng = np.random.default_rng(0)
    arrays = {
        "rgb": rng.integers(256, size=(5, 64, 64, 3), dtype=np.uint8),
        "odd": rng.integers(256, size=(5, 31, 33, 3), dtype=np.uint8),
        "depth": rng.random((5, 3, 7), np.float32),
        "count": rng.integers(-(2**62), 2**62, 5),
        "flag": rng.random(5) < 0.5,
        "short": rng.integers(-999, 999, (5, 3), np.int16),
        "empty": np.zeros((5, 0), np.float32),
    }
    expected = []
    for env in (4, 0, 2):
        rows = [arrays[name][env].tobytes() for name in sorted(arrays)]
        units = [x for row in rows for x in np.frombuffer(row, "u1" if len(row) % 4 else "<u4")]
        terms = (mix(mix(mix(place << 32 | int(x)))) for place, x in enumerate(units, 1))
        expected.append(sum(terms) % 2**64)
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    hashes = ObservationHasher(torch.tensor([4, 0, 2], device=device))(tensors)
    assert [x % 2**64 for x in hashes.tolist()] == expected


def test_one_bit_of_one_pixel_shows_in_a_replay(tmp_path, device, monkeypatch, capsys):
    watch(tmp_path, steps=3, obs_mode="rgb", size=(64, 64), device=device)
    command = ["replay", str(tmp_path), "--env=1", "--episode=0"]
    assert main(command) == 0

    def observe(self, own=Sketch.observe):
        observation = own(self)
        observation["front_rgb"][:, 63, 63, 2] ^= 1
        return observation

    monkeypatch.setattr(Sketch, "observe", observe)
    assert main(command) == 1
    assert "differed at step 1: the observation\n" in capsys.readouterr().out


def test_a_recorder_keeps_no_more_for_pictures_than_for_states(tmp_path):
    def kept(obs_mode):
        env = make(SKETCH, 2, device="cpu", obs_mode=obs_mode, size=(128, 128))
        env = ss.Recorder(env, tmp_path / obs_mode)
        env.reset(seed=0)
        play(env, random_actions(env, 3))
        _, samples = env._session._buffer._held
        env.close()
        return sum(tensor.nbytes for sample in samples for tensor in sample)

    assert 0 < kept("all") == kept("state")


@pytest.mark.cuda
def test_a_captured_rollout_hashes_pictures_as_single_steps_do(tmp_path):
    def hashes(name, captures):
        base = make(SKETCH, 64, device="cuda", obs_mode="all", size=(128, 128))
        env = ss.Recorder(base, tmp_path / name)
        env.reset(seed=0)
        actions = random_actions(env, 3)

        def steps():
            for action in actions:
                env.step(action)

        rollout = base.capture(steps) if captures else steps
        for _ in range(3):
            rollout()
        with no_host_sync():
            steps()
        env.close()
        reader = Reader(tmp_path / name)
        table = reader.trajectories()
        read = reader.read([key_of(table, i) for i in range(len(table["env"]))])
        return np.concatenate([each["steps/observation_hash"] for each in read]).tolist()

    captured = hashes("captured", True)
    assert captured == hashes("stepped", False) and len(set(captured)) == len(captured)
