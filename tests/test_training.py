"""Training through train.py: its files, its flags, resuming, and failures."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import train
import val
from asymyolo.demo import make_dataset
from asymyolo.flags import TrainOptions
from asymyolo.models.common import Detect
from asymyolo.models.weights.checkpoint_format import read_checkpoint
from asymyolo.training.recipe import choose_recipe
from asymyolo.training.run_folder import read_results
from asymyolo.training.step import TrainingStep
from asymyolo.utils import autoanchor
from asymyolo.utils.batching.collate import PREFETCH
from asymyolo.utils.batching.host_batches import HostBatches
from asymyolo.utils.batching.order import list_mosaic_partners, order_epoch
from asymyolo.utils.datasets.samples import WholeImages, choose_stored_side
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.errors import UserError
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.io.yaml_io import read_yaml
from asymyolo.utils.loss import AnchorLoss
from tests.helpers import ONE_THREAD, ROOT, TINY, flags, python, read_split

KILLS = int(os.environ.get("ASYMYOLO_TEST_KILLS", 2))
COLUMNS = (
    "epoch train/box_loss train/obj_loss train/cls_loss metrics/precision metrics/recall metrics/mAP_0.5 "
    "metrics/mAP_0.5:0.95 val/box_loss val/obj_loss val/cls_loss x/lr0 x/lr1 x/lr2"
)


@pytest.fixture
def settings(shapes, tmp_path):
    return {"data": shapes, "cfg": TINY, "weights": "", "imgsz": 96, "epochs": 2, "project": tmp_path, "noplots": True}


def state(folder, name="last"):
    return read_checkpoint(Path(folder, "weights", f"{name}.pt")).state


def assert_same_run(first, second):
    assert (first / "results.csv").read_bytes() == (second / "results.csv").read_bytes()
    for name in ("last", "best"):
        torch.testing.assert_close(state(first, name), state(second, name), rtol=0, atol=0)


def test_the_run_folder_is_yolov5s(settings):
    folder = Path(train.run(**{**settings, "noplots": False}, save_period=1).save_dir)
    expected = "opt.yaml hyp.yaml results.png labels.jpg labels_correlogram.jpg train_batch2.jpg val_batch0_pred.jpg "
    expected += (
        "confusion_matrix.png PR_curve.png F1_curve.png P_curve.png R_curve.png weights/best.pt weights/epoch1.pt"
    )
    assert [name for name in expected.split() if not (folder / name).is_file()] == []
    assert list(folder.glob("events.out.tfevents.*"))
    assert (folder / "results.csv").read_text().splitlines()[0] == ",".join(name.rjust(20) for name in COLUMNS.split())
    assert torch.load(folder / "weights/last.pt", weights_only=True)["training"] is None


@pytest.mark.parametrize("head", ["Detect", "DarknetDetect", "KRDetect\nangle_loss: true"])
def test_each_head_learns(settings, tmp_path, head):
    (tmp_path / "head.yaml").write_text(f"extends: {TINY}\ndetector: {head}")
    (tmp_path / "hyp.yaml").write_text(
        "{optimizer: AdamW, lr0: 0.02, nominal_batch: 0, warmup_steps: 5, warmup_epochs: 0, "
        "warmup_bias_lr: 0, mosaic: 0, scale: 0.1, obj: 10, cls: 2}"
    )
    run = train.run(
        **{**settings, "cfg": tmp_path / "head.yaml", "epochs": 30},
        hyp=tmp_path / "hyp.yaml",
        batch_size=6,
        noval=True,
        nosave=True,
        single_cls=True,
    )
    last = read_results(Path(run.save_dir, "results.csv"))[-1]
    assert last["metrics/mAP_0.5"] > 0.5 and (last.get("train/angle_loss", 0) > 0) == ("KR" in head)


@pytest.fixture
def steps(settings, monkeypatch):
    """Train, and return what each step was given: the network's input and labels, and the trainer."""

    def run(**more):
        seen = []
        accumulate, compute = TrainingStep.accumulate_gradients, AnchorLoss.compute

        def record_targets(self, batch, step_index):
            seen.append(SimpleNamespace(targets=batch.targets))
            return accumulate(self, batch, step_index)

        def record_shape(self, grids, assignment):
            if torch.is_grad_enabled():
                vars(seen[-1]).update(shape=self.layout.input_shape(grids), images=len(grids[0]))
            return compute(self, grids, assignment)

        with monkeypatch.context() as patch:
            patch.setattr(TrainingStep, "accumulate_gradients", record_targets)
            patch.setattr(AnchorLoss, "compute", record_shape)
            folder = Path(train.run(**{**settings, **more}).save_dir)
        return seen, folder

    return run


