"""Runs a script's iterations, and keeps their curve and checkpoints."""

import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from simstate.recording.setup import changes, conditions_of, source_hash
from simstate.rl.batch import Statistics
from simstate.storage.lock import FolderGoneError
from simstate.train.checkpoint import (
    SCRIPT_HASH,
    Checkpoint,
    process_state,
    restore_process,
    weights_hash,
)
from simstate.train.curve import HASH, Curve
from simstate.train.export import to_onnx
from simstate.train.folder import Folder
from simstate.train.interface import describe_env, with_formulas
from simstate.train.logs import Logs
from simstate.train.plan import Plan, build_learner
from simstate.train.ranks import Ranks
from simstate.train.run import Script

_REDRAW_SECONDS = 60  # drawing the curve takes about one second


class Training:
    """The training loop of one process, from scratch or from the checkpoint `start`.

    Constructing it changes no file, so a run that cannot start loses nothing.
    """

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
        self._curve = start.curve if start else Curve()
        self._seconds = start.seconds if start else 0.0
        self._replaces = start is None and ranks.on_first(lambda: folder.has_run)
        self._drawn_at = time.monotonic()
        built = build_learner(script, plan, ranks, flags, start)
        self._run, self._env, self._ppo, self._networks = built
        self._interface = describe_env(self._env)
        self._logs = Logs(flags.logger if ranks.is_first else "none", folder, vars(plan))
        self._episode_totals = _EpisodeTotals(ranks)
        self._env.batch.listener = self._episode_totals.add
        self._conditions = conditions_of(self._env.batch.core, ["rsl-rl-lib", "tensordict"])
        self._conditions[SCRIPT_HASH] = source_hash([script.build, script.iterate])
        self._trained_under = start.conditions if start else self._conditions
        if start is not None:
            self._ppo.load(start.learner, None, strict=True)
            restore_process(self._env, self._ppo, start.ranks[ranks.rank])
        if changed := "; ".join(changes(self._trained_under, self._conditions)):
            warnings.warn(f"the weights may differ from an unbroken run's: {changed}", stacklevel=1)

    def run(self) -> None:
        """Train to the last iteration and print a summary, or say what is kept if it stops."""
        self._print(self._networks.describe())
        try:
            with self._logs:
                self._train()
        except FolderGoneError:
            raise
        except KeyboardInterrupt:
            self._print(f"interrupted; {self._what_is_kept()}", sys.stderr)
            self._draw()
            raise
        except Exception:
            self._print(f"stopped; {self._what_is_kept()}", sys.stderr)
            raise
        finally:
            if hasattr(self._ppo, "close"):  # rsl-rl's own PPO has no graphs to free
                self._ppo.close()
        self._draw()
        if self._ranks.is_first:
            self._attempt("its policy has no from_action", self._add_formulas)
            self._attempt(f"{self._folder.policy.name} is not", self._export)
        self._env.close()
        self._report()

    def _train(self) -> None:
        """Run the remaining iterations, with a checkpoint before, now and then, and after.

        A run that replaces another writes nothing until every rank has done an iteration.
        """
        if not self._replaces:
            self._save()
        done = len(self._curve)
        goal = self._plan.iterations
        is_quiet = not self._ranks.is_first
        also_saved = (goal, 1) if self._replaces else (goal,)
        with tqdm(desc="training", initial=done, total=goal, disable=is_quiet) as bar:
            for iteration in range(done + 1, goal + 1):
                before = self._seconds
                if shown := self._iterate():
                    bar.set_postfix(shown, refresh=False)
                bar.update()
                if iteration % self._plan.checkpoint_every == 0 or iteration in also_saved:
                    self._save()
                self._logs.add(self._curve, self._seconds - before)

    def _what_is_kept(self) -> str:
        if self._folder.saved is not None:
            return f"--resume goes on after iteration {self._folder.saved}"
        return "the earlier run was not replaced" if self._replaces else "nothing was saved"

    def _iterate(self) -> dict[str, Any]:
        """Run one iteration, add it to the curve, and return what the progress bar shows."""
        start = time.perf_counter()
        done = len(self._curve)
        numbers = self._script.iterate(replace(self._run, iteration=done), self._env, self._ppo)
        steps, episodes, means = self._episode_totals.take()
        # The device has caught up, so a capacity grows here and not whenever the news arrives.
        self._env.batch.core.runner.reporter.poll()
        self._curve.add(steps, episodes, means, numbers, weights_hash(self._ppo.save()))
        self._seconds += time.perf_counter() - start
        self._trained_under = self._conditions
        shown = ("return", "length", "success")
        return {name: means[name] for name in shown if means.get(name) is not None}

    def _save(self) -> None:
        """Gather every rank's state, and have rank 0 write the checkpoint."""
        states = self._ranks.gather(process_state(self._env, self._ppo))
        checkpoint = Checkpoint(
            plan=self._plan,
            conditions=self._trained_under,
            seconds=self._seconds,
            curve=self._curve,
            networks=self._networks,
            interface=self._interface,
            learner=self._ppo.save(),
            ranks=states,
        )

        def write() -> None:
            self._write(checkpoint)
            if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
                self._draw()

        self._ranks.on_first(write)

    def _write(self, checkpoint: Checkpoint) -> None:
        scene = self._env.batch.core.scene
        metadata = {
            "device": self._run.device,
            "backend": scene.backend,
            "guarantee": scene.guarantee.name,
            "python": sys.version.split()[0],
        }
        self._folder.save(checkpoint, metadata)

    def _draw(self) -> None:
        if self._ranks.is_first:
            self._folder.draw(self._curve, f"{self._plan.task}, seed {self._plan.seed}")
        self._drawn_at = time.monotonic()

    def _attempt(self, loss: str, work: Callable[[], None]) -> None:
        """Do work that follows the last checkpoint, or else say why not. The run stays good."""
        try:
            work()
        except FolderGoneError:
            raise
        except Exception as error:  # it runs the user's code
            self._print(f"the run is saved, but {loss}: {error}", sys.stderr)

    def _add_formulas(self) -> None:
        """Add to the last checkpoint how actions become controls, which takes running the task.

        Only now can nothing that the task does there change a weight, or lose one.
        """
        interface = with_formulas(self._interface, self._env.batch.core)
        if interface.actuators != self._interface.actuators:
            self._write(replace(self._folder.load(), interface=interface))

    def _export(self) -> None:
        folder = self._folder
        folder.save_policy(to_onnx(folder.load(), self._run.out)[0])
        self._print(f"exported: {self._run.out / folder.policy.name}")

    def _report(self) -> None:
        done = len(self._curve)
        steps = self._curve.env_steps
        seconds = self._seconds
        self._print(
            f"task: {self._plan.task}, seed {self._plan.seed}, in {self._run.out}\n"
            f"trained: {done} iterations, {steps:,} env steps, {seconds:.1f} s\n"
            f"rate: {steps / seconds:,.0f} env steps a second\n"
            f"weights sha256: {self._curve.rows[-1][HASH]}"
        )

    def _print(self, text: str, file: Any = None) -> None:
        if self._ranks.is_first:
            print(text, file=file)


class _EpisodeTotals:
    """The statistics of the episodes that end in an iteration, summed over all ranks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] = []
        self._steps = 0
        self._sums: list[torch.Tensor] = []  # the number of episodes, and then each statistic

    def add(self, done: torch.Tensor, episode: Statistics) -> None:
        """Sum up the statistics of some steps, without waiting for the device."""
        table = torch.stack([x.double() for x in (done, *episode.values())])
        self._sums.append(torch.where(done, table, 0).flatten(1).sum(dim=1))
        self._names = list(episode)
        self._steps += done.numel()

    def take(self) -> tuple[int, int, dict[str, float | None]]:
        """Return the totals of the steps since the last call. Every rank must call it.

        Returns:
            The number of env steps, the number of ended episodes, and the mean of each of their
                statistics, which is `None` if none ended.
        """
        if not self._sums:
            raise RuntimeError("an iteration must step the env that `build` returned")
        sums = torch.stack(self._sums).cpu().numpy().sum(axis=0)
        steps = self._steps * self._ranks.size
        self._sums = []
        self._steps = 0
        count, *totals = np.sum(self._ranks.gather(sums), axis=0).tolist()
        means = [total / count if count else None for total in totals]
        return steps, int(count), dict(zip(self._names, means, strict=True))
