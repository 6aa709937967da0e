"""Turns a model in floats into one whose layers each have their own arithmetic.

The source framework knows nothing of these roundings. So there are two checks: of the imported
graph in floats against the framework, here, and later of the module against that graph with its
quantisers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.core.precision import Precision
from fusetune.core.size import is_inside
from fusetune.frontends.model import Model
from fusetune.frontends.sizes import Sizing
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.passes import normalised
from fusetune.fusion.rewrites.spell_out_attention import spell_out_attention
from fusetune.measure.verify_module import draw_samples, model_tolerance, verify_module
from fusetune.mixing.apply import with_plan
from fusetune.mixing.choice import Choice, Goal, choose_plan
from fusetune.mixing.report import Mix, mix_of, notes_on
from fusetune.mixing.samples import Inputs, Samples, calibration_samples
from fusetune.mixing.simulation import Simulation
from fusetune.mixing.sites import find_sites
from fusetune.mixing.times import Timer
from fusetune.mixing.ways import EXACT, Plan
from fusetune.ranges.tuned_sizes import typical_sizes
from fusetune.tir.sizes import deciding


@dataclass(frozen=True)
class Converted:
    """`held_back` has the user's values of some inputs, on which to report the error. The
    largest that the simulation has shown is `simulated`.
    """

    models: list[Model]
    held_back: Sequence[Inputs] = ({},)
    mix: Mix | None = None
    simulated: float = 0


@dataclass(frozen=True)
class Conversion:
    """With no `calibration`, activations are scaled at run time.

    `tolerance` is of the error against the model in floats. The simulation gets only a `share` of
    it, once a module has shown that it was too hopeful.
    """

    precision: Precision
    fusion: FusionOptions
    calibration: Mapping[str, Array] | None
    seed: int
    tolerance: float
    share: float = 1

    def __call__(
        self, models: Sequence[Model], floats: Sequence[Precision], timer: Timer
    ) -> Converted:
        """Return one model's sizes and regions again. `floats` are those that the device has."""
        first, samples, name = models[0], list[Inputs](), self.precision.name
        if first.traced.state:
            raise FusetuneError(
                f"--precision {name} takes no model with state; use --quantize int8"
            )
        if first.steered:
            note = f"the model is quantised already, so --precision {name} changes nothing"
            return Converted([replace(each, notes=(*each.notes, note)) for each in models], ())
        if self.calibration is None:
            sized = first.at(typical_sizes(first.sizing.ranges))
        else:
            sized, samples = calibration_samples(first, self.calibration)
            sized = _with_example(sized, samples)
        limit = self.share * self.tolerance if self.tolerance < 1 else None
        goal = Goal(limit) if self.precision.is_integer else Goal(limit, floats, timer)
        usual, notes = self._choice(sized, samples, goal, {})
        choices, made = [usual], []
        for model in (_with_example(each, samples) for each in models):
            choice = usual
            # Another region may have other layers, or give the same ones other values.
            if not is_inside(sized.sizing.sizes, model.sizing.region):
                typical = model.at(typical_sizes(model.sizing.ranges))
                earlier = {key: way for each in choices for key, way in each.ways.items()}
                fitted = list(map(typical.sizing.fitted, samples))
                choices.append(choice := self._choice(typical, fitted, goal, earlier)[0])
            made.append(self._converted(model, choice.ways))
        notes = (*first.notes, *notes, *notes_on(choices, len(samples), self.tolerance, goal))
        typical_sizing = first.sizing.at(typical_sizes(first.sizing.ranges))
        held_back = [
            _real(typical_sizing, each) for each in usual.samples.held_back[: len(samples)]
        ]
        return Converted(
            [replace(each, notes=notes) for each in made],
            held_back or [_real(typical_sizing, None)],
            mix_of(usual, self.tolerance) if goal.timer else None,
            usual.error if limit else 0,
        )

    def _choice(
        self, model: Model, given: Sequence[Inputs], goal: Goal, earlier: Plan
    ) -> tuple[Choice, tuple[str, ...]]:
        """Also return what weakens the check of the import, and the judgement of the error."""
        drawn, real = draw_samples(model, self.seed), _real(model.sizing, next(iter(given), None))
        if given:
            samples = Samples.real(given)
        else:
            held_back = {**drawn[0].inputs, **real}
            other = draw_samples(model, self.seed + 1)[-1].inputs
            samples = Samples([held_back, other], [held_back], [other])
        with deciding(model.traced.region):
            # Attention's products are rounded, and computed, one by one.
            apart = replace(self.fusion, disabled=self.fusion.disabled | {"attention"})
            graph = normalised(model.traced, self.fusion)
            spelled = spell_out_attention(graph, apart)
            simulation = Simulation(model, spelled, find_sites(spelled, model.sizing.has_ranges))
            outputs = (simulation.outputs(each.inputs, {}) for each in drawn)
            named = [dict(zip(model.output_names, each, strict=True)) for each in outputs]
            notes = list(verify_module(named, model, drawn, model_tolerance(model)).notes)
            choice = choose_plan(model, graph, simulation, samples, goal, earlier)
        if not any(each.any() for each in real.values()):
            notes.append(
                "the error was judged on random inputs, and yours may give another; give real "
                "examples, or --calibration"
            )
        if choice.saw_all or self.share < 1:
            notes.append(
                "the error is reported on a sample that had a say in the layers' precisions"
            )
        return choice, tuple(notes)

    def _converted(self, model: Model, ways: Plan) -> Model:
        if not (plan := {key: way for key, way in ways.items() if way is not EXACT}):
            return model
        graph = normalised(model.traced, self.fusion)
        with deciding(model.traced.region):
            return with_plan(model, graph, find_sites(graph, model.sizing.has_ranges), plan)


def _with_example(model: Model, samples: Sequence[Inputs]) -> Model:
    """Unless the user gives examples, a real sample serves for verification."""
    if model.sizing.given or not samples:
        return model
    return replace(model, sizing=replace(model.sizing, given=samples[0]))


def _real(sizing: Sizing, sample: Inputs | None) -> Inputs:
    """Return the sample, or else the user's examples, at these sizes."""
    own = sizing if sample is None else replace(sizing, given=sample)
    return {**own.fitted(own.given), **own.integers}
