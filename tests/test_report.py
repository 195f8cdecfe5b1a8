import base64
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pytest
from helpers import Corridor, build_true_mdp

import flambe_rl as fl
from flambe_rl.cli import main
from flambe_rl.data.spaces import Codec
from flambe_rl.report import geometry, verdict
from flambe_rl.report.nodes import LatentGraph

FORMAT_1 = Path(__file__).parent / "data" / "format-1"
MARKUP_TEXT = '<script>"&$\\x{$'


class ParsedPage(HTMLParser):
    """The tags, text and embedded SVG drawings of a report."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]
        self.drawings = [ElementTree.fromstring(base64.b64decode(i["src"].split(",")[1])) for i in self.images]
        self.drawn_text = "\n".join("".join(drawing.itertext()) for drawing in self.drawings)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def build_exact_model(env):
    """A model with the env's own factors."""
    summary = fl.Summary(0, 0, 0, "", 0, False, [], [], [])
    return fl.Model(
        Codec.from_spaces(env.observation_space, env.action_space), build_true_mdp(env), [], summary, None, None
    )


def build_evaluation(mean, margin, predicted):
    return fl.Evaluation(mean, (mean - margin, mean + margin), predicted, 0, np.array([mean - 1, mean + 1]))


@pytest.fixture(scope="module")
def corridor_model():
    return fl.explore(Corridor, episodes=100)


