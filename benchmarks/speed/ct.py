"""CT in float32, against ASTRA's CPU algorithms and scikit-image.

ASTRA uses Joseph's method for the parallel beam, as ganinverse does, and its line kernel, the
fastest it has, for the fan beam. Its arrays are linked and its algorithms built beforehand, so it
copies nothing. ganinverse's adjoint is timed through autograd.
"""

import math
from functools import partial

import numpy as np

import forward_models as fm
from ganinverse.fields import shepp_logan

from .conduction import make_gradient_run
from .trial import Run, Trial

#: The fan beam's detector bins, in pixels.
BIN_SIZE = 1.5
#: The fan beam's distances from the origin, in image widths.
SOURCE_DISTANCE = 4
DETECTOR_DISTANCE = 2


class Scan:
    def __init__(
        self, resolution: int, view_count: int, batch_size: int, is_fan_beam: bool = False
    ) -> None:
        self.resolution = resolution
        self.is_fan_beam = is_fan_beam
        self.bin_count = math.ceil(resolution * math.sqrt(2)) | 1
        self.angles_deg = np.arange(view_count) * (360 if is_fan_beam else 180) / view_count
        self.images = shepp_logan(batch_size, (resolution, resolution), seed=0).numpy()
        geometry = {"angles_deg": self.angles_deg, "detectors": self.bin_count}
        if is_fan_beam:
            geometry |= {
                "pixel_size": 1,
                "detector_size": BIN_SIZE,
                "source_origin": SOURCE_DISTANCE * resolution,
            }
            geometry["source_detector"] = (SOURCE_DISTANCE + DETECTOR_DISTANCE) * resolution
        self.model = (fm.FanBeam if is_fan_beam else fm.Radon)((resolution, resolution), **geometry)

    def build_astra_run(
        self, sinograms: np.ndarray, results: np.ndarray, *algorithm_types: str
    ) -> Run:
        """Run the algorithms on each image. "FP" fills `sinograms`, and the others `results`."""
        import astra

        grid = astra.create_vol_geom(self.resolution, self.resolution)
        angles = np.deg2rad(self.angles_deg)
        if self.is_fan_beam:
            distances = (SOURCE_DISTANCE * self.resolution, DETECTOR_DISTANCE * self.resolution)
            geometry = astra.create_proj_geom(
                "fanflat", BIN_SIZE, self.bin_count, angles, *distances
            )
        else:
            geometry = astra.create_proj_geom("parallel", 1.0, self.bin_count, angles)
        projector = astra.create_projector(
            "line_fanflat" if self.is_fan_beam else "linear", geometry, grid
        )
        algorithms = []
        for image, sinogram, result in zip(self.images, sinograms, results, strict=True):
            data = astra.data2d.link("-sino", geometry, sinogram)
            for algorithm_type in algorithm_types:
                role, array = (
                    ("Volume", image) if algorithm_type == "FP" else ("Reconstruction", result)
                )
                settings = {
                    "type": algorithm_type,
                    "ProjectorId": projector,
                    "ProjectionDataId": data,
                }
                settings[f"{role}DataId"] = astra.data2d.link("-vol", grid, array)
                algorithms.append(astra.algorithm.create(settings))

        def run_algorithms() -> tuple[np.ndarray, np.ndarray]:
            for algorithm in algorithms:
                astra.algorithm.run(algorithm)
            return sinograms, results

        return run_algorithms


def prepare_projection(view_count: int, **options) -> Trial:
    scan = Scan(view_count=view_count, **options)

    def build_astra_peer() -> Run:
        sinograms = np.zeros((len(scan.images), view_count, scan.bin_count), np.float32)
        return scan.build_astra_run(sinograms, np.zeros_like(scan.images), "FP", "BP")

    tolerance = 0.1 if scan.is_fan_beam else 1e-3  # The line kernel is another discretisation.
    return Trial(make_gradient_run(scan.model, scan.images), {"ASTRA": build_astra_peer}, tolerance)


def prepare_reconstruction(view_count: int, **options) -> Trial:
    """The resolution is odd, since only then does scikit-image rotate about the image's centre."""
    scan = Scan(view_count=view_count, **options)
    sinograms = scan.model(scan.images)

    def build_astra_peer() -> Run:
        run = scan.build_astra_run(sinograms.numpy().copy(), np.zeros_like(scan.images), "FBP")
        return lambda: run()[1]

    def build_scikit_image_peer() -> Run:
        from skimage.transform import iradon

        settings = {"theta": scan.angles_deg, "output_size": scan.resolution, "circle": False}
        return lambda: [iradon(sinogram.T, **settings) for sinogram in sinograms.numpy()]

    peers = {"ASTRA": build_astra_peer, "scikit-image": build_scikit_image_peer}
    return Trial(partial(scan.model.fbp, sinograms), peers, tolerance=0.1)
