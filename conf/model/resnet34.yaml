name: resnet34
name_or_path: microsoft/resnet-34
architecture: ResNetForImageClassification
# From other projects' copies of the checkpoint's config.
dimensions:
  model_type: resnet
  layer_type: basic
  embedding_size: 64
  hidden_sizes: [64, 128, 256, 512]
  depths: [3, 4, 6, 3]
  num_labels: 1000
