# docs/recipes.md has the measurements behind these choices.
task: classify
model: {name: resnet18.a1_in1k, pretrained: true, freeze: 8}
data: {size: 224, start_size: 0.4}
augment: {mirror: 0.5, turn: 1.0, crop: 0.3}
train: {epochs: 44, batch: 32, average: 0.95, label_smoothing: 0.1}
optim: {name: adamw, lr: 0.006, weight_decay: 0.01, schedule: cosine, warmup: 0.5}
