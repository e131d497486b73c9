"""DeepSpeed's engines. Nothing here imports DeepSpeed until a job asks for it."""
