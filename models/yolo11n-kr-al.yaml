# Keypoint regression and the angle loss on YOLO11.
extends: yolo11n.yaml
detector: KRDetect
angle_loss: true