@pytest.fixture
def run_report(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("FLAMBE_RL_TRACEBACK", raising=False)
    shutil.copytree(FORMAT_1 / "run", "old")
    return lambda *arguments: (main(["report", *arguments]), *capsys.readouterr())


def test_graph_widths_and_colors_match_probabilities():
    rng = np.random.default_rng(0)
    kernel = rng.dirichlet(np.full(4, 0.3), (3, 4, 2))
    env = fl.FiniteMDP.from_kernel(kernel, start=np.eye(4)[2])
    axes = fl.report.graph(build_exact_model(env)).axes[0]
    state = {text.get_position(): int(text.get_text()) for text in axes.texts if not hasattr(text, "xy")}
    state[0, 0], drawn = 2, np.zeros((3, 4, 4))
    for lines in axes.collections[:-2]:
        for (source, target), width in zip(lines.get_segments(), lines.get_linewidths(), strict=False):
            drawn[int(source[0]), state[tuple(source)], state[tuple(target)]] = width / 3
    max_probabilities = kernel.max(2) * (kernel.max(2) >= 0.05)
    max_probabilities[0, [0, 1, 3]] = 0
    assert drawn == pytest.approx(max_probabilities, abs=1e-6)
    occupancies = [env.start]
    for step in kernel.mean(2):
        occupancies.append(occupancies[-1] @ step)
    node_markers = axes.collections[-2]
    assert node_markers.get_array().tolist() == pytest.approx(
        [occupancies[int(x)][state[x, y]] for x, y in node_markers.get_offsets().data]
    )


def test_signed_features_are_drawn_as_transition_probabilities():
    kernel = np.random.default_rng(1).dirichlet(np.ones(3), (3, 2))
    mixing = np.array([[1.0, -2, 0], [0, 1, 3], [-1, 0, 1]])
    graph = LatentGraph(build_exact_model(fl.FiniteMDP(kernel @ mixing, np.linalg.inv(mixing), horizon=2)))
    sources, targets = graph.build_nodes(0), graph.build_nodes(1)
    rows, columns = (nodes.emissions.toarray().argmax(1) for nodes in (sources, targets))
    assert (targets.kind, len(targets)) == ("group", 3)
    assert graph.build_edges(1, sources, targets).max_probability == pytest.approx(kernel.max(1)[np.ix_(rows, columns)])


def test_stationary_graph_counts_visits_and_omits_untried_actions():
    spaces = {"observation_space": gym.spaces.Discrete(4), "action_space": gym.spaces.Discrete(2)}
    obs, action, step = np.array([[0, 1, 2, 0], [1, 1, 1, 0], [0, 1, 2, 0]])
    next_obs = np.array([1, 2, 3, 0])
    data = fl.Transitions(
        obs=obs, action=action, reward=0 * obs, next_obs=next_obs, terminated=next_obs == 3, step=step, **spaces
    )
    model = fl.fit(data, horizon=4, stationary=True, classes=fl.Tabular())
    graph = LatentGraph(model)
    nodes = graph.build_nodes(0)
    state = (nodes.emissions @ nodes.outcomes.x).argmax(1)
    assert {(state[i], state[j]) for i, j in np.argwhere(graph.build_edges(1, nodes, nodes).max_probability)} == {
        *zip(obs, next_obs, strict=True)
    }
    assert nodes.visits[state.argsort()] == pytest.approx(np.array([15, 15, 7, 3]) / 16)
    assert state[nodes.terminal_mask].tolist() == [3]
    assert verdict.assess_coverage(model)[1:3] == ("bad", "66.6%")
    assert fl.report.coverage(model).axes[0].patches[0].get_data().values.tolist() == [2, 1, 1, 0]


def test_lock_graph_labels_correct_actions(lock_model, make_lock):
    labels = {text.xy[0]: text.get_text() for text in fl.report.graph(lock_model).axes[0].texts if hasattr(text, "xy")}
    for h, actions in enumerate(make_lock().unwrapped.rules.combination):
        assert set(map(int, labels[h].split(","))) == set(actions[:2].tolist())  # of the two live states


def test_coverage_plot_maps_bins_to_steps(corridor_model):
    edges = np.arange(100) * 250 // 100
    progress = fl.Progress(0, 1, 1, 7, 250, 1, 0.0, tuple(range(1, 101)))
    axes = fl.report.coverage(
        replace(corridor_model, summary=replace(corridor_model.summary, history=[progress]))
    ).axes[0]
    assert axes.images[0].get_array()[0].tolist() == np.searchsorted(edges, np.arange(250), "right").tolist()
    assert set(axes.lines[0].get_xdata()) == {6.5}


@pytest.mark.parametrize("channels_first", [False, True])
def test_images_are_shown_as_images(channels_first):
    def render_frame(position):
        image = np.zeros((6, 5, 3), np.uint8)
        image[2, position, 0] = 255
        return image

    def encode_position(position):
        return {
            "view": render_frame(position).transpose(2, 0, 1) if channels_first else render_frame(position),
            "lives": 1,
        }

    space = gym.spaces.Dict(
        view=gym.spaces.Box(0, 255, encode_position(0)["view"].shape, np.uint8), lives=gym.spaces.Discrete(2)
    )
    figure = fl.report.observations(fl.explore(Corridor(space, encode_position), episodes=40))
    displayed_images = {(255 * axes.images[0].get_array().data).astype(np.uint8).tobytes() for axes in figure.axes}
    assert displayed_images == {render_frame(position).tobytes() for position in range(5)}


def test_two_coordinates_are_shown_as_a_phase_plot():
    model = fl.explore("MountainCar-v0", steps=600, classes=fl.Interpolated(), stationary=True)
    points = fl.report.observations(model).axes[0].collections[0].get_offsets().data
    assert len(points) == model.rank > 120
    assert set(map(tuple, points.tolist())) <= set(map(tuple, model.transitions.next_obs.tolist()))


def test_projected_features_keep_their_distances():
    kernel = np.array([[[1, 0, 0], [0, 1, 0]], [[0, 0, 1], [0.5, 0.5, 0]], [[0, 0.2, 0.8], [1, 0, 0]]])
    axes = fl.report.features(build_exact_model(fl.FiniteMDP.from_kernel(kernel, horizon=2)), 1).axes[0]
    drawn, expected = (
        np.sort(np.linalg.norm(points[:, None] - points, axis=2).ravel())
        for points in (axes.collections[0].get_offsets().data, kernel.reshape(6, 3))
    )
    assert drawn == pytest.approx(expected, abs=0.1)


def test_path_graph_layout_is_collinear():
    positions = geometry.compute_graph_layout(np.eye(9, k=1, dtype=bool))
    assert np.linalg.norm(positions - positions[0], axis=1) == pytest.approx(np.arange(9), abs=0.1)


@pytest.mark.parametrize(
    ("achieved", "margin", "predicted", "expected"),
    [
        (1, 0, 0.99, ("good", "good")),
        (0.5, 0.05, 1, ("bad", "good")),
        (0.5, 0.6, 1, ("good", "bad")),
        (0.05, 0.01, 0.05, ("good", "bad")),
    ],
)
def test_returns_are_compared_with_prediction_and_random_policy(achieved, margin, predicted, expected):
    measured, random = build_evaluation(achieved, margin, predicted), build_evaluation(0.05, 0.01, np.nan)
    assert (verdict.assess_prediction(measured).status, verdict.assess_return(measured, random).status) == expected
    assert [line.get_xdata()[0] for line in fl.report.returns(measured, random).axes[0].lines] == [
        achieved,
        predicted,
        0.05,
    ]


def test_unsolved_lock_is_flagged(lock_model, tmp_path):
    model = fl.explore("flambe_rl/Lock-v0", env_args={"horizon": 12}, episodes=200)
    fl.report.page(model, tmp_path / "page.html")
    assert "shows trouble in: coverage" in ParsedPage(tmp_path / "page.html").text
    assert verdict.assess_coverage(lock_model).status == verdict.assess_likelihood(lock_model).status == "good"


def test_user_text_is_escaped_and_page_has_no_external_links(tmp_path):
    class MarkupNamedClass(fl.Tabular):
        name = MARKUP_TEXT

    key = "$\\{$<\x01位"
    env = Corridor(gym.spaces.Dict({key: gym.spaces.Discrete(5)}), lambda position: {key: position})
    model, path = fl.explore(env, episodes=40, classes=MarkupNamedClass()), tmp_path / "page.html"
    fl.report.page(
        model, path, title=MARKUP_TEXT + "\udcff", missing=MARKUP_TEXT, settings={MARKUP_TEXT: [MARKUP_TEXT]}
    )
    page = ParsedPage(path)
    assert page.text.count(MARKUP_TEXT) == 6  # title, heading, reason, class, and a setting's name and value
    assert MARKUP_TEXT in page.drawn_text
    assert "$\\{$<\\x01位=3" in page.drawn_text
    elements = page.tags + [(node.tag, node.attrib) for drawing in page.drawings for node in drawing.iter()]
    assert not [tag for tag, _ in elements if tag.endswith("script")]
    links = [
        value for _, attributes in elements for name, value in attributes.items() if name.endswith(("src", "href"))
    ]
    assert {re.match("data:|#|", link)[0] for link in links} == {"data:", "#"}
    assert not re.search(r"url\(|@import|https?:", page.text)
    assert all(image["alt"] for image in page.images)


@pytest.mark.parametrize(
    "path", sorted({*FORMAT_1.glob("*.safetensors")} - {*FORMAT_1.glob("user-*")}), ids=lambda path: path.stem
)
def test_every_model_of_format_version_1_has_a_page(path, tmp_path):
    model = fl.load(path)
    fl.report.page(model, tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert len(page.drawings) == 6
    assert model.summary.stopped in page.text
    assert model.summary.classes[0] in page.drawn_text


@dataclass(frozen=True)
class IdentitySampler(fl.Sampler):
    def features(self, x):
        return np.ones((len(x), 2, 1))

    def sample(self, x, action, rng):
        return x, np.ones(len(x), bool)


class IdentityClass(fl.FunctionClass):
    def fit(self, data, context):
        return IdentitySampler()


def test_users_sampler_of_rank_1_with_steps_that_have_no_data(tmp_path):
    env = Corridor(size=2, horizon=1000, decode_action=lambda action: 1)
    model = fl.explore(env, episodes=20, classes=IdentityClass(), stationary=False)
    assert fl.report.page(model, tmp_path / "page.html")[0].status == "good"
    assert "No data lie beyond step 0." in ParsedPage(tmp_path / "page.html").text
    assert "No action was tried" in fl.report.features(model, 999).get_label()


def test_invalid_arguments_are_rejected(corridor_model):
    with pytest.raises(TypeError, match="instance of Model"):
        fl.report.graph("run")
    with pytest.raises(TypeError, match="instance of Evaluation"):
        fl.report.returns(corridor_model)
    with pytest.raises(ValueError, match="step must be a whole number from 0 to 7"):
        fl.report.observations(corridor_model, 8)


def test_report_command_evaluates_reward_and_is_deterministic(run_report):
    Path("my.py").write_text("def late(obs, action, next_obs, step):\n    return 3.0 * step * (action == 1)\n")
    arguments = ("old", "--reward", "my.py:late", "--episodes", "40", "--json")
    status, stdout, _ = run_report(*arguments)
    result, first = json.loads(stdout), Path("old/report.html").read_bytes()
    assert (status, result["mean_return"], result["predicted_return"]) == (0, 3, pytest.approx(3, abs=1e-3))
    assert 0.5 < result["random_return"] < 2.5
    assert len(ParsedPage(result["path"]).drawings) == 7
    run_report(*arguments)
    assert Path("old/report.html").read_bytes() == first


@pytest.mark.filterwarnings("ignore:The env could not be run")
@pytest.mark.parametrize(
    ("env", "episodes", "reason"),
    [
        (None, "5", "knows no env"),
        ("Missing-v0", "5", "`Missing` doesn't exist"),
        ("Missing-v0", "0", "--episodes is 0"),
    ],
)
def test_report_is_written_without_env(run_report, env, episodes, reason):
    Path("old/run.json").write_text(json.dumps({"env": env, "env_args": []}))
    status, stdout, _ = run_report("old", "--episodes", episodes, "--json")
    assert (status, json.loads(stdout)["mean_return"]) == (0, None)
    assert reason in ParsedPage("old/report.html").text


def test_report_command_rejects_invalid_input(run_report):
    assert "is not a run directory" in run_report("nowhere")[2]
    assert "episodes must be a whole number" in run_report("old", "--episodes", "-1")[2]


def test_help_imports_no_optional_libraries_and_figures_do_not_import_pyplot():
    code = (
        "import sys, flambe_rl as fl; from flambe_rl.cli import main; main(['report', '--help']);"
        "assert not {'matplotlib', 'jax', 'scipy'} & set(sys.modules);"
        "fl.report.graph(fl.load(sys.argv[1])); assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, FORMAT_1 / "tabular.safetensors"], check=True, capture_output=True)
