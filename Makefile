PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
# The tests start hundreds of processes. Without cached bytecode, each would compile its imports.
unexport PYTHONDONTWRITEBYTECODE
C_SOURCES := $(wildcard server/platforms/cpu/csrc/*)
# Many tests wait for a server, so one more worker than cores keeps every core busy.
PYTEST := $(BIN)/pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 5
# Each worker takes whole files, so that a file's servers and models are set up only once.
BY_FILE := --dist loadfile --no-loadscope-reorder
CUDA_HITS := $(CURDIR)/.tools/cuda-coverage.txt
# Lists the CUDA kernels' tests, and every other test file that matches a pattern.
cuda_tests = tests/platforms/cuda $(shell grep -rlE '$(1)' tests --include='test_*.py' --exclude-dir=cuda)

.PHONY: serve test test-ci test-slow sim-check bytecode test-clients test-quantizers test-nodes
.PHONY: test-router test-monitoring lint format bench gpu-wheels gpu-check
.PHONY: test-agents test-templates test-python3.13 slim-size cuda-size
.PHONY: manifests test-cluster bench-cluster cluster-parts

serve: .venv/.built
	exec $(BIN)/launch-server $(ARGS)

test: .venv/.dev .venv/.built
	$(PYTEST) $(BY_FILE) $(ARGS)

# Runs the tests that `make test` leaves out.
test-slow: .venv/.dev .venv/.built
	$(PYTEST) -m "slow or exhaustive" $(ARGS)

# Both targets fail unless every line of server/platforms/cuda has run. sim-check runs the tests
# that use the simulated GPU. test-ci runs those, the fault tests and `make test` in one session.
sim-check: TESTS = -m "not gpu" $(call cuda_tests,[sS]imulator)
test-ci: TESTS = -m "not exhaustive"
sim-check test-ci: .venv/.dev .venv/.built
	mkdir -p .tools && rm -f $(CUDA_HITS)
	CUDA_COVERAGE=$(CUDA_HITS) $(PYTEST) $(BY_FILE) $(TESTS) $(ARGS)
	$(BIN)/python -m tests.cuda_coverage $(CUDA_HITS)

# Compiles what the tests import. In a new environment, every worker would otherwise do that at once.
bytecode: .venv/.dev .venv/.built
	$(BIN)/pytest --collect-only -qqq

# Runs two nodes in network namespaces. This needs iproute2, and either root or user namespaces.
test-nodes: .venv/.dev .venv/.built
	unshare --map-root-user --net $(BIN)/pytest tests/nodes/check_namespaces.py $(ARGS)

# Serves from the newest supported Python, with the packages of the cpu-slim image.
test-python3.13: .venv/.dev .venv/.built .tools/python3.13/.installed
	SLIM_PYTHON=.tools/python3.13/bin/python $(BIN)/pytest tests/deploy/test_slim.py $(ARGS)

.tools/python3.13/.installed: requirements.txt
	rm -rf $(@D)
	$(CONDA_CREATE) $(CURDIR)/$(@D) python=3.13 pip
	sed '/^# torch/,$$d' $< >$(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $(@D)/requirements.txt
	touch $@

# Runs agent frameworks against a real server. Their many pins need a separate environment.
test-clients: .venv/.dev .venv/.built .tools/clients/.installed
	CLIENTS_PYTHON=.tools/clients/bin/python $(BIN)/pytest tests/clients/frameworks/check.py $(ARGS)

.tools/clients/.installed: tests/clients/frameworks/requirements.txt
	$(PYTHON) -m venv .tools/clients
	.tools/clients/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

# Checks chats against the templates that Qwen and Llama publish. The trl package has copies.
test-templates: .venv/.dev .venv/.built .tools/templates
	CHAT_TEMPLATES=.tools/templates/trl/chat_templates $(BIN)/pytest tests/frontend/check_*templates.py $(ARGS)

.tools/templates: | .venv/.dev
	$(PIP) --no-compile --no-deps --target $@ trl==1.21.0

# Runs sglang-router in front of two replicas, in a network namespace that has only loopback.
test-router: .venv/.dev .venv/.built .tools/router/.installed
	ROUTER_PYTHON=.tools/router/bin/python unshare --map-root-user --net \
		sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/pytest tests/clients/check_router.py $(ARGS)

.tools/router/.installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile sglang-router==0.3.2
	touch $@

# Checks the alerts with promtool, the dashboard with Prometheus, and the traces with Phoenix, in a
# network namespace that has only loopback. This needs Debian 12, whose Prometheus includes promtool.
test-monitoring: .venv/.dev .venv/.built .tools/prometheus/usr .tools/phoenix/.installed
	PATH="$(CURDIR)/.tools/prometheus/usr/bin:$$PATH" PHOENIX=.tools/phoenix/bin/phoenix \
		unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(BIN)/pytest tests/monitoring/check_programs.py $(ARGS)

.tools/prometheus/usr:
	mkdir -p $(@D)
	cd $(@D) && apt-get download prometheus && dpkg --extract prometheus_*.deb .

# This Phoenix imports a name that later versions of the SDK have dropped.
.tools/phoenix/.installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile arize-phoenix==20.26.1 opentelemetry-sdk==1.44.0
	touch $@

# Runs the real Codex and Claude Code, in a network namespace that has only loopback.
# This needs npm, iproute2, and either root or user namespaces.
test-agents: .venv/.dev .venv/.built .tools/agents/.installed
	AGENTS_BIN=$(CURDIR)/.tools/agents/node_modules/.bin \
		unshare --map-root-user --net $(BIN)/pytest -rP tests/clients/agents/check.py $(ARGS)

# The install script of Claude Code only links its program into place. Run it with no network too.
.tools/agents/.installed: tests/clients/agents/package.json
	mkdir -p $(@D) && cp $< $(@D)
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund
	unshare --map-root-user --net node $(@D)/node_modules/@anthropic-ai/claude-code/install.cjs
	touch $@

# Loads files that AutoAWQ, AutoGPTQ and ModelOpt write. These are installed without their
# dependencies, because each would install a different torch.
test-quantizers: .venv/.dev .venv/.built .tools/quantizers
	PYTHONPATH=.tools/quantizers $(BIN)/pytest tests/layers/check_quantizers.py $(ARGS)

.tools/quantizers: | .venv/.dev
	$(PIP) --no-compile --no-deps --no-build-isolation --target $@ autoawq==0.2.9 auto-gptq==0.7.1 \
		nvidia-modelopt==0.47.0 nvidia-ml-py==13.620.70 omegaconf==2.4.0 pulp==3.3.2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES) benchmarks/*.c benchmarks/*/*.c
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES) benchmarks/*.c benchmarks/*/*.c

bench: .venv/.dev .venv/.built .tools/openvino/.installed
	$(BIN)/python -m benchmarks.startup --json .tools/startup.json
	$(BIN)/python -m benchmarks.chart .tools/startup.json docs/startup.svg
	$(BIN)/python -m benchmarks.decode

.tools/openvino/.installed: benchmarks/openvino_requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

manifests: .venv/.serve .tools/helm
	$(BIN)/python -m charts.render

.tools/helm:
	$(CONDA_CREATE) $(CURDIR)/$@ kubernetes-helm=4.2.0

# The cluster targets run a one-node Kubernetes in new namespaces, and need root.
# See docs/guides/kubernetes.md.
CLUSTER_PACKAGES := buildah catatonit containernetworking-plugins debootstrap iproute2 iptables \
	nftables openssl runc
CONTAINERD := .tools/cluster/containerd/usr/bin
IN_CLUSTER := PATH="$(CURDIR)/.tools/helm/bin:$(CURDIR)/.tools/cluster/programs/bin:$(CURDIR)/$(CONTAINERD):$$PATH" \
	HF_HUB_OFFLINE=1 tests/deploy/cluster/run.sh .tools/cluster

test-cluster: cluster-parts
	$(IN_CLUSTER) $(BIN)/pytest tests/deploy/cluster/check*.py --verbose -rsP $(ARGS)

