"""How strange a row is, and which of its cells make it so."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ebm.distributions.binned import BinnedModel
from ebm.distributions.binned_training import Examples
from ebm.distributions.discrete_training import cell_log_probs
from ebm.inference.completion import Joint
from ebm.inference.conformal import UNSEEN_PENALTY, Conformal, without_outliers
from ebm.inference.groups import distance_to_groups, microaggregate
from ebm.inference.latent import Latent
from ebm.nets.network_energy import FARTHEST
from ebm.tensors import in_chunks
from ebm.transforms.columns import Column
from ebm.transforms.robust import tame_std

VIEW_WEIGHTS = (1.0, 1.0, 2.0)
MOST_GROUPED_ROWS, NEAREST_GROUPS = 10_240, 2
REFERENCE_ROWS, MANY_ROWS = 2000, 5000
CHUNK_ROWS = 512  # each is compared with every group
WILD_SHARE = 0.1  # of wrong cells, which are not merely another row's


@dataclass(frozen=True)
class OutlierRule(Conformal):
    """The energy alone, which is the rule for a binary table."""

    def scores(self, joint: Joint, values: Tensor) -> Tensor:
        # Rounded, so that equal rows tie exactly, whatever batch they came in.
        energies = (-joint.log_axes(values)).round(decimals=6)
        return energies + UNSEEN_PENALTY * joint.schema.unseen(values).sum(1)

    def blame(self, joint: Joint, values: Tensor) -> Tensor:
        """How far the score falls when each cell is blanked."""
        count, schema = len(joint.schema.columns), joint.schema
        without = [
            self.scores(joint, schema.expanded(values[:, :count].masked_fill(blank, math.nan)))
            for blank in torch.eye(count, dtype=torch.bool)
        ]
        return self.scores(joint, values)[:, None] - torch.stack(without, 1)


def _is_nominal(column: Column) -> bool:
    """Whether its values have no order, and so no distance. Flags and numeric codes have one."""
    return len(column.categories) > 2 and any(isinstance(each, str) for each in column.categories)


def _filled(joint: Joint, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinates and values with a central value in each gap, and log p of the discrete cells."""
    latent, schema = joint.latent, joint.schema
    assert isinstance(latent, Latent)
    x, rows = latent.filled_centrally(schema.encode(values)), values.clone()
    rows[:, schema.modelled] = schema.decode(x, valid=False)[:, schema.modelled]
    if not (joint.discrete and schema.discrete):
        return x, rows, x.new_zeros(len(x))
    rows, log_discrete = joint.discrete.central(schema, rows)
    return x, rows, log_discrete.round(decimals=4)


