"""Runs a script's iterations, and keeps their curve and checkpoints."""

import sys
import time
import warnings
from argparse import Namespace
from typing import Any

from tqdm import tqdm

from simstate.repro.conditions import changes, conditions_of
from simstate.train.checkpoint import Checkpoint, process_state, restore_process, weights_hash
from simstate.train.curve import HASH, Curve
from simstate.train.folder import Folder
from simstate.train.learner import build_learner
from simstate.train.plan import Plan
from simstate.train.ranks import Ranks
from simstate.train.run import Build, Iterate
from simstate.train.tally import Tally

_REDRAW_SECONDS = 60  # a picture takes about one


class Training:
    """Building it changes no file, so a run that cannot start loses nothing."""

    def __init__(
        self, build: Build, plan: Plan, ranks: Ranks, flags: Namespace, folder: Folder
    ) -> None:
        self._plan, self._ranks, self._folder = plan, ranks, folder
        self._every = flags.checkpoint_every
        self._run, self._env, self._algorithm = build_learner(build, plan, ranks, flags.backend)
        self._core = self._env._batch.core
        self._conditions = conditions_of(self._core, ["rsl-rl-lib", "tensordict"])
        self._curve, self._seconds, self._saved = Curve(), 0.0, 0
        self._tally = Tally(ranks)
        self._env._batch.listener = self._tally.add
        self._drawn_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        restore_process(self._env, checkpoint.ranks[self._ranks.rank])
        self._algorithm.load(checkpoint.learner, None, strict=True)
        self._curve, self._seconds = checkpoint.curve, checkpoint.seconds
        if changed := changes(checkpoint.conditions, self._conditions):
            warnings.warn(
                f"the weights may differ from an unbroken run's: {'; '.join(changed)}", stacklevel=1
            )

    def finish(self, iterate: Iterate) -> None:
        self._save()
        done, goal, hidden = len(self._curve), self._plan.iterations, not self._ranks.is_first
        try:
            with tqdm(desc="training", initial=done, total=goal, disable=hidden) as bar:
                while len(self._curve) < goal:
                    if shown := self._iterate(iterate):
                        bar.set_postfix(shown, refresh=False)
                    bar.update()
                    if len(self._curve) % self._every == 0 or len(self._curve) == goal:
                        self._save()
        except KeyboardInterrupt:
            if self._ranks.is_first:
                print(
                    f"interrupted; --resume goes on after iteration {self._saved}", file=sys.stderr
                )
            raise
        self._env.close()
        if self._ranks.is_first:
            self._draw()
            self._report()

    def _iterate(self, iterate: Iterate) -> dict[str, Any]:
        """Returns what the progress bar shows."""
        start = time.perf_counter()
        numbers = iterate(self._run, self._env, self._algorithm)
        steps, episodes, means = self._tally.take()
        steps += int(self._curve.rows[-1]["env_steps"]) if self._curve else 0
        row = {"iteration": len(self._curve) + 1, "env_steps": steps, "episodes": episodes}
        others = {name: float(number) for name, number in numbers.items()}
        named = {f"info/{name}" if name in row | others else name: x for name, x in means.items()}
        self._curve.add(row | named | others | {HASH: weights_hash(self._algorithm.save())})
        self._seconds += time.perf_counter() - start
        shown = ("return", "length", "success")
        return {name: means[name] for name in shown if means.get(name) is not None}

    def _save(self) -> None:
        states = self._ranks.gather(process_state(self._env))
        learner, scene = self._algorithm.save(), self._core.scene
        checkpoint = Checkpoint(
            self._plan, self._conditions, self._seconds, self._curve, learner, states
        )
        about = {"device": self._run.device, "backend": scene.backend}
        about |= {"guarantee": scene.guarantee.name, "python": sys.version.split()[0]}
        self._ranks.on_first(lambda: self._folder.save(checkpoint, about))
        self._saved = len(self._curve)
        if self._ranks.is_first and time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        self._curve.draw(self._folder.picture, f"{self._plan.task}, seed {self._plan.seed}")
        self._drawn_at = time.monotonic()

    def _report(self) -> None:
        last, seconds = self._curve.rows[-1], self._seconds
        steps = int(last["env_steps"])
        print(f"task: {self._plan.task}, seed {self._plan.seed}, in {self._folder.path}")
        print(f"trained: {last['iteration']} iterations, {steps:,} env steps, {seconds:.1f} s")
        print(f"rate: {steps / seconds:,.0f} env steps a second")
        print(f"weights sha256: {last[HASH]}")
