# Table 1, +KR +AL: with the angle loss, and still the PANet.
extends: yolov4-kr.yaml
angle_loss: true
