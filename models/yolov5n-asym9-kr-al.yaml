# Both papers at once: pooled maps that regress keypoints.
extends: yolov5n-asym9.yaml
detector: KRDetect
angle_loss: true
