"""The matrix covers what it claims to, and its verdicts can fail."""

import itertools

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.check import trial as trials
from overlap.check.cases import BACKENDS, FUSED_FORMS, Case, all_cases, axes_of
from overlap.check.gradients import GradientTrial
from overlap.check.runner import Runner
from overlap.check.trial import Trial
from overlap.check.verdict import Mismatch
from overlap.workers import World, unwatch

CPU, RANKS = torch.device("cpu"), 8


@pytest.mark.parametrize("operation", ["ag", "rs", "ar", "gemm"])
def test_every_pair_of_values_meets(operation):
    everything = all_cases(on_gpu=True, ranks=4)
    assert len({case.name for case in everything}) == len(everything)
    cases = [c for c in everything if isinstance(c, Case) and c.operation == operation]
    axes = {
        **axes_of(operation, True, 4),
        "backend": ("local",)
        if operation == "gemm"
        else (*FUSED_FORMS, "torch_pipelined", *BACKENDS[1:]),
    }
    for first, second in itertools.combinations(axes, 2):
        met = {(getattr(case, first), getattr(case, second)) for case in cases}
        assert met >= set(itertools.product(axes[first], axes[second]))


def partials(trial, spoil=lambda operands: operands):
    """Each rank's share of an all-reduce, from the product's own gemm."""
    operands = [(trial.as_a(trial.values_of_a(r), r), trial.weight(r)) for r in range(RANKS)]
    return [overlap.gemm(a, b).float() for a, b in spoil(operands)]


def with_scales_swapped(operands):
    """Between the first and last rank for FP8; between two blocks on one rank for MXFP8."""
    (a, b), (other, _) = operands[0], operands[-1]
    scales = other.scales
    if a.scaling == "mxfp8":
        scales = a.scales.view(torch.uint8)[:, [2, 1, 0, *range(3, a.scales.shape[1])]]
    return [(overlap.QuantizedTensor(a.data, scales), b), *operands[1:]]


def with_one_nan(total):
    total[3, 5] = torch.nan
    return total


FAULTS = {
    "a swapped scale": lambda trial: sum(partials(trial, with_scales_swapped)),
    "a dropped shard": lambda trial: sum(partials(trial)[1:]),
    "a halved result": lambda trial: sum(partials(trial)) / 2,
    "a NaN": lambda trial: with_one_nan(sum(partials(trial))),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("precision", ["e4m3_e4m3", "mxe4m3_mxe4m3"])
def test_a_fault_is_caught(precision, fault):
    trial = Trial(Case("ar", "ring", precision), None, 0, RANKS, CPU)
    trial.verify(sum(partials(trial)).bfloat16(), "re-based FP8 GEMM")
    with pytest.raises(Mismatch, match="relative error"):
        trial.verify(FAULTS[fault](trial).bfloat16(), "re-based FP8 GEMM")


def test_one_wrong_integer_is_caught():
    trial = Trial(Case("ar", "ring", data="integers"), None, 0, RANKS, CPU)
    total = sum(partials(trial)).bfloat16()
    trial.verify(total, "")
    total[7, 9] += 1
    with pytest.raises(Mismatch, match=r"differs in 1 of .* at \(7, 9\)"):
        trial.verify(total, "")


@pytest.fixture
def outcome_of(one_rank):
    def run(backend, required=()):
        runner = Runner(World(0, dist.get_world_size(), CPU), required, timeout=60)
        (outcome,) = runner.run([Case("ag", backend)])
        return outcome

    yield run
    unwatch()


def test_a_refusal_is_a_skip_unless_the_backend_is_required(outcome_of):
    assert outcome_of("ring", ["ring"]).status == "passed"
    assert outcome_of("cublasmp", ["ring"]).status == "skipped"
    _, status, detail, _ = outcome_of("cublasmp", ["cublasmp"])
    assert (status, "runs on CUDA tensors" in detail) == ("failed", True)


def test_refusing_after_claiming_support_is_a_failure(outcome_of, monkeypatch):
    def all_gather_gemm(*arguments, **keywords):
        raise overlap.UnsupportedError("not after all")

    monkeypatch.setitem(trials.FUNCTIONS, "ag", all_gather_gemm)
    assert outcome_of("ring")[1:3] == ("failed", "rank 0 raised UnsupportedError: not after all")


@pytest.mark.parametrize("precision", ["bf16", "fp8", "mxfp8"])
def test_a_wrong_gradient_is_caught(precision):
    case = Case("gemm", "local", precision, bias="bias", extra="c", gradients="backward")
    trial = GradientTrial(case, None, 0, 1, CPU)
    right = trial.caller("local")()
    trial.verify(right, "")
    assert set(right) == {"a", "b0", "bias0", "c"}
    for name, gradient in right.items():
        with pytest.raises(Mismatch, match=f"the gradient of {name}"):
            trial.verify({**right, name: gradient * 1.03}, "")


def test_gradients_in_the_wrong_format_are_caught(monkeypatch):
    trial = GradientTrial(Case("gemm", "local", "fp8", gradients="backward"), None, 0, 1, CPU)
    with monkeypatch.context() as patch:
        patch.setattr(overlap.FP8, "for_gradients", lambda options: options)
        in_e4m3 = trial.caller("local")()
    with pytest.raises(Mismatch):
        trial.verify(in_e4m3, "")
