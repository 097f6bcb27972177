import cv2
import numpy as np
import pytest
import torch
from torch import nn

from rcd_mm.features.tracing import trace_into_cache
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import SCORES
from rcd_runtime.predict.graph_cache import open_graph
from rcd_runtime.predict.onnx_model import run_each
from tests.osr.scores.problems import fitted, make_problem, rows, through

onnxruntime = pytest.importorskip("onnxruntime")
graphs = pytest.importorskip("rcd_mm.exporting.graphs")
NAMES = [name for name, score in SCORES.items() if score.exportable]


class AllScores(nn.ModuleList):
    def forward(self, joined):
        features, logits, head_score = joined.split([20, 5, 1], dim=1)
        return tuple(score(Outputs(features, logits, head_score[:, 0])) for score in self)


def joined(outputs):
    return torch.cat([outputs.features, outputs.logits, outputs.head_score[:, None]], dim=1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """All scores as one module, its files by their precision, and awkward inputs."""
    problem, folder = make_problem(), tmp_path_factory.mktemp("scores")
    options = {"gen": {"top_classes": 3}}  # the default would skip the selection, with so few classes
    scores = AllScores(fitted(name, problem.data, **options.get(name, {})) for name in NAMES)
    graph = graphs.traced(scores, joined(problem.queries)[:4], "outputs", [f"score_{name}" for name in NAMES])
    graphs.save(graphs.chained(graph), folder / "float64.onnx")
    graphs.narrow_to_float32(graph)
    graphs.save(graph, folder / "float32.onnx")
    layer, features = problem.data.last_layer, problem.queries.features
    cases = {
        "one image": rows(problem.queries, slice(1)),
        "many images": problem.queries,
        "tied features": through(layer, features.round()),
        "zero features": through(layer, 0 * features[:2]),
        "confident": through(layer, 30 * features),
    }
    return scores, folder, {case: joined(outputs) for case, outputs in cases.items()}


def in_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, {"outputs": inputs})


def in_opencv(path):
    if int(cv2.__version__.partition(".")[0]) < 5:
        pytest.skip("OpenCV has free shapes from version 5 on")
    network = cv2.dnn.readNetFromONNX(str(path))

    def run(inputs):
        network.setInput(inputs)
        return network.forward([f"score_{name}" for name in NAMES])

    return run


@pytest.mark.onnx
@pytest.mark.parametrize("runtime", [in_onnxruntime, in_opencv])
@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-5), ("float32", 1e-4)])
def test_exportable_scores_match_torch(exported, runtime, precision, tolerance):
    scores, folder, cases = exported
    run, faults = runtime(folder / f"{precision}.onnx"), []
    for case, inputs in cases.items():
        for name, actual, expected in zip(NAMES, run(inputs.numpy()), scores(inputs), strict=True):
            assert actual.dtype == precision
            # OpenCV's exp is never below about 1e-35, and GEN takes its tenth root.
            slack = 1e-3 if (runtime, name, case) == (in_opencv, "gen", "confident") else tolerance
            if not np.allclose(actual.ravel(), expected, rtol=10 * tolerance, atol=slack):
                faults.append((case, name, np.abs(actual.ravel() - expected.numpy()).max()))
    assert not faults


@pytest.mark.onnx
def test_exportable_scores_are_traced_for_a_models_folder(exported):
    scores, _, cases = exported
    trace_into_cache("scores", lambda: AllScores(scores), cases["many images"][:3], NAMES, lambda outputs: {})
    inputs = torch.cat(list(cases.values()))
    for name, actual, expected in zip(
        NAMES, run_each(open_graph("scores"), inputs.numpy()), scores(inputs), strict=True
    ):
        assert actual == pytest.approx(expected.numpy(), rel=1e-4, abs=1e-5), name
