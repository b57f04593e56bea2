"""The optimizers, their schedule and the EMA, against torch's optimizers and values worked out on paper."""

import copy
import math

import pytest
import torch

from asymyolo.flags import TrainOptions
from asymyolo.models.common import Detect
from asymyolo.models.tower_head import TowerDetect
from asymyolo.models.yolo import Model
from asymyolo.training.ema import ModelEMA
from asymyolo.training.loss_scaler import LossScaler
from asymyolo.training.optimizer import BIASES, NORMS, WEIGHTS, create_optimizer, group_parameters
from asymyolo.training.recipe import choose_recipe
from asymyolo.training.schedule import Schedule, StepSettings
from asymyolo.training.start import Plan
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.step_inputs import upload_inputs
from tests.helpers import TINY

CPU = torch.device("cpu")


def create_plan(batch_size=16, **hyp):
    return Plan(load_hyp(hyp), 96, batch_size, [], [], [], "")


def create_schedule(cosine=False, **hyp):
    return Schedule(load_hyp(hyp), batch_size=16, epoch_count=10, batch_count=50, cosine=cosine)


def update_ema(ema):
    ema.update(torch.tensor(ema.advance_schedule()))


@pytest.mark.parametrize(
    ("epoch", "batch", "rates", "momentum", "accumulation"),
    [
        (0, 0, [0.1, 0, 0], 0.8, 1),
        # A third of the way through three epochs, towards 0.01 * (0.9 * 0.99 + 0.01) = 0.00901.
        (1, 0, [0.1 - (0.1 - 0.00901) / 3, 0.00901 / 3, 0.00901 / 3], 0.8 + 0.137 / 3, 2),
        (5, 7, [0.00505] * 3, 0.937, 4),
    ],
)
def test_warm_up_on_paper(epoch, batch, rates, momentum, accumulation):
    settings = create_schedule().get_settings(epoch, batch)
    assert settings == (pytest.approx(rates), pytest.approx(momentum), accumulation)


def test_a_smooth_cosine_schedule_on_paper():
    settings = create_schedule(cosine=True, smooth_schedule=1, lrf=0).get_settings(7, 25)  # three quarters of the run
    assert settings.learning_rates == pytest.approx([0.01 * (1 - math.sqrt(0.5)) / 2] * 3)


def test_only_weights_decay_and_by_the_images_in_a_step():
    decays = {group.kind: group.weight_decay for group in group_parameters(Model(TINY), create_plan(batch_size=24))}
    assert decays == pytest.approx({BIASES: 0, WEIGHTS: 0.0005 * 72 / 64, NORMS: 0})


