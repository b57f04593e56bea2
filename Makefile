PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
ORT_WEB := $(shell sed -n 's/.*onnxruntime-web@\([0-9.]*\).*/\1/p' docs/browser.html)
DEMO := runs/demo
IN_DEMO := --project $(DEMO) --exist-ok

.PHONY: install demo test lint docs

install: .venv/installed

.venv/installed: requirements.txt requirements-run.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

# Some tests also want OpenCV 4, which goes in a folder apart. trackers would replace the headless OpenCV.
.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	$(BIN)/pip install --no-deps trackers
	$(BIN)/pip install --no-deps --upgrade --target .venv/opencv4 'opencv-python-headless<5'
	touch $@

# For the test of docs/browser.html, which is skipped where there is no npm.
.venv/onnxruntime-web: | .venv/installed
	-mkdir -p .venv/npm && cd .venv/npm && tar xzf $$(npm pack --silent onnxruntime-web@$(ORT_WEB)) && mv package/dist ../onnxruntime-web && touch ../onnxruntime-web

demo: .venv/installed
	$(BIN)/python -m asymyolo.demo $(DEMO)/shapes
	$(BIN)/python train.py --cfg yolov5n-asym9.yaml --weights '' --data $(DEMO)/shapes/data.yaml --imgsz 160 --epochs 25 $(IN_DEMO) --name train
	$(BIN)/python val.py --weights $(DEMO)/train/weights/best.pt --data $(DEMO)/shapes/data.yaml $(IN_DEMO) --name val
	$(BIN)/python export.py --weights $(DEMO)/train/weights/best.pt --include onnx
	$(BIN)/python detect.py --weights $(DEMO)/train/weights/best.onnx --source $(DEMO)/shapes/images/val $(IN_DEMO) --name detect --line-thickness 2
	@printf '\nOpen these:\n  %s\n  %s\n  %s\n' $(DEMO)/train/results.png $(DEMO)/val/report.html $(DEMO)/detect/000.jpg

test: .venv/installed-dev | .venv/onnxruntime-web
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

docs: .venv/installed
	$(BIN)/python -m asymyolo.flag_reference > docs/flags.md
