"""The training script on a task with several agents, for which it trains one policy."""

import json

import pytest

from learning import run_script


@pytest.mark.usefixtures("learner")
def test_it_trains_and_plays_a_task_with_dict_actions(tmp_path):
    small = ["--num-envs=2", "--device=cpu", "--option=episode_length=5", f"--out={tmp_path}"]
    assert run_script("--task=simstate/Handover-v0", "--iterations=1", *small) == 0
    assert run_script("--play", "--video-steps=0", *small) == 0
    (results,) = (json.loads(path.read_text()) for path in tmp_path.glob("eval*.json"))
    for means in (results["policy"], results["zero actions"]):
        own = means["agents/giver/return"] + means["agents/taker/return"]
        assert means["return"] == pytest.approx(own, rel=1e-5) and own > 0