def test_rect_gives_batches_the_shape_of_their_images(steps, dataset):
    for path in dataset.glob("images/train/*"):
        Image.open(path).resize((96, 40)).save(path)
    assert {step.shape for step in steps(data=dataset / "data.yaml", rect=True)[0]} == {(48, 96)}


def test_multi_scale_resizes_the_labels_with_the_images(steps):
    plain, scaled = steps()[0], steps(multi_scale=True)[0]
    assert len({step.shape for step in scaled}) > 2 and all(48 <= step.shape[0] <= 144 for step in scaled)
    for before, after in zip(plain, scaled, strict=True):
        np.testing.assert_allclose(after.targets.boxes / after.shape[0], before.targets.boxes / 96, atol=1e-5)


def test_quad_merges_four_samples(steps):
    assert {(step.images, step.shape) for step in steps(quad=True)[0]} == {(2, (192, 192))}


def test_image_weights_favour_the_rare_class(steps, tmp_path):
    data = make_dataset(tmp_path / "rare", 24, 4, 96)
    for index, path in enumerate(sorted(data.parent.glob("labels/train/*"))):
        path.write_text(f"{int(index == 0)} 0.5 0.5 0.3 0.3")

    def rare_share(**more):
        seen, _ = steps(data=data, hyp="hyp.no-augmentation.yaml", batch_size=8, **more)
        return np.concatenate([step.targets.classes for step in seen]).mean()

    assert rare_share() == pytest.approx(1 / 24) and 0.3 < rare_share(image_weights=True) < 0.7


def test_cos_lr_ends_each_epoch_on_a_half_cosine(steps):
    rates = [row["x/lr1"] for row in read_results(steps(cos_lr=True, epochs=14)[1] / "results.csv")]
    progress = (np.arange(14) + 2 / 3) / 14  # at an epoch's last batch, of three
    assert rates[10:] == pytest.approx(0.003 * (0.01 + 0.99 * (1 + np.cos(np.pi * progress[10:])) / 2), rel=1e-3)


@pytest.mark.parametrize(("name", "moment"), [("SGD", "momentum_buffer"), ("Adam", "exp_avg")])
def test_optimizer_picks_the_optimiser(steps, name, moment):
    saved = read_checkpoint(steps(optimizer=name, save_period=1)[1] / "weights/epoch1.pt").training["optimizer"]
    assert moment in saved["state"][0] and not saved["param_groups"][0].get("decoupled_weight_decay")


def test_label_smoothing_changes_only_the_class_loss(steps):
    plain, smooth = (
        read_results(steps(epochs=1, batch_size=24, **more)[1] / "results.csv")[0]
        for more in ({}, {"label_smoothing": 0.4})
    )
    assert [key for key in plain if key.startswith("train/") and plain[key] != smooth[key]] == ["train/cls_loss"]


def test_a_hyp_file_reaches_the_samples(steps, shapes):
    seen, _ = steps(hyp="hyp.no-augmentation.yaml", epochs=1)
    sizes = np.concatenate([step.targets.boxes[:, 2:] for step in seen])
    assert sorted(sizes.round().tolist()) == sorted(read_split(shapes, "train").box_sizes(96).round().tolist())


def test_the_seed_decides_the_samples_and_the_start(steps):
    (first, one), (again, two), (other, three) = (steps(seed=seed, epochs=1) for seed in (1, 1, 2))
    assert_same_run(one, two)
    assert np.array_equal(first[0].targets.boxes, again[0].targets.boxes)
    assert not np.array_equal(first[0].targets.boxes, other[0].targets.boxes)
    assert (state(one)["model.0.conv.weight"] - state(three)["model.0.conv.weight"]).abs().mean() > 0.05


def test_loader_processes_and_caches_change_nothing(settings, monkeypatch):
    plain = Path(train.run(**settings).save_dir)
    monkeypatch.setattr("asymyolo.training.loader.cores", lambda: 8)
    assert_same_run(plain, Path(train.run(**settings, cache="disk", workers=2).save_dir))


def test_freeze_stops_gradients(settings, weights):
    trained = state(train.run(**{**settings, "weights": weights}, freeze=2).save_dir)
    before = read_checkpoint(weights).state
    assert [torch.equal(trained[f"model.{n}.conv.weight"], before[f"model.{n}.conv.weight"]) for n in range(3)] == [
        1,
        1,
        0,
    ]


def test_patience_stops_a_run_that_gains_nothing(settings, tmp_path):
    (tmp_path / "still.yaml").write_text("{lr0: 0, warmup_bias_lr: 0}")
    run = train.run(**{**settings, "epochs": 50}, hyp=tmp_path / "still.yaml", patience=1)
    assert len(read_results(Path(run.save_dir, "results.csv"))) < 10


