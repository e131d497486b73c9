"""The engines that can run a layout: our own (`torch`), transformers' and DeepSpeed's."""