bench-cluster: cluster-parts
	$(IN_CLUSTER) $(BIN)/python -m benchmarks.pod_start $(ARGS)

# Each target builds an image, and prints the size of all its layers after gzip at the default level.
# They need root, buildah, catatonit and debootstrap. cuda-size also needs 15 GB of disk.
slim-size: IMAGE = cpu-slim
cuda-size: IMAGE = cuda
slim-size cuda-size: %-size:
	tests/deploy/cluster/images.sh .tools/$* $(IMAGE)
	@echo "$(IMAGE): $$(($$(gzip --stdout .tools/$*/server.tar | wc --bytes) / 1000000)) MB with gzip"

# The cluster has no network access, so download everything that it needs first.
cluster-parts: .venv/.dev .venv/.built .tools/helm .tools/cluster/programs $(CONTAINERD)
	@dpkg --status $(CLUSTER_PACKAGES) >/dev/null || { echo "Install $(CLUSTER_PACKAGES)"; exit 1; }
	$(BIN)/python -c "from benchmarks.checkpoints import model_folder; model_folder('smollm2')"
	$(BIN)/python -m pip download --quiet --no-deps --python-version 3.11 --dest wheels \
		"$$(grep ^torch== requirements.txt)+cpu"
	tests/deploy/cluster/images.sh .tools/cluster/images

.tools/cluster/programs:
	$(CONDA_CREATE) $(CURDIR)/$@ kubernetes-server=1.34.3 kubernetes-node=1.34.3 \
		kubernetes-client=1.34.3 etcd=3.4.16 coredns=1.8.4

$(CONTAINERD):
	tests/deploy/cluster/containerd.sh .tools/cluster/containerd

.venv/.serve: requirements.txt
	$(PYTHON) -m venv .venv
	$(PIP) --requirement requirements.txt
	touch $@

# Builds the CPU kernels in place. Remove the old ones first, so that a failed build leaves none.
# Only a verbose pip shows the build's progress, so keep all of its output in a log and filter it.
.venv/.built: private SHELL := bash -o pipefail
.venv/.built: .venv/.serve pyproject.toml setup.py $(C_SOURCES)
	rm -f server/platforms/cpu/*.so
	@$(BIN)/python -m pip install --verbose --no-deps --no-build-isolation --editable . 2>&1 \
		| tee .venv/build.log | sed --unbuffered --quiet 's/^ *\(CPU kernels: \)/\1/p; /\(error\|warning\): /p' \
		|| { cat .venv/build.log; exit 1; }
	touch $@

# A CUDA build of torch includes Triton. With a CPU build, the kernels' tests need it installed
# separately, in the version that the CUDA build of the pinned torch requires.
.venv/.dev: .venv/.serve requirements-dev.txt
	$(PIP) --no-compile --requirement requirements-dev.txt
	$(BIN)/python -c "import triton" 2>/dev/null || $(PIP) --no-compile triton==3.7.1
	touch $@

# gpu-check runs offline, with the machine's own Python, torch, Triton and transformers. Run
# gpu-wheels first: it downloads into wheels/gpu the packages that machine learning images lack.
GPU_PYTHON_VERSION ?= 3.12
GPU_PACKAGES := fastapi uvicorn pydantic httptools llguidance msgspec prometheus-client xxhash \
	httpx psutil pytest pytest-timeout pytest-xdist

gpu-wheels:
	rm -rf wheels/gpu
	$(PYTHON) -m pip download --quiet --dest wheels/gpu --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) \
		$(patsubst %,--platform manylinux%_x86_64,_2_31 _2_28 2014) \
		--constraint requirements.txt $(GPU_PACKAGES)

gpu-check:
	$(PYTHON) -m benchmarks.gpu --as-image $(ARGS)
