# A two-level model in the later YOLOs' form that trains in seconds.
nc: 3
scales:
  n: [1, 1, 1024]
reg_max: 8
tower_widths: [16, 16]
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [24, 3, 2]]
  - [-1, 1, C2f, [24, true]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C2f, [32, true]]
head:
  - [[3, 5], 1, Detect, [nc]]
