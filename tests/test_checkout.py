"""The checkout as editors, type checkers and Windows see it."""

import shutil

from tests.helpers import ROOT, flags, python


def test_mypy_follows_both_spellings_of_an_import(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import asymyolo.models.yolo\nfrom models.yolo import Model\n"
        "Model(nonsense=1)\nasymyolo.models.yolo.Model(nonsense=1)\nModel(nc=1)\n"
    )
    errors = [line for line in python("-m", "mypy", script, ok=False).stdout.splitlines() if ": error:" in line]
    assert len(errors) == 2 and all('Unexpected keyword argument "nonsense"' in line for line in errors)


def test_a_checkout_with_no_links_runs(tmp_path, weights, photo):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "tests"))
    for name in ("models", "utils", "data"):  # what git leaves in a link's place
        (checkout / "asymyolo" / name).unlink()
        (checkout / "asymyolo" / name).write_text(f"../{name}")
    assert "image 1/1" in python("detect.py", *flags(weights=weights, source=photo), cwd=checkout).stdout
    program = "from models.yolo import Model; import asymyolo.models.yolo as y; print(Model is y.Model, y.__file__)"
    assert python("-c", program, cwd=checkout).stdout.split() == ["True", str(checkout / "models/yolo.py")]
