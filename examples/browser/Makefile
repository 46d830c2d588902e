# `make serve` exports the kernels and serves the pages at http://localhost:8000. WebGPU needs localhost or HTTPS.

CUBEC ?= cubec
PYTHON ?= python3

.PHONY: all serve
all: kernels/coral.js kernels/path_tracer.js

kernels/coral.js: coral.cube
	$(CUBEC) export $< --for js --set cells.layout=Torus next.layout=Torus -o kernels

kernels/path_tracer.js: ../path_tracer/path_tracer.cube
	$(CUBEC) export $< --for js -o kernels

serve: all
	$(PYTHON) -m http.server --bind 127.0.0.1 8000
