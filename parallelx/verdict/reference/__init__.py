"""The plain model, in the dtypes that show the truth and the noise."""
