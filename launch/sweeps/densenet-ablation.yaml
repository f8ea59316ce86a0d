# The eight models that Dai and Liu compare.
recipe: incept-ema-densenet
metric: {name: val/accuracy, goal: maximize}
baseline: densenet-121
variants:
  googlenet: {model.name: googlenet, model.attention: none}
  densenet-121: {model.name: densenet121, model.attention: none}
  resnet-50: {model.name: resnet50, model.attention: none}
  residual-stem: {model.stem: residual, model.attention: none}
  inception-stem: {model.stem: inception, model.attention: none}
  inception-triplet: {model.stem: inception, model.attention: triplet}
  inception-eca: {model.stem: inception, model.attention: eca}
  inception-ema: {model.stem: inception, model.attention: ema}
