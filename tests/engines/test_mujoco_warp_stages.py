"""Our quicker stages for MuJoCo Warp give the bits of the engine's own."""

import mujoco
import mujoco_warp as mjw
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import TASKS, assert_same_bits, build_yard, enable_all, make, play, random_actions
from simstate.compute.streams import warp_scope
from simstate.engines.mjwarp import constants, plan, private
from simstate.engines.mjwarp.row_order import sort_rows

SORTS = mjw.DeterminismType.CONTACTS | mjw.DeterminismType.CONSTRAINT
# Every kind of row. The level box has contacts with the same x, and two pairs that repeat them.
RIG = """<mujoco><option cone="%s" jacobian="dense"/>
  <default><geom size="0.05" conaffinity="0"/></default>
  <worldbody><geom name="floor" type="plane" size="1 1 1" conaffinity="1"/>
    <body name="box" pos="0 0 0.04"><freejoint/><geom name="box" type="box" size=".05 .05 .05"/>
    </body>
    <body name="ball" pos="1 0 0.04"><freejoint/><geom condim="6"/><geom pos=".1 0 0" condim="1"/>
      <body name="arm"><joint name="a" range="-1 1" margin="1" frictionloss="1"/>
        <geom pos="0 .2 0"/>
        <body><joint name="b" range="10 20" frictionloss="2"/><geom pos="0 .4 0"/>
          <body name="hand"><joint type="ball" range="0 1"/><geom pos="0 .6 0"/></body>
    </body></body></body>
  </worldbody>
  <contact><pair geom1="floor" geom2="box" friction=".9 .9"/>
    <pair geom1="floor" geom2="box" friction=".2 .2"/></contact>
  <equality><joint joint1="a" joint2="b"/><weld body1="arm" body2="box"/>
    <connect body1="hand" anchor="0 0 0"/></equality>
</mujoco>"""


def constraint_rows(host, qpos, sort):
    """Each env's rows, with the place and friction of each contact in place of its id."""
    model, data = mjw.put_model(host), mjw.make_data(host, len(qpos), nconmax=24, njmax=128)
    data.qpos.assign(qpos)
    model.opt.deterministic = SORTS if sort == "engine" else mjw.DeterminismType.NONE
    mjw.fwd_kinematics(model, data)
    mjw.collision(model, data)
    mjw.com_vel(model, data)
    mjw.make_constraint(model, data)
    if sort == "ours":
        sort_rows(model, data)
    names = ("type", "id", "pos", "margin", "D", "vel", "aref", "frictionloss", "J")
    efc, contact = {x: getattr(data.efc, x).numpy() for x in names}, data.contact
    of_contacts = [x.numpy() for x in (contact.pos, contact.friction, contact.efc_address)]
    envs = []
    for env, count in enumerate(data.nefc.numpy()):
        rows = {name: values[env, :count] for name, values in efc.items()}
        ids = rows.pop("id")
        is_contact = rows["type"] >= mujoco.mjtConstraint.mjCNSTR_CONTACT_FRICTIONLESS.value
        envs.append([rows, ids[~is_contact], *(x[ids[is_contact]] for x in of_contacts)])
    return envs, data.dof_frictionadr.numpy()


@pytest.mark.parametrize("cone", ["pyramidal", pytest.param("elliptic", marks=pytest.mark.cuda)])
def test_mujoco_warp_rows_get_the_order_of_its_own_sorts(device, cone):
    host = mujoco.MjModel.from_xml_string(RIG % cone)
    noise = np.random.default_rng(0).normal(0, 0.05, (512 if device == "cuda" else 16, host.nq))
    noise[::2, :7] = 0
    qpos = (host.qpos0 + noise).astype(np.float32)
    with warp_scope(torch.empty(0, device=device).device):
        ours, engine, unsorted = (constraint_rows(host, qpos, x) for x in ("ours", "engine", None))
    assert_same_bits(ours, engine)
    assert max(len(env[0]["type"]) for env in ours[0]) > 32
    with pytest.raises(AssertionError):
        assert_same_bits(unsorted, engine)


def test_mujoco_warp_constants_are_those_of_set_const_however_many_envs_change(device):
    yard = build_yard(40, enable_all, device=device, engine="mujoco_warp")
    engine, rng = yard.scene.simulation.engine, ss.Random(0, 40, device=device)
    assert engine._derive_beside is not None
    names, seen = ("body_subtreemass", "body_invweight0", "dof_invweight0", "geom_rbound"), set()
    for step, envs in enumerate([[], [7], [39, 0, 12], [1, 2, 3, 4], [], range(40), [5]]):
        rng.seek(step=step)
        chosen = {"mask": [env in envs for env in range(40)]}
        yard.box.set_mass(rng.uniform("box", 0.1, 3), **chosen)
        yard.crawler.set_link_masses(rng.uniform("links", 0.1, 3, shape=3), **chosen)
        yard.crawler.root_link.set_center_of_mass(rng.normal("com", 0, 0.02, shape=3), **chosen)
        yard.crane.set_armature(rng.uniform("armature", shape=5), **chosen)
        yard.scene.step()
        ours = [getattr(engine.model, name).numpy().copy() for name in names]
        engine._run(constants._derive_all)
        assert_same_bits(ours, [getattr(engine.model, name).numpy() for name in names])
        seen.add(ours[1].tobytes())
    assert len(seen) == 6


@pytest.mark.cuda
@pytest.mark.parametrize("task", TASKS)
def test_a_task_keeps_its_bits_on_the_engines_own_stages(task, monkeypatch):
    def run():
        env = make(task, 1024, device="cuda", stagger=True, episode_length=40)
        env.reset(seed=3)
        return play(env, random_actions(env, 100))

    ours = run()
    monkeypatch.delitem(plan._BATCH_INDEPENDENT_CHOICES.parts, private.SORT_ROWS)
    monkeypatch.setattr(constants, "_can_branch", lambda _: False)
    assert_same_bits(run(), ours)
