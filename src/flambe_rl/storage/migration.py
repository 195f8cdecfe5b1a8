"""Format versions, and the conversion of nodes that an earlier release wrote."""

from __future__ import annotations

from typing import Any

from flambe_rl.storage.schema import USER_PREFIX

FORMAT_VERSION = 2

# The keys of each built-in type of format version 1, which stored users' types under their bare names too.
_VERSION_1_KEYS = {
    "Body": "leaves scale shape built_in",
    "Budget": "max_episodes max_steps episodes steps",
    "Categories": "sizes start",
    "Checkpoint": "settings data metrics max_starts restarts run",
    "Codec": "observation action",
    "Counts": "known outcome_state terminated table",
    "Encoder": "center weight bias hidden_weight hidden_bias output_weight body",
    "Exploration": "learner budget history first_round",
    "FactoredDynamics": "counts phi mu",
    "FiniteDynamics": "choice phi outcomes",
    "Fit": "dynamics by",
    "GaussianDynamics": "f q state_of latent_of prior table visits outcomes means noise mixing",
    "Group": "keys parts named",
    "Growth": "gained round went_on cut",
    "InterpolatedDynamics": "motion anchors going_on cells visits rough",
    "LatentDynamics": "f q state_of latent_of prior table visits outcomes",
    "Learner": "store _classes rank _stationary _memory seed mdp shared parts capacity _selector _suited _blank "
    "_round _final _tallied _surveyed _survey_growth _starts",
    "Log": "codec observations source action target reward terminated step starts",
    "LowRankMDP": "start steps points",
    "Model": "codec mdp rewards summary fixed_rank transitions",
    "Motion": "center scale stride predictor",
    "Network": "motion predictor center unit",
    "Noise": "scale axes variance",
    "Numbers": "low high",
    "Outcomes": "x terminated mu",
    "Part": "steps fit tallies fitted searched changed stable settled likelihood scored counts_then",
    "Predictor": "weights biases",
    "Progress": "round episodes steps depth horizon rank likelihood coverage",
    "PrototypeDynamics": "counts quantiser",
    "Quantiser": "origin centres sizes noise spread _labels",
    "Regressed": "source outcomes inverse",
    "RewardModel": "table scale center slope exception_keys exceptions network",
    "Selector": "_favourite _lost_at",
    "Sparse": "index weight size",
    "Summary": "episodes steps transitions stopped seed stationary classes ranks history",
    "TabularDynamics": "counts",
    "Tally": "counts gram",
    "Transitions": "log",
    "Unvisited": "outcomes num_actions",
}


class NewerFormatError(ValueError):
    """The file is intact, but a later release wrote it."""


def validate_version(version: int, source: object) -> None:
    """Raise NewerFormatError if this release cannot read the file `source`, which has the format `version`."""
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{source} has format version {version}, newer than the {FORMAT_VERSION} that this release reads; "
            "upgrade flambe-rl"
        )


def migrate_nodes(nodes: list[dict[str, Any]], version: int) -> list[dict[str, Any]]:
    """`nodes` with the tags of this release. Those whose values need converting are marked with their `version`."""
    if version == FORMAT_VERSION:
        return nodes
    return [_migrate_version_1_node(node) if "type" in node else node for node in nodes]


def _migrate_version_1_node(node: dict[str, Any]) -> dict[str, Any]:
    tag = node["type"]
    if tag not in _VERSION_1_KEYS or not node["fields"].keys() <= set(_VERSION_1_KEYS[tag].split()):
        return node | {"type": USER_PREFIX + tag}
    return node | {"version": 1}
