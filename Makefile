PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
TYPING := build/typing/leafgrid
PEERS := build/peers
SITE := -c 'import site; print(site.getsitepackages()[0])'

.PHONY: install demo test test-slow lint links peers bench gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,s3]'
	touch $@

demo: install
	$(BIN)/leafgrid demo

test: install
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow

# The peers' own environment. It also sees .venv's packages, so that both sides run one build of torch.
peers: $(PEERS)/.installed

$(PEERS)/.installed: benchmarks/peers/requirements.txt | install
	$(BIN)/python -m venv $(PEERS)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(PEERS)/bin/python $(SITE))/shared.pth"
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

bench: peers
	$(BIN)/python benchmarks/bench.py $(ARGS)

# Installs nothing: it uses .venv if there is one, and otherwise the machine's own Python.
gpu-check: links
	PYTHONPATH=build/typing:$$PYTHONPATH $(or $(wildcard $(BIN)/python),python3) benchmarks/gpu_check.py $(ARGS)

# Static tools cannot follow setuptools' package-dir mapping, so they read the package through links.
links:
	rm -rf $(TYPING) && mkdir -p $(TYPING)
	for part in core/*.py cluster launch models shards trainer; do ln -s ../../../$$part $(TYPING)/; done

lint: install links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p leafgrid
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache
