import torch

import forward_models as fm
import ganinverse as gi


def test_total_variation_gives_the_same_fields_on_the_host(gpu):
    problem = gi.InverseProblem(fm.BackwardHeat((8, 9), diffusivity=0.1), gi.GaussianNoise(std=0.3))
    y = problem.simulate(gi.fields.inclusions(3, (8, 9), radius=0.3, seed=0), seed=0, device="cpu")
    y[1, 3, 3] = torch.nan
    cpu_fields, gpu_fields = (
        gi.total_variation(problem, y, weight=[1, 2, 3], bounds=(0, 10), device=device)
        for device in ("cpu", gpu)
    )
    assert gpu_fields.device.type == "cpu" and torch.allclose(cpu_fields, gpu_fields, atol=0.1)
