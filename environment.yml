# From the checkout: micromamba create -f environment.yml
name: sglscope
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.11
  - aiohttp >=3.14
  - bokeh >=3.8,<3.10
  - holoviews >=1.23.2,<1.24
  - httpx >=0.28
  - jinja2 >=3.1
  - jupyterlab >=4.2
  - markupsafe >=2.0
  - msgspec >=0.19
  - numpy >=2.0
  - pandas >=2.2
  - panel >=1.9.2,<1.10
  - param >=2.1,<2.7
  - prometheus_client >=0.22
  - pyarrow >=17
  - python-dateutil >=2.9
  - pyyaml >=6
  - pyzmq >=26
  - requests >=2.32
  - rich >=13.8
  - tornado >=6.4
  - typer >=0.16
  - webencodings >=0.5.1
  - yarl >=1.17
  - pip
  - pip:
      - apprise>=2.4,<3
      - . # sglscope itself
