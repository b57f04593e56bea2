# Keypoint regression and the angle loss on YOLOv5u.
extends: yolov5nu.yaml
detector: KRDetect
angle_loss: true
