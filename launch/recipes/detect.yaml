# docs/recipes.md has the measurements behind these choices.
task: detect
model: {name: resnet18.a1_in1k, head: anchor-free, pretrained: true}
data: {size: 640, start_size: 0.35}
augment: {mosaic: 0.5, scale: 0.2, shift: 0.1, mirror: 0.5, turn: 1.0, brightness: 0.2, saturation: 0.2, hue: 0.01}
train: {epochs: 50, batch: 8, average: 0.99}
optim: {name: adamw, lr: 0.001, weight_decay: 0.05, schedule: cosine, warmup: 1, floor: 0.05}