def test_an_explicit_hyp_or_optimizer_means_what_it_does_in_yolov5():
    assert choose_recipe(TrainOptions(hyp="hyp.scratch-low.yaml"), 100, "abc", "xy", Detect.recipe_defaults)[1:] == (
        load_hyp(),
        16,
    )
    assert choose_recipe(TrainOptions(optimizer="Adam"), 100, "abc", "xy", Detect.recipe_defaults)[1] == load_hyp(
        {"optimizer": "Adam"}
    )
    assert choose_recipe(TrainOptions(), 100, "abc", None, Detect.recipe_defaults).hyp.frozen_layers == 0


def test_weights_that_know_the_classes_are_tuned_gently_on_few_images():
    known, new = (choose_recipe(TrainOptions(), 10, "abc", names, Detect.recipe_defaults)[1] for names in ("abc", "xy"))
    assert known.lr0 * known.head_lr < new.lr0 * new.head_lr / 10


def test_stretching_moves_only_the_level_that_needs_it():
    anchors = np.array([[[20.0, 20]], [[60, 60]], [[200, 200]]])
    assert autoanchor.stretch_anchors(np.array([[3.5, 3.5], [300, 300]]), anchors, 4)[:, 0, 0].tolist() == [
        12.5,
        60,
        200,
    ]


def test_evolve_searches_and_goes_on(settings):
    folder = Path(train.run(**{**settings, "epochs": 1}, evolve=2).save_dir)
    (other := folder.parent / "other.yaml").write_text("flipud: 0.25")
    train.run(**{**settings, "epochs": 1, "hyp": other}, evolve=3, resume_evolve=folder)
    assert load_hyp(folder / "hyp_evolve.yaml").flipud == 0
    rows = read_results(folder / "evolve.csv")
    assert (
        len(rows) == 3 and rows[0] != rows[1] and load_hyp(folder / "hyp_evolve.yaml").lr0 in [r["lr0"] for r in rows]
    )


def kill_while_training(arguments, folder, delay, launcher=()):
    """SIGKILL, `delay` seconds after the process first saves. False if it finished before that."""
    last = folder / "weights/last.pt"
    before = last.stat().st_mtime_ns if last.exists() else None
    command = [sys.executable, *launcher, "train.py", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, **ONE_THREAD}, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and (not last.exists() or last.stat().st_mtime_ns == before):
            time.sleep(0.005)
        time.sleep(delay)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        for child in children.read_text().split() if launcher else []:
            os.kill(int(child), signal.SIGKILL)
        process.kill()
    return process.returncode == -signal.SIGKILL


def test_a_killed_run_resumes_exactly_even_after_a_move(settings, tmp_path):
    settings = {**settings, "epochs": 12 * KILLS, "optimizer": "SGD", "batch_size": 5}
    python("train.py", *flags(**settings, name="whole"), env=ONE_THREAD)
    folder, arguments = tmp_path / "broken", flags(**settings, name="broken")
    for number, delay in enumerate(np.random.default_rng(0).uniform(0, 0.4, KILLS)):
        assert kill_while_training(arguments, folder, delay)
        folder = Path(shutil.move(folder, tmp_path / f"moved{number}"))
        assert read_checkpoint(folder / "weights/last.pt").training
        arguments = ["--resume", folder / "weights/last.pt"]
    with pytest.raises(UserError, match="--epochs cannot change"):
        train.run(resume=folder, epochs=999)
    python(ROOT / "train.py", "--resume", cwd=folder, env=ONE_THREAD)
    assert_same_run(tmp_path / "whole", folder)


def spoil_loss(monkeypatch, calls):
    real, counter = AnchorLoss.compute, iter(range(10**6))

    def spoiled(self, grids, assignment):
        terms = real(self, grids, assignment)
        return {**terms, "box": terms["box"] * (np.nan if torch.is_grad_enabled() and next(counter) in calls else 1)}

    monkeypatch.setattr(AnchorLoss, "compute", spoiled)


def test_one_nan_loss_is_skipped(settings, monkeypatch, capsys):
    spoil_loss(monkeypatch, {1})
    assert all(tensor.isfinite().all() for tensor in state(train.run(**settings).save_dir).values())
    assert "box loss was NaN" in capsys.readouterr().err


