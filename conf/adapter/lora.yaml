name: lora
