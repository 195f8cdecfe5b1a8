"""HOMER (Misra et al. 2020): abstract states from a classifier that tells real transitions from swapped ones.

Departures from the paper:

- One classifier has both bottlenecks, on x and on x'. Its first start is the library's clustering.
- The number of abstract states comes from the data: codes that the counts cannot tell apart are merged.
- Reaching policies and the last plan come from value iteration on the transitions already collected, with the
  abstract states as features. PSDP would need fresh episodes for every step of every policy.
- Where observations recur exactly, a code for each competes with the bottleneck on held-out transitions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Unpack, cast

import numpy as np

from flambe_rl.baselines.base import Learned, NotApplicable, Options, open_trial
from flambe_rl.baselines.levels import explore_by_level, harden_encoder, is_index_space
from flambe_rl.data.table import Batch
from flambe_rl.learning.selection import HeldOutSelector
from flambe_rl.models.base import Context, Dynamics
from flambe_rl.models.gaussian import Gaussian
from flambe_rl.models.latent import LatentDynamics, build_latent_dynamics
from flambe_rl.models.neural import FIT_ROWS, SLOTS, Neural
from flambe_rl.models.survey import Survey
from flambe_rl.models.tabular import Tabular
from flambe_rl.networks.encoder import Encoder
from flambe_rl.simulation.opening import EnvLike

MIN_SEARCH_ROWS = 200  # with fewer transitions, encoders learn nothing from random starts
MASKED_LOGIT = -1e9  # its softmax weight is 0


@dataclass(frozen=True)
class Contrastive(Neural):
    """`Neural`'s encoders as the bottlenecks of the classifier. They are soft in training and discrete after it."""

    def get_objective(self) -> Any:
        from flambe_rl.networks.training import compute_contrastive_likelihood  # only here, since it imports JAX

        return compute_contrastive_likelihood

    def fit(self, batch: Batch, context: Context) -> LatentDynamics:
        """Random restarts follow only if the first start leaves something to explain."""
        model: LatentDynamics = Gaussian().fit(batch, context)
        start = replace(model, f=_pad_encoder(model.f), q=_pad_encoder(model.q))
        for is_search in (False, True):
            soft = super().fit(batch, replace(context, warm_start=start, is_search=is_search))
            model = build_latent_dynamics(
                harden_encoder(soft.f), harden_encoder(soft.q), batch, min(len(batch), FIT_ROWS), context.rank
            )
            if model.is_deterministic(batch) or len(batch) < MIN_SEARCH_ROWS:
                break
        return model


def _pad_encoder(encoder: Encoder) -> Encoder:
    """Pad the spare slots with codes of probability 0. Training would fit those to single transitions."""
    spare_count = -len(encoder.bias) % SLOTS
    bias = np.pad(encoder.bias, (0, spare_count), constant_values=MASKED_LOGIT)
    return Encoder.from_linear(encoder.center, np.pad(encoder.weight, ((0, 0), (0, spare_count))), bias)


def homer(env: EnvLike, *, hidden: int = 0, encoder: Any = None, **options: Unpack[Options]) -> Learned:
    """Explore level by level without the reward, then plan for it. It assumes a block MDP.

    Args:
        hidden: Units in each encoder's hidden layer. By default the encoders are linear.
        encoder: In place of `hidden`: "conv" or an Equinox module, as for `Neural`.

    `options` are those of `Options`. Returns the policy with the episodes and steps that it took. Raises
    `NotApplicable` if the env lacks what the algorithm requires.
    """
    classifier, tabular, selector = Contrastive(hidden, encoder), Tabular(), HeldOutSelector()
    with open_trial(env, **options) as trial:
        codec = trial.simulator.codec
        classifier.validate_spaces(codec)
        if encoder is not None and is_index_space(codec):
            raise NotApplicable("an encoder has nothing to read in a Discrete observation; leave it out")

        def fit_abstraction(batch: Batch, context: Context) -> Dynamics:
            if not tabular.is_applicable(Survey.from_batch(batch, codec, None)):
                return classifier.fit(batch, context)
            fit = selector.select_model([tabular, classifier], batch, context, None, len(batch) / batch.num_actions)
            return cast(Dynamics, fit.dynamics)

        return explore_by_level(trial, fit_abstraction)
