# Dai and Liu, doi 10.15302/J-FASE-2024583. The batch size and the rotation's range are ours.
task: classify
model: {name: densenet22, stem: inception, attention: ema}
data: {size: 224}
augment: {mirror: 0.5, turn: 1.0, rotate: 15}
train: {epochs: 50, batch: 32}
optim: {name: adam, lr: 0.001, schedule: exponential, decay: 0.9}
