PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
# The tests start hundreds of processes, and without bytecode each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE
C_SOURCES := $(wildcard server/platforms/cpu/csrc/*)
# The kernels' folder, and each test file elsewhere that matches a pattern.
cuda_tests = tests/platforms/cuda $(shell grep -rlE '$(1)' tests --include='test_*.py' --exclude-dir=cuda)

.PHONY: serve test test-slow test-clients test-quantizers test-nodes lint format bench sim-check gpu-wheels gpu-check gpu-bench
.PHONY: manifests test-cluster bench-cluster cluster-parts

serve: .venv/.built
	exec $(BIN)/launch-server $(ARGS)

test: .venv/.dev .venv/.built
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: .venv/.dev .venv/.built
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m slow $(ARGS)

# Two nodes in network namespaces. It needs iproute2, and root or unprivileged user namespaces.
test-nodes: .venv/.dev .venv/.built
	unshare --map-root-user --net $(BIN)/pytest tests/nodes/check_namespaces.py $(ARGS)

# Agent frameworks against a real server. They pin much, so they get an environment of their own.
test-clients: .venv/.dev .venv/.built .tools/clients/.installed
	CLIENTS_PYTHON=.tools/clients/bin/python $(BIN)/pytest tests/clients/frameworks/check.py $(ARGS)

.tools/clients/.installed: tests/clients/frameworks/requirements.txt
	$(PYTHON) -m venv .tools/clients
	.tools/clients/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

# Files from AutoAWQ, AutoGPTQ and ModelOpt. Each would bring its own torch, so it comes bare.
test-quantizers: .venv/.dev .venv/.built .tools/quantizers
	PYTHONPATH=.tools/quantizers $(BIN)/pytest tests/layers/check_quantizers.py $(ARGS)

.tools/quantizers: | .venv/.dev
	$(PIP) --no-compile --no-deps --no-build-isolation --target $@ autoawq==0.2.9 auto-gptq==0.7.1 \
		nvidia-modelopt==0.47.0 nvidia-ml-py==13.620.70 omegaconf==2.4.0 pulp==3.3.2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES) benchmarks/*.c
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES) benchmarks/*.c

# The CUDA path on the simulated GPU, slow tests included. It fails unless every line has run.
sim-check: .venv/.dev .venv/.built
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -m "not gpu" $(call cuda_tests,[sS]imulator)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

bench: .venv/.dev .venv/.built
	$(BIN)/python -m benchmarks.startup --json .tools/startup.json
	$(BIN)/python -m benchmarks.chart .tools/startup.json docs/startup.svg
	$(BIN)/python -m benchmarks.decode

manifests: .tools/helm
	$(PYTHON) charts/render.py

.tools/helm:
	$(CONDA_CREATE) $(CURDIR)/$@ kubernetes-helm=4.2.0

# A one-node cluster in namespaces of its own. These need root: see docs/guides/kubernetes.md.
CLUSTER_PACKAGES := buildah catatonit containerd containernetworking-plugins debootstrap iproute2 \
	iptables nftables openssl runc
IN_CLUSTER := PATH="$(CURDIR)/.tools/helm/bin:$(CURDIR)/.tools/cluster/programs/bin:$$PATH" \
	HF_HUB_OFFLINE=1 tests/deploy/cluster/run.sh .tools/cluster

test-cluster: cluster-parts
	$(IN_CLUSTER) $(BIN)/pytest tests/deploy/cluster/check.py --verbose -rsP $(ARGS)

bench-cluster: cluster-parts
	$(IN_CLUSTER) $(BIN)/python -m benchmarks.pod_start $(ARGS)

# The cluster has no way out, so all that it needs is fetched first.
cluster-parts: .venv/.dev .venv/.built .tools/helm .tools/cluster/programs
	@dpkg --status $(CLUSTER_PACKAGES) >/dev/null || { echo "Install $(CLUSTER_PACKAGES)"; exit 1; }
	$(BIN)/python -c "from benchmarks.checkpoints import model_folder; model_folder('smollm2')"
	$(BIN)/python -m pip download --quiet --no-deps --python-version 3.11 --dest wheels \
		"$$(grep ^torch== requirements.txt)+cpu"
	tests/deploy/cluster/images.sh .tools/cluster/images

.tools/cluster/programs:
	$(CONDA_CREATE) $(CURDIR)/$@ kubernetes-server=1.34.3 kubernetes-node=1.34.3 \
		kubernetes-client=1.34.3 etcd=3.4.16 coredns=1.8.4

.venv/.serve: requirements.txt
	$(PYTHON) -m venv .venv
	$(PIP) --requirement requirements.txt
	touch $@

# The CPU's kernels are built beside their sources. A failed build must not leave old ones there.
.venv/.built: .venv/.serve pyproject.toml setup.py $(C_SOURCES)
	rm -f server/platforms/cpu/*.so
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@

# A CUDA build of torch brings its own Triton. A CPU build needs one for the kernels' tests:
# the version that the CUDA build of the pinned torch requires.
.venv/.dev: .venv/.serve requirements-dev.txt
	$(PIP) --no-compile --requirement requirements-dev.txt
	$(BIN)/python -c "import triton" 2>/dev/null || $(PIP) --no-compile triton==3.7.1
	touch $@

# The GPU targets run offline, on the machine's own Python, torch and Triton. What a machine
# learning image tends to lack comes from wheels/gpu, which gpu-wheels fills beforehand.
GPU_PYTHON_VERSION ?= 3.12
GPU_PACKAGES := fastapi uvicorn pydantic httptools msgspec prometheus-client pytest pytest-timeout
GPU_RUN := PYTHONPATH=$(CURDIR):$(CURDIR)/.tools/gpu$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest wheels/gpu --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--constraint requirements.txt $(GPU_PACKAGES)

.tools/gpu: $(wildcard wheels/gpu/*.whl)
	$(if $^,$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $@ $^)
	mkdir -p $@ && touch $@

gpu-check: .tools/gpu
	$(GPU_RUN) -c "import torch; print(torch.__version__, torch.cuda.get_device_name())"
	$(GPU_RUN) -m pytest -m gpu $(call cuda_tests,NEEDS_GPU|mark.gpu)
	$(GPU_RUN) -m benchmarks.gpu qwen3-8b

gpu-bench: .tools/gpu
	$(GPU_RUN) -m benchmarks.gpu $(or $(ARGS),qwen3-8b qwen3-14b) --rounds 3 \
		--run serial serial+prefetch overlap stream cold-kernels