def test_each_parameter_gets_the_rate_of_its_kind_and_the_head_a_multiple():
    model = Model(TINY)
    optimizer = create_optimizer(model, create_plan(head_lr=5))
    rates = optimizer.encode_settings(StepSettings([1, 2, 3], 0.9, 1))["learning_rates"]
    rate_of = {parameter: rate for group, rate in zip(optimizer.groups, rates) for parameter in group.parameters}
    first = model.model[0]
    parameters = (first.bn.bias, first.conv.weight, first.bn.weight, model.head.m[0].weight)
    assert [rate_of[parameter] for parameter in parameters] == [1, 2, 3, 10]


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_steps_equal_torchs_with_clipping_a_changing_momentum_and_a_skipped_step(name):
    torch.manual_seed(0)
    model = Model(TINY).to(memory_format=torch.channels_last)
    optimizer = create_optimizer(model, create_plan(optimizer=name, weight_decay=0.1, head_lr=3))
    groups = [{"params": copy.deepcopy(g.parameters), "weight_decay": g.weight_decay} for g in optimizer.groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    defaults = {"momentum": 0.9, "nesterov": True} if name == "SGD" else {"betas": (0.937, 0.999)}
    reference = getattr(torch.optim, name)(groups, **defaults)
    for step, gradient_scale in enumerate([0.01, 1, math.nan, 0.02, 5]):
        for actual, expected in zip(optimizer.parameters, parameters):
            expected.grad = torch.randn_like(expected) * gradient_scale
            actual.grad += 8 * expected.grad
        settings = optimizer.encode_settings(StepSettings([0.03, 0.01 * step, 0.02], 0.8 + step / 50, 1))
        is_finite = optimizer.step(upload_inputs(settings, CPU), loss_scale=torch.tensor(8.0))
        assert is_finite == math.isfinite(gradient_scale)
        if is_finite:
            for group, rate in zip(reference.param_groups, settings["learning_rates"].tolist()):
                group.update(lr=rate, momentum=float(settings["momentum"]))
            torch.nn.utils.clip_grad_norm_(parameters, 10)
            reference.step()
    torch.testing.assert_close(optimizer.parameters, parameters, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(optimizer.get_state()["state"], reference.state_dict()["state"], rtol=1e-4, atol=1e-5)


def test_the_loss_scale_halves_on_overflow_and_doubles_after_2000_finite_steps():
    scaler = LossScaler(CPU, enabled=True)
    scales = []
    for is_finite in [True, False, *[True] * 2001]:
        scaler.update(torch.tensor(is_finite))
        scales.append(scaler.scale.item())
    assert scales == [2**16, *[2**15] * 2000, 2**16, 2**16]
    assert scaler.get_state().keys() == torch.GradScaler("cpu").state_dict().keys()


def test_relative_rates_on_paper():
    model = Model("yolov5n.yaml")
    magnitudes = dict.fromkeys(dict(model.named_parameters()), 0.02) | {"model.0.conv.weight": 0.16}
    hyp = load_hyp({"relative_lr": 1, "backbone_lr": 0.5, "head_lr": 3, "weight_decay": 0.1, "nominal_batch": 0})
    groups = group_parameters(model, Plan(hyp, 96, 16, [], [], [], "", magnitudes=magnitudes))
    of = {p: (group.lr_multiplier, group.weight_decay) for group in groups for p in group.parameters}
    neck = next(model.model[len(model.yaml["backbone"]) :].parameters())
    assert of[model.model[0].conv.weight] == (2, 0.025) and of[model.model[0].bn.weight] == (2.5, 0)
    assert of[neck] == (0.5, 0.2) and of[model.head.m[0].weight] == (3, 0.1)


def test_a_long_average_on_paper():
    """It spans 0.4 of the steps so far, up to 2: so it takes all of the first two values, then 1/1.2, 1/1.6 and 1/2."""
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    average, seen = ModelEMA(model, warmup_steps=1e9, min_window_steps=2), []
    for value in (7, 0, 6, 13, 20, 25):
        model.weight.fill_(value)
        update_ema(average)
        seen.append(average.model.weight.item())
    assert seen == pytest.approx([7, 0, 5, 10, 15, 20], abs=1e-4)


def test_the_weight_average_on_paper():
    model = Model(TINY)
    weight, mean = model.model[0].conv.weight.data.fill_(0), model.model[0].bn.running_mean
    average = ModelEMA(model, warmup_steps=1 / math.log(2))  # it keeps 1/2 of itself, then 3/4
    for value in (8, 12):
        weight.fill_(value)
        mean.fill_(-value)
        update_ema(average)
    first = average.model.model[0]
    assert first.conv.weight.unique().item() == pytest.approx(6, abs=2e-3)
    assert first.bn.running_mean.unique().item() == pytest.approx(-6, abs=2e-3)


@pytest.mark.parametrize("epochs", [10, 100, 300])
def test_the_average_of_a_default_run_follows_it_to_the_end(epochs):
    """A weight that moves steadily from 0 to 1."""
    _, hyp, batch_size = choose_recipe(TrainOptions(epochs=epochs), 400, "abc", "xy", Detect.recipe_defaults)
    steps, model = epochs * 400 // batch_size, torch.nn.Linear(1, 1).requires_grad_(False)
    average = ModelEMA(model, hyp.ema_steps)
    for step in range(steps):
        model.weight.fill_(step / steps)
        update_ema(average)
    assert average.model.weight.item() > 0.9


@pytest.mark.parametrize(("epochs", "batch", "rate"), [(6, 8, 0.002), (20, 16, 0.00283)])
def test_only_a_run_with_steps_to_spare_takes_a_gpus_batch(epochs, batch, rate):
    _, hyp, chosen = choose_recipe(
        TrainOptions(epochs=epochs), 265, "a", "xy", TowerDetect.recipe_defaults, on_gpu=True
    )
    assert (chosen, hyp.lr0) == (batch, rate)
