"""Keeping libraries from reporting their use."""

import os


def silence_telemetry() -> None:
    """ONNX Runtime, OpenVINO and NNCF do so unless these are set before they are imported."""
    for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI"):
        os.environ.setdefault(name, "1")
