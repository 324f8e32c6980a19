import numpy as np
import pytest
import torch

from opecast import InputError
from opecast.policies.formats import onnx_limits
from opecast.policies.loading import load_policies, load_policy

onnx = pytest.importorskip("onnx")
make_node = onnx.helper.make_node


@pytest.fixture
def write_graph(tmp_path):
    def write(nodes, shape=("batch", 3), **constants):
        inputs, outputs = (
            [onnx.helper.make_tensor_value_info(*entry)] for entry in (("x", 1, shape), ("y", 1, None))
        )
        tensors = [onnx.numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
        graph = onnx.helper.make_graph(nodes, "policy", inputs, outputs, tensors)
        model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
        onnx.save(model, tmp_path / "graph.onnx")
        return tmp_path / "graph.onnx"

    return write


@pytest.mark.parametrize("batch", ["batch", 1])
def test_stochastic_graph_is_repeatable_and_has_a_central_action(write_graph, batch):
    path = write_graph(
        [make_node("RandomNormalLike", ["x"], ["n"]), make_node("Add", ["x", "n"], ["y"])], (batch, 3)
    )
    policy, states = load_policies([path], 3, 3, False)["graph"], torch.ones(600, 3)
    first, again, other = (policy.act(states, scale * states) for scale in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.std() == pytest.approx(1, abs=0.1) and len(first.unique()) > 1700
    assert torch.equal(policy.act(states, 0 * states), states) and policy.has_central_action


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([make_node("Multinomial", ["x"], ["n"]), make_node("Cast", ["n"], ["y"], to=1)], 1.1131),
        ([make_node("Bernoulli", ["x"], ["y"])], 0.2),
        ([make_node("RandomUniformLike", ["x"], ["y"], low=2.0, high=5.0)], 3.5),
        ([make_node("RandomNormalLike", ["x"], ["y"], mean=2.0, scale=0.1)], 2.0),
    ],
)
def test_random_operators_keep_their_means(write_graph, nodes, expected):
    np.random.seed(0)
    samples = load_policy(write_graph(nodes))(np.tile([0.0, 0.25, 0.35], (10_000, 1)))
    assert samples.mean() == pytest.approx(expected, abs=0.025)


def test_graph_gets_observations_in_their_original_shape(write_graph):
    path = write_graph([make_node("ReduceMax", ["x"], ["y"], axes=[1], keepdims=0)], ("batch", 3, 2))
    policy = load_policies([path], 6, 2, False, observation_layout=(3, 2))["graph"]
    assert policy.act(torch.arange(6.0)[None], torch.zeros(2)).tolist() == [[4, 5]]


@pytest.mark.parametrize(("size", "product_count"), [(200_000, 0), (3000, 200)])
def test_graph_past_the_memory_or_time_limit_is_refused(write_graph, monkeypatch, size, product_count):
    monkeypatch.setattr(onnx_limits, "TIMEOUT_SECONDS", 2)
    nodes = [make_node("ReduceSum", ["x"], ["total"]), make_node("Expand", ["total", "sizes"], ["m0"])]
    nodes += [make_node("MatMul", [f"m{index}"] * 2, [f"m{index + 1}"]) for index in range(product_count)]
    nodes += [make_node("ReduceSum", [f"m{product_count}"], ["sum"]), make_node("Add", ["x", "sum"], ["y"])]
    with pytest.raises(InputError, match="needs more than the limit"):
        load_policy(write_graph(nodes, sizes=[size, size]))


def test_graph_whose_size_depends_on_the_observations_is_refused(write_graph):
    nodes = [make_node("Cast", ["x"], ["sizes"], to=7), make_node("ConstantOfShape", ["sizes"], ["y"])]
    with pytest.raises(InputError, match="depends on the observations"):
        load_policy(write_graph(nodes, (3,)))
