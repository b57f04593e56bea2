# Keypoint regression on YOLOv5n.
extends: yolov5n.yaml
detector: KRDetect
