"""A new kind of sensor needs nothing but its own class and a call from the builder."""

import numpy as np
import pytest
import torch

import simstate as ss
from helpers import Yard, assert_close, assert_same_bits, build_yard, make, play, random_actions
from simstate.buffers.view import DerivedView, View
from simstate.sensors.base import SensorKind
from simstate.structs.base import Struct


class Altimeter(Struct):
    @property
    def highest(self):
        return self._views["highest"].read()

    @property
    def drop(self):
        return self._views["drop"].read()


class Altimeters(SensorKind):
    """It keeps a body's greatest height in this episode, and tells how far below that it is."""

    def add(self, name, body):
        self.body, self.refreshes = self._contents.find(body), 0
        self.handles[name] = self.handle = Altimeter(name, self._contents.bindings)
        return self.handle

    def declare(self, draft):
        body = draft.model.body(self._contents.solids[self.body])
        draft.settings["altimeter"] = np.array([body.id])

    def bind(self, host):
        self.highest, self.drop = torch.zeros(2, host.num_envs, 1, device=host.context.device)
        self._contents.bindings[self.handle].update(
            highest=View(host.context, "highest", self.highest, row_shape=()),
            drop=DerivedView(host.context, "drop", self.drop, self, row_shape=()),
        )

    def step(self):
        torch.maximum(self.highest, self.body.pose.p[:, 2:], out=self.highest)

    def refresh(self):
        self.refreshes += 1
        self.drop.copy_(self.highest - self.body.pose.p[:, 2:])

    def reset(self, mask):
        torch.where(mask[:, None], self.body.pose.p[:, 2:], self.highest, out=self.highest)

    def state(self):
        return {"highest": self.highest}


def add_altimeter(builder, name, body, kind=Altimeters):
    """What the builder's method would be."""
    return builder._sensors_for(name, kind).add(name, body)


class Tossed(Yard):
    def build(self, builder):
        super().build(builder)
        self.altimeter = add_altimeter(builder, "altimeter", self.yard.box)

    def reset(self):
        self.yard.box.set_pose(ss.Pose(self.rng.uniform("height", [0, 2, 1], [0, 2, 2])))
        self.yard.box.set_linear_velocity([0, 0, 0.2])

    def before_substep(self, i):
        pass

    def observe(self):
        altimeter = self.altimeter
        height = self.yard.box.pose.p[:, 2]
        return torch.stack([height, altimeter.highest, altimeter.drop, altimeter.drop], dim=1)


def test_a_new_kind_is_stepped_reset_and_stored(device, tmp_path):
    env = make(Tossed, 3, device=device, ending=0, autoreset_mode="SameStep")
    first, _ = env.reset(seed=0)
    kind = env.scene.simulation.sensors.of(Altimeters)
    assert_same_bits(first[:, 1], first[:, 0])
    actions = random_actions(env, 7)
    *_, (last, *_) = play(env, actions[:6])
    assert_close(last[:, 1] - first[:, 0], 0.2**2 / (2 * 9.81), atol=6e-4)
    assert_same_bits(last[:, 2], last[:, 1] - last[:, 0])
    assert (last[:, 2] > 0.005).all()

    env.snapshot().save(tmp_path / "snapshot")
    renewed, *_ = env.step(actions[6])
    assert_same_bits(renewed[:, 1], renewed[:, 0])
    assert not torch.equal(renewed, first)
    snapshot = ss.Snapshot.load(tmp_path / "snapshot")
    assert_same_bits(snapshot.data.parts()["readings/highest"][:, 0], last[:, 1])
    assert_same_bits(env.restore(snapshot), last)

    before = kind.refreshes
    env.task.observe()
    assert kind.refreshes == before + 1  # for two reads in one hook


def test_a_new_kind_has_its_name_and_fails_with_its_env():
    builder = ss.SceneBuilder()
    box = builder.add_box("box", 0.1, pose=ss.Pose([0, 0, 3]))
    altimeter = add_altimeter(builder, "altimeter", box)
    with pytest.raises(ValueError, match="already used"):
        builder.add_field("altimeter")
    with pytest.raises(RuntimeError, match="no state until"):
        _ = altimeter.drop
    scene = builder.build(2, device="cpu")
    box.set_linear_velocity([torch.nan, 0, 0], env_ids=1)
    scene.step()
    assert altimeter.highest.isnan().tolist() == [False, True]
    scene.reset()
    assert altimeter.highest.tolist() == [3, 3]


def test_a_kind_that_reads_a_link_in_its_step_spoils_no_other(physics):
    def forces(with_altimeter):
        def declare(builder, yard):
            if with_altimeter:
                add_altimeter(builder, "altimeter", "crane/tip")
            yard.contact = builder.add_contact("contact", [yard.box, yard.crawler])

        yard = build_yard(2, declare, **physics)
        yard.scene.step(40)
        return yard.contact.force

    found = forces(with_altimeter=True)
    assert_close(found[:, 0, 2], 0.5 * 9.81, atol=0.05)
    assert_same_bits(found, forces(with_altimeter=False))


def test_a_kinds_mistakes_and_settings_are_checked():
    def build(*sensors):
        def declare(builder, _):
            with pytest.raises(ValueError, match="no body name 'nothing'"):
                add_altimeter(builder, "failed", "nothing")
            for i, (body, kind) in enumerate(sensors):
                add_altimeter(builder, f"sensor{i}", body, kind)

        return build_yard(1, declare, device="cpu").scene

    assert "readings/highest" not in build().snapshot().data.parts()
    with pytest.raises(ValueError, match="model has changed .* differs in altimeter"):
        build(("box", Altimeters)).restore(build(("paddle", Altimeters)).snapshot())
    with pytest.raises(ValueError, match="two kinds of sensor name their state 'highest'"):
        build(("box", Altimeters), ("box", type("Twins", (Altimeters,), {})))
