# Keypoint regression and the angle loss on YOLOv5n.
extends: yolov5n-kr.yaml
angle_loss: true
