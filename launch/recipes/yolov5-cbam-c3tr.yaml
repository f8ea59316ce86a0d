# Lv and Su, doi 10.3389/fpls.2023.1323301. The paper names its augmentations but not their strength, nor a schedule.
task: detect
model: {name: yolov5s, attention: cbam, transformer: true}
data: {size: 640}
augment:
  mosaic: 0.5
  crop: 0.2
  scale: 0.2
  shift: 0.1
  mirror: 0.5
  turn: 1.0
  rotate: 5
  brightness: 0.3
  saturation: 0.3
  hue: 0.015
  noise: 0.02
train: {epochs: 100, batch: 8, average: 0.99}
optim: {name: adam, lr: 0.0005, schedule: cosine, floor: 0.1, warmup: 1}