def test_repeated_nan_stops_the_run_and_keeps_the_good_checkpoint(settings, tmp_path, monkeypatch):
    spoil_loss(monkeypatch, range(3, 10**6))
    with pytest.raises(UserError, match="NaN"):
        train.run(**{**settings, "epochs": 20})
    checkpoint = read_checkpoint(tmp_path / "exp/weights/last.pt")
    assert checkpoint.training["progress"]["epoch"] == 1 and all(t.isfinite().all() for t in checkpoint.state.values())


@pytest.mark.skipif(sys.platform != "linux", reason="finds torchrun's workers through /proc")
def test_two_processes_train_resume_and_validate_as_one_does(settings, weights, tmp_path):
    settings = {**settings, "weights": weights, "epochs": 12}
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    assert kill_while_training(flags(**settings), tmp_path / "exp", 0.4, launcher)
    resumed = python(*launcher, "train.py", "--resume", tmp_path / "exp", env=ONE_THREAD).stdout
    rows = read_results(tmp_path / "exp/results.csv")
    assert resumed.count("Resuming") == 1 and len(rows) == 12 and read_yaml(tmp_path / "exp/opt.yaml")["epochs"] == 12
    alone = val.run(
        weights=tmp_path / "exp/weights/last.pt", data=settings["data"], imgsz=96, project=tmp_path, plots=False
    )
    assert alone.figures[3] > 0.3 and list(rows[-1].values())[4:8] == pytest.approx(alone.figures[:4], abs=2e-4)


def test_more_detail_shows_the_same_scene_nearer_to_the_original(tmp_path):
    split, hyp = read_split(make_dataset(tmp_path, 0, 8, 200)), replace(load_hyp(), mosaic=0)
    assert [choose_stored_side(split, 100, detail) for detail in (1, 1.6, 3)] == [100, 160, 200]
    stores = [WholeImages(ImageStore(split, side), 100) for side in (100, 160, 200)]
    plain, detailed, original = (HostBatches(store, hyp, 0)[order_epoch(store, 0, 0, 8)[0]] for store in stores)
    assert np.allclose(plain.targets.boxes, detailed.targets.boxes, atol=1e-3)
    errors = [(batch.images.float() - original.images).abs().mean() for batch in (detailed, plain)]
    assert errors[0] < errors[1] < 3


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_never_overwrites_the_batch_in_use(tmp_path, workers):
    store = WholeImages(ImageStore(read_split(make_dataset(tmp_path, 0, 23, 64)), 64))
    batches, plans = (
        HostBatches(store, load_hyp(), 0),
        order_epoch(store, 0, 0, 2)[::-1],
    )  # the smallest batch comes first
    loader = DataLoader(
        batches, None, sampler=plans, num_workers=workers, prefetch_factor=PREFETCH, persistent_workers=True
    )
    for _ in range(2):
        for delivered, plan in zip(loader, plans, strict=True):
            time.sleep(0.02)  # in which the workers get as far ahead as they may
            assert torch.equal(delivered.images, batches[plan].images)


def test_mosaics_favour_images_with_a_rare_class(tmp_path):
    """The classes have 100, 25 and 1 objects: so square roots of 1, 2 and 10, and the last is held to 5."""
    for name, classes in {"a": [0] * 100, "b": [1] * 24, "c": [1, 2], "d": []}.items():
        Image.new("RGB", (64, 64)).save(tmp_path / f"{name}.png")
        rows = (f"{label} 0.5 0.5 0.5 {0.1 + at / 200}\n" for at, label in enumerate(classes))
        (tmp_path / f"{name}.txt").write_text("".join(rows))
    store = WholeImages(ImageStore(read_split(tmp_path, "all"), 64))
    assert np.bincount(list_mosaic_partners(store, 0.5)).tolist() == [4, 8, 20, 4]
    assert list_mosaic_partners(store, 0).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("objects", "gain"), [(1, 2), (14.6, 1), (300, 0.5)])
def test_a_long_run_lowers_the_objectness_gain_for_crowded_images(objects, gain):
    assert (
        choose_recipe(TrainOptions(), 100, "abc", "xy", Detect.recipe_defaults, objects=round(100 * objects)).hyp.obj
        == gain
    )


def test_a_long_runs_rates_are_the_same_when_it_resumes(settings, tmp_path):
    hyp = {"optimizer": "AdamW", "lr0": 0.01, "relative_lr": 1, "backbone_lr": 0.5, "ema_share": 0.5, "balance": 0.5}
    (tmp_path / "long.yaml").write_text(str(hyp))
    train.run(**{**settings, "epochs": 2, "hyp": tmp_path / "long.yaml", "save_period": 1})
    whole = (tmp_path / "exp/results.csv").read_bytes()
    train.run(resume=tmp_path / "exp/weights/epoch0.pt")
    assert (tmp_path / "exp/results.csv").read_bytes() == whole
