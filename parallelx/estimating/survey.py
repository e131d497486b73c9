"""The first phase of `parallel=auto`: every layout of the devices, with its predicted memory and time."""

from pathlib import Path

from parallelx.config.schema import Config
from parallelx.errors import ConfigError
from parallelx.estimating.forecast import Forecast, process_bytes
from parallelx.jobs.handoff import Surveyed
from parallelx.jobs.resolve import resolve_job
from parallelx.measure.environment import describe_environment
from parallelx.utils import progress


def survey(config: Config, folder: Path, scratch: Path, on_cluster: bool) -> Surveyed:
    """Estimate every layout of `parallel.devices`, or of fewer devices if the model can take none of those."""
    baseline = process_bytes()
    job, meta_model = resolve_job(config, folder, scratch, notes=[])
    forecast = Forecast(job, meta_model, process_bytes=baseline, on_cluster=on_cluster)
    progress.report("comparing layouts")
    devices = config.parallel.devices or 1
    candidates = forecast.candidates(devices, forecast.budget)
    notes, shortage = [], None
    if not candidates:
        raise ConfigError([f"No layout of {devices} devices has the sizes and ZeRO stage that are set. Drop them."])
    # A prime number of devices, say, may suit none of the model's axes.
    while candidates[0].status == "invalid" and devices > 1:
        if not (fewer := forecast.candidates(devices - 1, forecast.budget)):
            break
        devices, candidates = devices - 1, fewer + candidates
        notes = [f"The model can take no layout of {config.parallel.devices} devices, so {devices} are used."]
    if candidates[0].status == "too large" and forecast.budget and not config.dry_run:
        shortage = f"No layout of {devices} devices fits in {forecast.budget}. {forecast.advice(devices)}"
    modules = [] if config.model.trust_remote_code else [job.model.model_class.__module__]
    return Surveyed(job.config, candidates, describe_environment(job.device_type), notes, shortage, modules)
