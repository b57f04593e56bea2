# Table 1, +KR: keypoint regression.
extends: yolov4.yaml
detector: KRDetect
