# Learned (1, 2) and (2, 1) convolutions in place of the pools.
extends: yolov5n-asym9.yaml
pooling: learned
