import pytest
import torch
from torch._dynamo.utils import counters

from support.steps import CUDA, RAGGED, arranged, assert_same_run, backward, model_for, optimizer_of, run, run_stock

FIXED = [[(24, 1)] * 3] * 2


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def without_code_generation():
    """Tracing decides what compiles again. Generating C++ only takes time, and one cell's test covers it."""
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        yield


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("method", "recompute"), [("lora", []), ("full", ["block"]), ("full", ["norm", "swiglu"])])
@pytest.mark.sampled(1)
@pytest.mark.slow
def test_new_lengths_compile_nothing(without_code_generation, method, recompute):
    start, forward = graphs(), arranged(model_for(method), compile=True, recompute=recompute)
    assert_same_run(run(forward), run_stock(model_for(method)))
    warm = graphs()
    backward(forward, [[(13, 2)], [(32, 1), (32, 1)], [(7, 2), (8, 1), (19, 3), (60, 50)]])
    assert start < warm == graphs()


def test_with_fixed_shapes_all_the_blocks_share_one_whole_graph(without_code_generation):
    start, model = graphs(), model_for("full", num_hidden_layers=4)
    forward = arranged(model, compile=True, fixed_shapes=True, recompute=["norm", "attention"])
    assert_same_run(run(forward, shapes=FIXED), run_stock(model_for("full", num_hidden_layers=4), FIXED))
    assert graphs() - start == 2  # The other is the head's loss.


def test_with_everything_offloaded(without_code_generation):
    offload = ["activations", "optimizer", "gradients", "weights"]
    forward = arranged(model_for("full"), compile=True, fixed_shapes=True, recompute=["block"], offload=offload)
    assert_same_run(run(forward, optimizer_of(forward, offload), FIXED), run_stock(model_for("full"), FIXED))


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [FIXED, RAGGED], ids=["cuda-graphs", "ragged"])
def test_on_a_gpu(shapes):
    skipped = counters["inductor"]["cudagraph_skips"]
    forward = arranged(model_for("full"), CUDA, compile=True, fixed_shapes=shapes is FIXED)
    assert_same_run(run(forward, shapes=shapes), run_stock(model_for("full"), shapes), 1e-3)
    assert counters["inductor"]["cudagraph_skips"] == skipped
