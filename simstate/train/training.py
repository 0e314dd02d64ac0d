"""Runs a script's iterations, and keeps their curve and checkpoints."""

import sys
import time
import warnings
from argparse import Namespace
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from simstate.recording.setup import changes, conditions_of, source_hash
from simstate.storage.lock import FolderGoneError
from simstate.train.checkpoint import Checkpoint, process_state, restore_process, weights_hash
from simstate.train.curve import HASH, Curve
from simstate.train.episode_totals import EpisodeTotals
from simstate.train.folder import Folder
from simstate.train.learner import build_learner
from simstate.train.plan import Plan
from simstate.train.ranks import Ranks
from simstate.train.run import Script

_REDRAW_SECONDS = 60  # a picture takes about one


class Training:
    """Building it changes no file, so a run that cannot start loses nothing."""

    def __init__(
        self,
        script: Script,
        plan: Plan,
        ranks: Ranks,
        flags: Namespace,
        folder: Folder,
        start: Checkpoint | None,
    ) -> None:
        self._script = script
        self._plan = plan
        self._ranks = ranks
        self._folder = folder
        self._curve, self._seconds = (start.curve, start.seconds) if start else (Curve(), 0.0)
        self._replaces = start is None and ranks.on_first(lambda: folder.has_run)
        self._drawn_at = time.monotonic()
        built = build_learner(script, plan, ranks, flags, len(self._curve))
        self._run, self._env, self._ppo = built
        self._tally = EpisodeTotals(ranks)
        self._env.batch.listener = self._tally.add
        self._conditions = conditions_of(self._env.batch.core, ["rsl-rl-lib", "tensordict"])
        self._conditions["the hash of the script"] = source_hash([script.build, script.iterate])
        self._trained_under = start.conditions if start else self._conditions
        if start is not None:
            self._ppo.load(start.learner, None, strict=True)
            restore_process(self._env, self._ppo, start.ranks[ranks.rank])
        if changed := "; ".join(changes(self._trained_under, self._conditions)):
            warnings.warn(f"the weights may differ from an unbroken run's: {changed}", stacklevel=1)

    def finish(self) -> None:
        try:
            self._train()
        except FolderGoneError:
            raise
        except KeyboardInterrupt:
            self._say(f"interrupted; {self._what_is_kept()}", sys.stderr)
            self._draw()
            raise
        except Exception:
            self._say(f"stopped; {self._what_is_kept()}", sys.stderr)
            raise
        self._env.close()
        self._draw()
        self._report()

    def _train(self) -> None:
        """A run that replaces another writes nothing until every rank has done an iteration."""
        if not self._replaces:
            self._save()
        done = len(self._curve)
        goal = self._plan.iterations
        hidden = not self._ranks.is_first
        also_saved = (goal, 1) if self._replaces else (goal,)
        with tqdm(desc="training", initial=done, total=goal, disable=hidden) as bar:
            for iteration in range(done + 1, goal + 1):
                if shown := self._iterate():
                    bar.set_postfix(shown, refresh=False)
                bar.update()
                if iteration % self._plan.checkpoint_every == 0 or iteration in also_saved:
                    self._save()

    def _what_is_kept(self) -> str:
        if self._folder.saved is not None:
            return f"--resume goes on after iteration {self._folder.saved}"
        return "the earlier run was not replaced" if self._replaces else "nothing was saved"

    def _iterate(self) -> dict[str, Any]:
        """Returns what the progress bar shows."""
        start = time.perf_counter()
        done = len(self._curve)
        numbers = self._script.iterate(replace(self._run, iteration=done), self._env, self._ppo)
        steps, episodes, means = self._tally.take()
        self._curve.add(steps, episodes, means, numbers, weights_hash(self._ppo.save()))
        self._seconds += time.perf_counter() - start
        self._trained_under = self._conditions
        shown = ("return", "length", "success")
        return {name: means[name] for name in shown if means.get(name) is not None}

    def _save(self) -> None:
        states = self._ranks.gather(process_state(self._env, self._ppo))
        checkpoint = Checkpoint(
            self._plan, self._trained_under, self._seconds, self._curve, self._ppo.save(), states
        )
        scene = self._env.batch.core.scene
        about = {"device": self._run.device, "backend": scene.backend}
        about |= {"guarantee": scene.guarantee.name, "python": sys.version.split()[0]}

        def write() -> None:
            self._folder.save(checkpoint, about)
            if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
                self._draw()

        self._ranks.on_first(write)

    def _draw(self) -> None:
        if self._ranks.is_first:
            self._folder.draw(self._curve, f"{self._plan.task}, seed {self._plan.seed}")
        self._drawn_at = time.monotonic()

    def _report(self) -> None:
        done = len(self._curve)
        steps = self._curve.env_steps
        seconds = self._seconds
        self._say(
            f"task: {self._plan.task}, seed {self._plan.seed}, in {self._run.out}\n"
            f"trained: {done} iterations, {steps:,} env steps, {seconds:.1f} s\n"
            f"rate: {steps / seconds:,.0f} env steps a second\n"
            f"weights sha256: {self._curve.rows[-1][HASH]}"
        )

    def _say(self, text: str, file: Any = None) -> None:
        if self._ranks.is_first:
            print(text, file=file)
