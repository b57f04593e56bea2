"""A password shows nowhere, however its address is mistyped. Every address here leads to the test's own server."""

import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import asymyolo
from asymyolo.cli import main
from asymyolo.utils.errors import UserError
from asymyolo.utils.secrets import note_secrets, scrub, split_login
from tests.helpers import files, serve

FORMS = [
    "http://me:hunter2@HOST/a.jpg",
    "http://me:hunter2#1@HOST/a.jpg",
    "http://me:hunter2%40HOST/a.jpg",
    "http://me:hunter2:HOST/a.jpg",
    "http//hunter2@HOST/a.jpg",
    "HOST/a.jpg?api_key=hunter2",
    "http://me:x y hunter2@HOST/a.jpg",
    "http://me:[hunter2@HOST/a.jpg",
    "http://me:p@hunter2@HOST/a.pt",
    "http:/me:hunter2@HOST/a.jpg",
    "http//me:hunter2@HOST/a.jpg",
    "htp://me:hunter2@HOST/a.jpg",
    "http:\\\\me:hunter2@HOST\\a.jpg",
    "me:hunter2@HOST/a.jpg",
    "http://me:hunter2@HOST:port/a.jpg",
    "http://HOST/a.jpg?key=hunter2",
    "http://HOST/user=me&password=hunter2&channel=1",
]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("empty")) as address:
        yield address.removeprefix("http://")


@pytest.mark.parametrize("form", FORMS)
def test_no_interface_shows_a_password(form, host, weights, photo, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    address, said = form.replace("HOST", host), []
    (tmp_path / "list.txt").write_text(f"{photo}\n{address}")
    (tmp_path / "data.yaml").write_text("val: list.txt\nnames: [box, oval, triangle]")
    common = ["--weights", str(weights), "--project", str(tmp_path / "runs")]
    for arguments in (
        ["detect", *common, "--source", address],
        ["detect", *common, "--source", "list.txt", "--save-csv"],
        ["detect", *common, "--source", str(photo), "--weights", address],
        ["val", *common, "--data", address],
        ["val", *common, "--data", "data.yaml", "--noplots"],
        ["val", address],
    ):
        try:
            main(arguments)
        except SystemExit as ending:
            said.append(str(ending))
    for call in (lambda: asymyolo.load(address), lambda: asymyolo.load(weights)(address)):
        with pytest.raises(UserError) as refusal:
            call()
        said += traceback.format_exception(refusal.value)
    assert len(said) > 6 and "hunter2" not in f"{said}{capfd.readouterr()}{files(tmp_path / 'runs')}"


@given(before=st.text("a1 #/?@:%[\\'", max_size=4), after=st.text("a1 #/?@:%]\\'", max_size=4))
def test_any_password_is_hidden_even_in_pieces(before, after):
    address = f"rtsp://me:{before}S3cret{after}@camera/live"
    note_secrets(address)
    for text in (address, repr(address), address.replace("//", "/"), f"bad port: '{before}S3cret{after}'"):
        assert "S3cret" not in scrub(f"cannot open {text}")


def test_other_text_stays_legible(monkeypatch):
    monkeypatch.setattr("asymyolo.utils.secrets._known", {})
    note_secrets("rtsp://admin:1@camera/live")
    for text in ("image 1/1 photos/a@2x.jpg: 1 person", r"C:\me\a@2x.jpg", "http://host:8080/a@2x.jpg: 404"):
        assert scrub(text) == text


@pytest.mark.parametrize("address", ["http://me:12/hunter2@camera/live", "http://me:12?hunter2@host/a.zip"])
def test_a_password_that_reads_like_a_port_is_hidden(address):
    assert "hunter2" not in scrub(f"cannot read {address}: refused")


@pytest.mark.parametrize("path", ["/@bob/cat.jpg", "/a.jpg?u=a@b.c", "/live@main", "/u/a@b/c.jpg"])
def test_a_well_formed_address_is_never_sent_to_another_host(path):
    assert split_login(f"http://me:pw@host:9{path}") == ("me:pw", f"http://host:9{path}")
    assert split_login(f"rtsp://host:9{path}") == ("", f"rtsp://host:9{path}")
