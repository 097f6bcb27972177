import pytest
import torch
from torch import nn

from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import SCORES
from tests.osr.scores.problems import fitted, make_problem, rows, through

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class AllScores(nn.ModuleList):
    def forward(self, features, logits, head_score):
        return tuple(score(Outputs(features, logits, head_score)) for score in self)


@pytest.mark.filterwarnings("ignore:.*The axis name")
@pytest.mark.onnx
def test_exportable_scores_match_in_onnxruntime(tmp_path):
    problem = make_problem()
    names = [name for name, score in SCORES.items() if score.exportable]
    options = {"gen": {"top_classes": 3}}  # the default would skip the selection, with so few classes
    model = AllScores(fitted(name, problem.data, **options.get(name, {})) for name in names).eval()
    path, batch = str(tmp_path / "scores.onnx"), {0: torch.export.Dim("batch")}
    torch.onnx.export(
        model, tuple(rows(problem.queries, slice(4))), path, dynamo=True, dynamic_shapes=(batch,) * 3, verbose=False
    )
    session = onnxruntime.InferenceSession(path)

    layer, features = problem.data.last_layer, problem.queries.features
    cases = {
        "one image": rows(problem.queries, slice(1)),
        "many images": problem.queries,
        "tied features": through(layer, features.round()),
        "zero features": through(layer, 0 * features[:2]),
        "confident": through(layer, 30 * features),
    }
    for case, outputs in cases.items():
        results = session.run(None, {name: part.numpy() for name, part in outputs._asdict().items()})
        expected = {name: score(outputs) for name, score in zip(names, model, strict=True)}
        actual = dict(zip(names, map(torch.from_numpy, results), strict=True))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=lambda text, c=case: f"{c}: {text}")
