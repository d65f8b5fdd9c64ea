# ganinverse with FEniCSx: docs/fenicsx.md gives the command that builds this.
# torch comes from conda-forge too, as PyPI's build loads a C++ library too old for dolfinx.
name: ganinverse
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - fenics-dolfinx=0.11
  - pytorch-cpu>=2.10
  - arviz-stats>=1.3
  - filelock>=4.2
  - h5netcdf>=1.8
  - h5py>=3.16
  - jinja2>=3.1
  - lazy-loader>=0.6
  - matplotlib-base>=3.11
  - meshio>=5.3.5
  - numba>=0.65
  - numpy>=2.4
  - platformdirs>=4.2
  - pillow>=12.3
  - pooch>=1.9
  - safetensors>=0.7
  - scikit-image>=0.26
  - scipy>=1.18
  - tifffile>=2026.9.20
  - tqdm>=4.70
  - hatchling>=1.32
  - netcdf4>=1.7
  - xarray
  - pip
  - pytest>=9.1
  - pytest-xdist>=3.8
  # conda-forge's imagecodecs needs another version of Blosc than dolfinx does.
  # Its pyro-ppl is older than 1.9.3, the first release that imports with torch 2.16.
  # Its msgspec is older than the tested release.
  - pip:
      - imagecodecs>=2027.1.1
      - msgspec>=0.23
      - pyro-ppl>=1.9.3
