"""Algorithms by seeds by one swept env argument: the grid, its cells, and their results."""

ALGORITHM_NAMES = ("flambe", "pcid", "homer", "olive", "witness", "rep-ucb", "lsvi-ucb", "uniform")
EVALUATION_EPISODES = 1000  # a success rate is then known to ±0.03
SEEDS = 3  # the minimum for a useful confidence interval: with two, the t quantile is 12.7
