recipe: incept-ema-densenet
method: grid
metric: {name: val/accuracy, goal: maximize}
baseline: {model.attention: none, optim.schedule: exponential}
parameters:
  model.attention: {values: [none, eca, ema]}
  optim.schedule: {values: [exponential, cosine]}
  train.seed: {values: [0, 1, 2]}
