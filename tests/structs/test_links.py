"""Several links read at once give what each gives alone."""

import pytest
import torch

import simstate as ss
from helpers import add_yard, assert_same_bits, build_yard, shake


def test_a_batch_of_links_is_current_and_in_the_order_asked_for(physics):
    yard = build_yard(3, **physics)
    for robot in (yard.crane, yard.crawler):
        links = robot.find_links(list(robot.links_map)[::-1])
        for seed in (0, 1):
            shake(yard, seed)
            assert_same_bits(links.pose.raw_pose, torch.stack([x.pose.raw_pose for x in links], 1))
            shake(yard, seed + 2)
            for name in ("linear_velocity", "angular_velocity", "state"):
                batch = getattr(links, name)
                assert_same_bits(batch, torch.stack([getattr(x, name) for x in links], dim=1))


def test_it_is_a_list_that_follows_its_own_changes():
    yard = build_yard(2, device="cpu")
    links = yard.crane.find_links(["hook", "tip"])
    assert links == [yard.crane.links_map["hook"], yard.crane.links_map["tip"]]
    links.pop(0)
    assert_same_bits(links.state[:, 0], links[0].state)
    links.append(yard.crawler.root_link)
    with pytest.raises(ValueError, match="not a link of the same articulation"):
        _ = links.state
    with pytest.raises(RuntimeError, match="no state until its scene is built"):
        _ = add_yard(ss.SceneBuilder()).crane.find_links("tip").pose
