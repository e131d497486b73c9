"""The pipeline axis: stages that each run the whole model's `forward`, with stand-ins for the rest."""
