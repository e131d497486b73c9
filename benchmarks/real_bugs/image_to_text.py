"""A VisionEncoderDecoderModel learns captions. It makes the decoder's inputs by shifting the labels."""

import torch
from common import PAD, START, TEXT, VISION, document
from transformers import BertConfig, VisionEncoderDecoderConfig, VisionEncoderDecoderModel, ViTConfig

config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(ViTConfig(**VISION), BertConfig(**TEXT))
config.decoder_start_token_id, config.pad_token_id = START, PAD
model = VisionEncoderDecoderModel(config).train()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    captions = torch.stack([document(12)[1:] for _ in range(4)])
    model(pixel_values=torch.randn(4, 3, 8, 8), labels=captions).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
