# micromamba create -f environment.yml && micromamba activate ulpscope
# ulpscope lab
name: ulpscope
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - anywidget>=0.9.13
  - distributed>=2024.4
  - ipywidgets>=8.1
  - jax>=0.4.35
  - jupyterlab>=4.2
  - libcst>=1.4
  - matplotlib-base>=3.8
  - ml_dtypes>=0.5
  - numba>=0.60
  - numpy>=1.26
  - onnx>=1.19
  - onnxruntime>=1.18
  - pandas>=2.2
  - pyarrow>=15
  - python-flint>=0.8
  - pytorch-cpu>=2.6
  - safetensors>=0.7
  - scipy>=1.11.1
  - setuptools
  - tqdm>=4.66
  - transformers>=4.56
  - click>=8.2.1
  - cloudpickle>=3
  - fasteners>=0.19
  - jinja2>=3.1
  - hypothesis>=6.100
  - platformdirs>=4
  - psutil>=5.9
  - pip
  - pip:
      # Paddle is not on conda-forge, so pip brings it.
      - -e .[paddle]
