"""The tuning constants of the reward estimators. Rewards are standardized to a variance of 1."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RewardConfig:
    min_z_score: float = 2.5  # a smaller lead in the held-out score is a tie; some fifty estimators may lead by chance
    # The share of the variance that the step must explain. It explains less as a mere proxy of x, and plans would
    # then evaluate the reward anew at every step.
    min_step_gain: float = 1e-3
    exact_error: float = 1e-10  # a mean squared error that counts as 0
    rounding_error: float = 1e-24  # the mean squared error to which an exact fit is refined, so that ties stay ties

    # Ridge penalties, in transitions. Each is tried if the one before it gained.
    table_penalties: tuple[float, ...] = (0.25, 2.0, 16.0, 128.0, 1024.0)
    smooth_penalties: tuple[float, ...] = (1e-3, 1.0, 100.0)
    proximal_penalty: float = 1e-6  # on the change of each weight, which makes the solution unique
    max_direct_size: int = 150  # above this many weights, a sparse system is solved faster by conjugate gradients
    max_iterations: int = 200  # of conjugate gradients
    tolerance: float = 0.1  # they stop when an iteration would gain less than this many mean squared errors

    max_scale_updates: int = 4  # of alternating least squares between a term's weights and its factor for each step
    scale_penalty: float = 1e-3  # relative to a mean step's data; a step without data keeps the factor of the trend

    min_posterior: float = 1e-3  # smaller probabilities are rounded to 0, which keeps the design matrix sparse
    posterior_levels: int = 8  # transitions are merged if their posteriors agree to the inverse of this
    # The probability of a decoding error that halves a transition's weight. A potential needs the smaller one, since
    # such errors attenuate it, and the terms that make up for that do not telescope.
    decoding_error: float = 1e-2
    potential_decoding_error: float = 1e-5

    max_sample_size: int = 2**21  # numbers in the observations of a sample, which bounds the cost for images
    network_rows: int = 2**15  # as many as its training visits about twenty times
    smooth_rows: int = 2**14  # the cost of the smooth fit is rows * features²
    smooth_features: int = 128
    pilot_rows: int = 2**11  # of a small smooth fit that must beat the tables for the full one to be tried
    pilot_features: int = 32
    max_random_feature_width: int = 32  # in more dimensions, random features add little to the linear ones

    false_outlier_rate: float = 0.1  # a bound on the expected number of cells in a table that are outliers by chance
    min_outlier: float = 1.0  # smaller mean residuals are errors of approximation, not rare rewards


CONFIG = RewardConfig()