@dataclass(frozen=True)
class NumberRule(OutlierRule):
    """A row of numbers can be strange in three ways, and no one of them serves every table:

    - its energy is high behind the warp, where every column is Gaussian: an unusual combination;
    - its density is low in the data's own units: a thin tail or a gap;
    - it lies far, in standard deviations, from the nearest ordinary rows.

    The score adds the three, each measured against its spread among ordinary rows. The first two
    are close kin, so the third counts double.
    """

    column_scales: Tensor  # of the axes and discrete variables; infinite where there is no distance
    landmarks: Tensor  # the means of small groups of rows, over those scales
    scatters: Tensor  # of those groups
    neighbours: int  # how many of them count
    centres: Tensor  # of each view, as are the spreads
    spreads: Tensor

    @classmethod
    def fit(cls, joint: Joint, ordinary: Tensor) -> "NumberRule":
        schema = joint.schema
        free = schema.modelled + schema.discrete
        scales = torch.stack([tame_std(each) for each in ordinary[:, free].T])
        ordered = torch.tensor([not _is_nominal(schema.variables[j]) for j in free])
        scales = torch.where(ordered & (scales > 0), scales, math.inf)
        grouped = _filled(joint, ordinary[:MOST_GROUPED_ROWS])[1][:, free] / scales
        unset = torch.empty(0)
        rule = cls(unset, scales, *microaggregate(grouped), NEAREST_GROUPS, unset, unset)
        views = rule.views(joint, ordinary[:REFERENCE_ROWS])
        low, middle, high = views.quantile(views.new_tensor([0.1, 0.5, 0.9]), dim=0)
        tamed = torch.stack([without_outliers(each) for each in views.T], 1)
        spreads = torch.maximum(high - low, (tamed - middle).abs().mean(0)).clamp(min=1e-2)
        return replace(rule, centres=middle, spreads=spreads / views.new_tensor(VIEW_WEIGHTS))

    def views(self, joint: Joint, values: Tensor) -> Tensor:
        latent, schema = joint.latent, joint.schema
        assert isinstance(latent, Latent)
        x, rows, log_discrete = _filled(joint, values)
        y, log_det = latent.transform.forward(x)
        log_det = log_det.clamp(min=-FARTHEST)  # −∞ outside a support
        energy, centre = latent.precise.energy(y) - log_discrete, self.landmarks.mean(0)
        rows = rows[:, schema.modelled + schema.discrete] / self.column_scales
        rows, landmarks = (rows - centre).clamp(-FARTHEST, FARTHEST), self.landmarks - centre

        def distance(part: Tensor) -> Tensor:
            return distance_to_groups(part, landmarks, self.scatters, self.neighbours)

        # A support's coordinates stretch its edge to infinity, and a row there is not strange.
        unusual = energy - log_det if latent.transform.support else energy
        return torch.stack([unusual, energy - log_det, in_chunks(distance, rows, CHUNK_ROWS)], 1)

    def strangeness(self, joint: Joint, values: Tensor) -> Tensor:
        rows = min(16 * CHUNK_ROWS, 2**20 // values.shape[1])
        views = in_chunks(lambda part: self.views(joint, part), values, rows)
        return ((views - self.centres) / self.spreads).sum(1)

    def scores(self, joint: Joint, values: Tensor) -> Tensor:
        unseen = joint.schema.unseen(values).sum(1)
        return self.strangeness(joint, values) + UNSEEN_PENALTY * unseen


@dataclass(frozen=True)
class CellRule(OutlierRule):
    """log Σⱼ q(xⱼ) / p(xⱼ | the rest): the odds that some cell is wrong, for a table of categories.

    Likelihood would flag every rare row. Here q, the law of a wrong cell, is mostly the column's
    own marginal, and otherwise spread evenly over its bins and far into its tails.

    The cells of a row from another population may well agree with each other. So the score also
    rises with the row's strangeness as a whole, once that passes most ordinary rows'.
    """

    conditionals: BinnedModel
    rows: int  # that it was fitted on
    whole_rows: NumberRule
    onset: float = 0.0  # the strangeness at which the rise begins
    slope: float = 0.0

    @classmethod
    def fit(cls, joint: Joint, ordinary: Tensor, examples: Examples | None) -> "CellRule":
        if examples is None:
            held, train = ordinary.tensor_split([len(ordinary) // 8 + 1])
            examples = Examples.of(joint.schema, train, torch.ones_like(train[:, 0]), held)
        conditionals, held = examples.leave_one_out(), examples.held_out
        rule = cls(torch.empty(0), conditionals, len(ordinary) + 2, NumberRule.fit(joint, ordinary))
        measures = (rule.scores, rule.whole_rows.strangeness)
        usual = torch.stack([measure(joint, held[:REFERENCE_ROWS]) for measure in measures])
        middle, high = usual.quantile(usual.new_tensor([0.5, 0.9]), dim=1)
        spreads = (high - middle).clamp(min=0.1).tolist()
        return replace(
            rule, onset=float(middle[1]) + spreads[1] / 2, slope=2 * spreads[0] / spreads[1]
        )

    def _log_odds(self, joint: Joint, values: Tensor) -> Tensor:
        """Of each variable; −∞ for an empty cell."""
        schema, model = joint.schema, self.conditionals
        cells = model.binning.cells(schema, values)
        log_probs = cell_log_probs(model.network.precise, cells).clamp(min=-2 * math.log(self.rows))
        odds = torch.full_like(values, -math.inf)
        for place, j in enumerate(model.binning.order):
            bins, masses = (
                model.binning.bins[place],
                model.network.variables[place].log_masses.exp(),
            )
            classes, x = cells.classes[:, place], schema.variables[j].encode(values[:, j], 0.0)
            tail = (classes == 0) | (classes == len(bins) - 1)
            beyond = torch.where(tail, bins.within(x, cells.bins[:, place])[0].clamp(min=1e-300), 1)
            wrong = (1 - WILD_SHARE) * masses[classes] + WILD_SHARE / len(masses) / beyond**0.8
            odds[:, j] = (wrong.log() - log_probs[:, place]).masked_fill(classes < 0, -math.inf)
        return odds.masked_fill(schema.unseen(values), 2 * math.log(self.rows))

    def scores(self, joint: Joint, values: Tensor) -> Tensor:
        odds = self._log_odds(joint, values)
        of_cells = odds.logsumexp(1) - odds.isfinite().sum(1).clamp(min=1).log()
        excess = (self.whole_rows.strangeness(joint, values) - self.onset).clamp(min=0)
        return of_cells.nan_to_num(neginf=0) + self.slope * excess

    def blame(self, joint: Joint, values: Tensor) -> Tensor:
        """The chance that each cell is the wrong one, if one is."""
        schema, shares = joint.schema, self._log_odds(joint, values).softmax(1).nan_to_num()
        blame = shares[:, : len(schema.columns)].clone()
        for part, share in zip(schema.parts, shares[:, len(schema.columns) :].T, strict=True):
            assert part.part is not None
            blame[:, schema.names.index(next(iter(part.part.terms)))] += share
        return blame


def fit_outlier_rule(
    joint: Joint, ordinary: Tensor, untouched: Tensor, examples: Examples | None
) -> OutlierRule:
    schema, rule = joint.schema, OutlierRule(torch.empty(0))
    # Codes often come as numbers. Their conditionals beat distances only if learnt from many rows.
    are_codes = len(schema.discrete) > len(schema.modelled) and len(ordinary) >= MANY_ROWS
    if are_codes or any(_is_nominal(schema.variables[j]) for j in schema.discrete):
        rule = CellRule.fit(joint, ordinary, examples)
    elif isinstance(joint.latent, Latent):
        rule = NumberRule.fit(joint, ordinary)
    return replace(rule, calibration=without_outliers(rule.scores(joint, untouched)))
