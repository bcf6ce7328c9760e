"""Each task without torch, as ONNX, in a pickle, and as a result for each example."""

import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from cli.running import python
from tasks.samples import RECIPES, sentences, trained, untrained

import gatewise
from gatewise.tasks.inference.graph import named_arrays
from gatewise.tasks.inference.recording import TorchRunner, record
from gatewise.tasks.tag.network import TagNetwork

every_task = pytest.mark.parametrize("name", RECIPES)

WITHOUT_TORCH = """
import pickle, sys
from contextlib import suppress
from pathlib import Path
sys.modules["torch"] = None
import gatewise
from gatewise.cli import main

folder, found = Path(sys.argv[1]), {}
for name, (pickled, data) in pickle.loads((folder / "given").read_bytes()).items():
    model = gatewise.load(folder / name)
    found[name] = model.predict_bytes(data[0][:20]), pickle.loads(pickled).evaluate(*data)
    with suppress(SystemExit):
        main(["export", str(folder / name), "-o", str(folder / f"{name}.onnx")])
found["generated"] = gatewise.load(folder / "words").generate("the dog", 2, top_k=1)
(folder / "found").write_bytes(pickle.dumps(found))
main(["predict", sys.argv[2], sys.argv[2]])
"""


def test_every_task_predicts_scores_and_exports_without_torch(tmp_path):
    given, expected = {}, {"generated": "the dog says woof"}
    for name in RECIPES:
        model, data = trained(name), RECIPES[name][1]()
        model.save(tmp_path / name)
        given[name] = pickle.dumps(model), data
        expected[name] = model.predict_bytes(data[0][:20]), pytest.approx(model.evaluate(*data), nan_ok=True)
    (tmp_path / "given").write_bytes(pickle.dumps(given))
    run = python(WITHOUT_TORCH, tmp_path, Path(__file__).with_name("stored") / "tagger-v1.safetensors")
    assert '".[tasks]"; then `gatewise convert' in " ".join(run.stderr.split()), run.stderr
    assert pickle.loads((tmp_path / "found").read_bytes()) == expected
    assert all((tmp_path / f"{name}.onnx").exists() for name in RECIPES)


def test_the_command_answers_one_row_without_loading_llvm(tmp_path):
    trained("seq2seq").save(tmp_path / "model")
    (tmp_path / "row.txt").write_text("120")
    script = "import sys; sys.modules['llvmlite'] = None; from gatewise.cli import main; main()"
    run = python(script, "predict", tmp_path / "model", tmp_path / "row.txt")
    assert "one two zero" in run.stdout, run.stderr


@every_task
def test_graphs_and_onnx_files_give_the_networks_results(name, tmp_path):
    model = trained(name)
    network, files = model.network, model.export_onnx(tmp_path / "model.onnx")
    recorded, calls = record(network), network.example_calls(11, 7)
    if "forward" in calls:
        examples = model.examples(*RECIPES[name][1]())
        calls["forward"] = (examples.batch(np.arange(len(examples.lengths))[:9]),)
    for path, (method, arguments) in zip(files, calls.items(), strict=True):
        graph, session = recorded.graphs[method], onnxruntime.InferenceSession(path)
        arrays = dict(named_arrays(graph.parameters, arguments))
        exported = session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})
        sides = (runner(method, *arguments) for runner in (TorchRunner(network, "cpu"), recorded))
        for right, *others in zip(
            *([side] if graph.is_single else side for side in sides), exported, strict=True
        ):
            for other in others:
                np.testing.assert_allclose(other, right, rtol=1e-4, atol=1e-4, strict=True)


@every_task
def test_results_hold_the_scores_and_each_example(name):
    model, data = trained(name), RECIPES[name][1]()
    results = model.results(*data)
    assert results.scores == pytest.approx(model.evaluate(*data), nan_ok=True)
    assert (
        len(list(results)) == len(results.examples.lengths) == len(results.actual) == len(results.predicted)
    )
    assert len(results.table()) >= len(results.inputs) == len(results)
    assert abs(model.score(*data)) == abs(results.scores[model.main_score.lstrip("-")])


@every_task
def test_a_pickle_names_only_the_public_class(name):
    pickled = pickle.dumps(trained(name))
    assert b"gatewise." not in pickled
    assert b"torch" not in pickled
    twin = pickle.loads(pickled)
    assert (twin.settings, twin.history) == (trained(name).settings, trained(name).history)
    torch.testing.assert_close(twin.network.state_dict(), trained(name).network.state_dict(), rtol=0, atol=0)


def test_a_change_to_the_network_reaches_its_predictions_and_its_file(tmp_path):
    trained("tagger").save(tmp_path / "model")
    model, words = gatewise.load(tmp_path / "model"), [["we", "met", "Abcd"]]
    assert model.predict(words) == [["O", "O", "B-PER"]]
    network = model.network
    network.output = torch.nn.Sequential(network.output, torch.nn.Identity())
    assert model.predict(words) == [["O", "O", "B-PER"]]
    network.output[0].bias.data[model.tags.index("B-LOC")] += 100
    assert model.predict(words) == [["B-LOC"] * 3]
    model.save(tmp_path / "model")
    assert gatewise.load(tmp_path / "model").predict(words) == [["B-LOC"] * 3]


class Sorting(TagNetwork):
    def forward(self, batch):
        return super().forward(batch) + torch.ones(1) * batch.lengths.sort()[0][0]


class SortingTagger(gatewise.Tagger):
    def _build(self):
        return Sorting(self.schema, self.settings)


def test_a_network_that_cannot_be_recorded_predicts_on_torch(tmp_path, caplog):
    words, tags = sentences(20)
    model = SortingTagger(**untrained("tagger", epochs=1)[0].get_params()).fit(words, tags)
    model.save(tmp_path / "model")
    assert "needs torch to predict: it uses torch's sort" in caplog.text
    assert SortingTagger.load(tmp_path / "model").predict(words) == model.predict(words)


def test_batches_on_threads_give_the_results_of_one_thread(monkeypatch):
    model, (words, tags) = trained("tagger"), sentences(900, seed=3)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        found.append(model.results(words, tags))
    assert found[0].predicted == found[1].predicted
    np.testing.assert_allclose(found[0].confidences, found[1].confidences, rtol=1e-5)
