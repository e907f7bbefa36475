"""Which kernels a call runs."""

import torch


def primitives_run_by(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name[11:] for event in profile.events() if event.name.startswith("sparsefix::")}
