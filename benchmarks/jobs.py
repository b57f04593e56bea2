"""What is timed. Unless a job says otherwise, both sides get the same command."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.timing import Measure

ROOT = Path(__file__).resolve().parents[1]
PROBES, GPU_HOST = ROOT / "benchmarks" / "probes.py", ROOT / "benchmarks" / "gpu_host.py"
EPOCHS_TO_AP = {"bccd": (30, 100), "aquarium": (10, 30)}  # ours and YOLOv5's
HEADS = ("yolov5n-asym9", "yolov5n-kr-al", "yolov5n-asym9-kr-al", "yolov5n-bifpn", "yolo11n-asym9", "yolo11n-kr-al")
LATER = ("yolo11n", "yolo26n")
GPU_API_PASSES = 4  # over the photos, of which the last is timed: both sides prepare kernels for each new shape
ONE_IMAGE = "000000000785.jpg"
Command = Sequence[object]


class Job(NamedTuple):
    name: str
    ours: Command
    peer: Command | None
    measure: Measure = "process"
    unit: str = "s"
    against: Literal["YOLOv5", "ultralytics", "asymyolo"] = "YOLOv5"
    setup: Command = ()  # each is run once, untimed
    peer_setup: Command = ()
    always_first: bool = False  # our cache is emptied before every run
    core_count: int | None = None  # to which both sides are pinned
    runs_once: bool = False  # whatever --repeats says


def _both(name: str, command: Command, measure: Measure = "process", unit: str = "s") -> Job:
    return Job(name, command, command, measure, unit)


class Jobs:
    def __init__(self, work: Path, device: str) -> None:
        self.work, self.device, self.weights = work, device, work / "yolov5n.pt"
        self.photos, self.video = work / "coco100/images/val", work / "car-detection.mp4"
        self.common = ["--weights", self.weights, "--device", device, "--project", work / "runs"]
        self.detect = ["detect.py", *self.common, "--source"]
        self.val = ["val.py", *self.common, "--data", work / "coco100/data.yaml"]

    def __iter__(self) -> Iterator[Job]:
        for group in (
            self.main,
            self.first,
            self.later,
            self.training,
            self.heads,
            self.large,
            self.exports,
            self.host,
            self.list_gpu_jobs,
        ):
            yield from group()

    def _yolo(self, mode: str, **settings: object) -> Command:
        """As ultralytics' `yolo` command."""
        settings |= {"device": self.device, "project": self.work / "runs", "name": "exp"}
        return [PROBES, "yolo", mode, *(f"{key}={value}" for key, value in settings.items())]

    def main(self) -> Iterator[Job]:
        yield _both("main/detect one image", [*self.detect, self.photos / ONE_IMAGE])
        yield _both("main/detect 100 photos", [*self.detect, self.photos])
        yield _both("main/detect video", [*self.detect, self.video])
        yield _both("main/val", self.val)
        for name, probe in (("an image", "api"), ("a list of 100", "api_list")):
            yield _both(f"main/API {name}", [PROBES, probe, self.weights, self.photos, self.device], "printed", "ms")
        yield _both("main/help", ["detect.py", "--help"])
        yield _both("main/mistyped path", [*self.detect, self.work / "gone.jpg"], "failure")

    def first(self) -> Iterator[Job]:
        for job in list(self.main())[:4]:
            yield job._replace(name=job.name.replace("main/", "first/"), always_first=True)
        data, run = self.work / "bccd/data.yaml", self.work / "trained"
        train = [
            "train.py",
            *self.common,
            "--data",
            data,
            "--imgsz",
            320,
            "--epochs",
            1,
            "--project",
            run,
            "--exist-ok",
        ]
        best = ["--weights", run / "exp/weights/best.pt"]
        yield Job("first/val after our training", [*self.val, "--data", data, *best], None, setup=train)
        yield Job("first/detect after our training", [*self.detect, self.photos / ONE_IMAGE, *best], None, setup=train)

    def later(self) -> Iterator[Job]:
        data = self.work / "bccd/data.yaml"
        for family in LATER:
            weights = self.work / f"{family}-bccd.pt"
            own, same = ["--weights", weights, "--imgsz", 640], {"model": weights, "imgsz": 640}
            jobs = [
                Job(name, [*self.detect, source, *own], self._yolo("predict", **same, source=source))
                for name, source in (("one image", self.photos / ONE_IMAGE), ("100 photos", self.photos))
            ]
            jobs.append(Job("val", [*self.val, "--data", data, *own], self._yolo("val", **same, data=data)))
            jobs.append(_both("API", [PROBES, "api", weights, self.photos, self.device], "printed", "ms"))
            train = ["train.py", *self.common, "--weights", weights, "--data", data, "--imgsz", 320, "--epochs", 3]
            jobs.append(
                Job("epoch", train, self._yolo("train", model=weights, data=data, imgsz=320, epochs=3), "epoch")
            )
            yield from (job._replace(name=f"later/{family} {job.name}", against="ultralytics") for job in jobs)

    def training(self) -> Iterator[Job]:
        for name, (our_epochs, their_epochs) in EPOCHS_TO_AP.items():
            data = self.work / name / "data.yaml"
            train = ["train.py", *self.common, "--data", data, "--imgsz", 320]
            same_recipe = ["--hyp", "data/hyps/hyp.scratch-low.yaml", "--batch-size", 16, "--epochs", 3]
            yield _both(f"train/epoch {name}", [*train, *same_recipe], "epoch")
            for method in ("fork", "spawn"):
                yield _both(f"loader/{name} {method}", [PROBES, "loader", data, method], "printed", "ms")
            ours = [*train, "--epochs", our_epochs, "--metric", "yolov5"]
            yield Job(f"to-ap/{name}", ours, [*train, "--epochs", their_epochs])

    def heads(self) -> Iterator[Job]:
        for head in HEADS:
            weights = self.weights if head.startswith("yolov5n") else self.work / "yolo11n-bccd.pt"
            photos = self.photos if head.startswith("yolov5n") else self.work / "bccd/images/val"
            yield Job(
                f"heads/{head}", [PROBES, "head", weights, photos, self.device, f"{head}.yaml"], None, "printed", "%"
            )

    def large(self) -> Iterator[Job]:
        work = self.work
        yield _both("large/detect 4K photos", [*self.detect, work / "4k"])
        yield _both("large/detect 1080p video", [*self.detect, work / "1080p.mp4"])
        yield Job("large/tile 100 megapixels", [*self.detect, work / "100mp.jpg", "--tile"], None)
        scan = _both("large/scan 120,000 images", [PROBES, "scan", work / "many/data.yaml"], "printed")
        yield scan._replace(always_first=True)
        yield Job("large/val 5,000 images", [*self.val, "--data", work / "coco5000/data.yaml"], None)
        weights = work / "yolo11n-bccd.pt"
        theirs = self._yolo("track", model=weights, source=self.video, imgsz=640, tracker="bytetrack.yaml")
        ours = [*self.detect, self.video, "--track", "--weights", weights, "--imgsz", 640]
        yield Job("large/track", ours, theirs, against="ultralytics")

    def exports(self) -> Iterator[Job]:
        """Making each, and then running it on the 100 photos. The peers export from copies of their own."""
        endings = {"onnx": ".onnx", "torchscript": ".torchscript", "openvino": "_openvino_model"}
        for kind, ending in (endings | {"ncnn": "_ncnn_model", "tflite": "-fp16.tflite"}).items():
            ours, theirs = (
                ["export.py", "--weights", path, "--include", kind]
                for path in (self.weights, self.work / "peer/yolov5n.pt")
            )
            yield Job(f"export/{kind}", ours, theirs if kind in endings else None)
            run, run_theirs = (
                [*self.detect, self.photos, "--weights", self.work / f"{at}yolov5n{ending}"] for at in ("", "peer/")
            )
            yield Job(
                f"export/{kind}, 100 photos",
                run,
                run_theirs if kind in endings else None,
                setup=ours,
                peer_setup=theirs,
            )

    def host(self) -> Iterator[Job]:
        runs, coco = self.work / "runs", self.work / "coco100/data.yaml"
        aquarium = self.work / "aquarium/data.yaml"
        step = [GPU_HOST, "step", self.weights, aquarium, runs]
        yield _both("host/training", step, "printed", "operations a step")
        for name, command in (
            ("kr-al", [*step, "yolov5n-kr-al.yaml"]),
            ("yolo11n", [GPU_HOST, "step", self.work / "yolo11n-bccd.pt", aquarium, runs]),
        ):
            yield Job(f"host/training {name}", command, None, "printed", "operations a step")
        for name, more in (
            ("trained", []),
            ("untrained", ["yolov5n.yaml"]),
            ("untrained asym9", ["yolov5n-asym9.yaml"]),
        ):
            yield Job(f"host/val {name}", [GPU_HOST, "val", self.weights, coco, runs, *more], None, "printed", "ms")
        towers = [GPU_HOST, "val", self.work / "yolo11n-bccd.pt", self.work / "bccd/data.yaml", runs]
        yield Job("host/val yolo11n", towers, None, "printed", "ms")

    def _list_fine_tunes(self) -> Iterator[Job]:
        """Each side's default 100 epochs on aquarium at 640 px."""
        data = self.work / "aquarium/data.yaml"
        yolo11n = self.work / "yolo11n-bccd.pt"
        train = ["train.py", *self.common, "--data", data, "--imgsz", 640]
        peer_train = self._yolo("train", model=yolo11n, data=data, imgsz=640)
        for suffix, core_count in (("", None), (", 2 cores", 2)):
            yield Job(f"yolov5n{suffix}", train, train, core_count=core_count)
            ours = [*train, "--weights", yolo11n]
            yield Job(f"yolo11n{suffix}", ours, peer_train, against="ultralytics", core_count=core_count)

    def list_gpu_jobs(self) -> Iterator[Job]:
        """gpu/* times a few epochs of each training, to end within ten minutes. gpu-full/* has whole fine-tunes."""
        yield from (job._replace(name=f"gpu-full/{job.name}", runs_once=True) for job in self._list_fine_tunes())
        jobs = [job._replace(name=f"epoch {job.name}", measure="steady epoch") for job in self._list_fine_tunes()]
        scratch = ["train.py", *self.common, "--weights", "", "--hyp", "data/hyps/hyp.scratch-low.yaml", "--noval"]
        large_batch = [*scratch, "--cfg", "models/yolov5n.yaml", "--batch-size", 128]
        large_batch += ["--data", self.work / "aquarium-repeated/data.yaml"]
        jobs.append(_both("epoch yolov5n, batch 128", large_batch, "steady epoch"))
        yolov4 = [*scratch, "--data", self.work / "aquarium/data.yaml", "--batch-size", 12, "--imgsz", 512, "--cfg"]
        with_paper, stock = ([*yolov4, cfg] for cfg in ("yolov4-kr-al.yaml", "yolov4.yaml"))
        jobs.append(Job("epoch yolov4-kr-al against yolov4", with_paper, stock, "steady epoch", against="asymyolo"))
        jobs.append(_both("val 5,000 photos", [*self.val, "--data", self.work / "coco5000/data.yaml"]))
        jobs.append(_both("detect 1,000 photos", [*self.detect, self.work / "coco1000/images/val"]))
        api = [PROBES, "api", self.weights, self.photos, self.device, GPU_API_PASSES]
        jobs.append(_both("API an image", api, "printed", "ms"))
        yield from (job._replace(name=f"gpu/{job.name}", runs_once=True) for job in jobs)
