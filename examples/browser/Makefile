# `make serve` exports the kernels and serves the page at http://localhost:8000. WebGPU needs localhost or HTTPS.

CUBEC ?= cubec
PYTHON ?= python3

kernels/coral.js: coral.cube
	$(CUBEC) export $< --for js --set cells.layout=Torus next.layout=Torus -o kernels

.PHONY: serve
serve: kernels/coral.js
	$(PYTHON) -m http.server --bind 127.0.0.1 8000
