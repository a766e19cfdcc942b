PYTHON ?= python3
BIN := .venv/bin
NATIVE := worker/disagg_worker/ops/cpu
INSTALLED := .venv/installed
# The generator needs an old protobuf, so that its stubs load under every runtime that we allow.
PROTOC := .cache/protoc/bin
UV := .cache/uv/bin/uv
AGENTS ?= .cache/agents
LM_EVAL := .cache/lm-eval
FLASHINFER := .cache/flashinfer
QUANTIZERS := .cache/quantizers
PROTOS := $(patsubst proto/%,disagg_api/v1/%,$(wildcard proto/*.proto))

.PHONY: run setup help test test-long lint generate bench bench-resume soak chaos simulate
.PHONY: fuzz bench-load-tools simulate-autoscaling incident-a bench-speculation test-public-data bench-memory gpu-compile
.PHONY: gpu-check gpu-cost e2e e2e-kind e2e-vm e2e-recorded test-agents test-images test-flashinfer bench-operator
.PHONY: ci-soak release test-release test-oldest e2e-upgrade e2e-platforms lock record-interfaces test-lm-eval
.PHONY: test-arm test-quantizers

run: $(INSTALLED) ## Serve SmolLM2-135M-Instruct on port 8000; ARGS go to `disagg serve`
	@exec $(BIN)/disagg serve HuggingFaceTB/SmolLM2-135M-Instruct $(ARGS)

setup: $(INSTALLED) ## Install everything into .venv

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-20s %s\n", $$1, $$2}' Makefile

test: $(INSTALLED) ## Run the tests; ARGS go to pytest
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-long: $(INSTALLED) ## Run the tests that are too long for CI, which other targets leave out
	$(BIN)/python -m pytest -m long tests e2e/images $(ARGS)

ci-soak: ## Run CI five times on a loaded machine, to find flaky tests; ARGS is another number
	.ci/soak $(ARGS)

test-public-data: $(INSTALLED) ## Test on the real model and TensorRT-LLM configs in DISAGG_PUBLIC_DATA
	$(BIN)/python -m pytest tests/public_data $(ARGS)

test-agents: $(INSTALLED) $(AGENTS)/installed ## Run six agent libraries' tool loops on SmolLM2-1.7B-Instruct
	AGENTS_PYTHON=$(AGENTS)/bin/python $(BIN)/python -m pytest e2e/agents -rP $(ARGS)

test-lm-eval: $(INSTALLED) $(LM_EVAL)/installed ## Compare lm-eval's scores through the API with those of its own hf back end
	LM_EVAL_PYTHON=$(LM_EVAL)/bin/python $(BIN)/python -m pytest e2e/lm_eval -rP $(ARGS)

test-flashinfer: $(INSTALLED) $(FLASHINFER)/installed ## Test our calls against FlashInfer's own Python; needs no GPU
	PYTHONPATH=$(FLASHINFER) TRITON_INTERPRET=1 $(BIN)/python -m pytest tests/flashinfer $(ARGS)

test-quantizers: $(INSTALLED) $(QUANTIZERS)/current/installed $(QUANTIZERS)/older/installed ## Load what llmcompressor, GPTQModel and AutoAWQ write
	QUANTIZERS=$(QUANTIZERS) $(BIN)/python -m pytest e2e/quantizers $(ARGS)
test-arm: $(INSTALLED) ## Build the CPU kernels for ARM, and test them under qemu-user
	scripts/test-arm.sh $(ARGS)

lint: $(INSTALLED) ## Check style, types and import contracts
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(INSTALLED) $(PROTOC)/protoc-gen-mypy ## Rewrite the generated files
	$(PROTOC)/python -m grpc_tools.protoc -Idisagg_api/v1=proto --python_out=api --mypy_out=api \
		--plugin=protoc-gen-mypy=$(PROTOC)/protoc-gen-mypy $(PROTOS)
	$(BIN)/python -m disagg_operator.codegen

bench: $(INSTALLED) ## Measure kernels, hand-off, serving, isolation, placement and router against their targets
	$(BIN)/python -m benchmarks.suite $(ARGS)

bench-memory: $(INSTALLED) ## Measure a quantized model's memory, loading and loaded
	$(BIN)/python -m benchmarks.quantized_memory $(ARGS)

bench-resume: $(INSTALLED) ## Time a stream's pause when its worker is killed or frozen
	$(BIN)/python -m benchmarks.resume $(ARGS)

bench-speculation: $(INSTALLED) ## Time one user with and without drafts
	$(BIN)/python -m benchmarks.speculation $(ARGS)

incident-a: $(INSTALLED) ## Send 500 requests through NVFP4 DeepSeek at TP 4 with MTP
	INCIDENT_A_REQUESTS=500 $(BIN)/python -m pytest tests/speculation/test_incidents.py::test_incident_a

bench-load-tools: $(INSTALLED) ## Check disagg bench against AIPerf and the router's metrics
	$(BIN)/python -m benchmarks.load_tools $(ARGS)

soak: $(INSTALLED) ## Offer ten times the capacity for 20 minutes
	$(BIN)/python -m benchmarks.overload $(ARGS)

fuzz: $(INSTALLED) ## Run the fuzz and property tests twenty times as long as `make test`
	DISAGG_FUZZ_SCALE=20 $(BIN)/python -m pytest tests -k "fuzz or hypothesis" --timeout 3600 $(ARGS)

chaos: $(INSTALLED) ## Kill, freeze, drain and cut off real workers under 5,000 requests
	$(BIN)/python -m tests.chaos $(ARGS)

simulate: $(INSTALLED) ## Run 100,000 seeds of the simulator
	$(BIN)/python -m tests.simulation $(or $(ARGS),--seeds 0:100000 --jobs 2)

simulate-autoscaling: $(INSTALLED) ## Simulate days of traffic under the autoscaler, against fixed fleets
	$(BIN)/python -m tests.autoscaling $(ARGS)

gpu-check: ## Test and time the GPU path; needs only a GPU, torch and Triton, and no install
	@PYTHONPATH=api:worker:cli:router:operator$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m tests.gpu.check $(ARGS)

gpu-cost: $(INSTALLED) ## Count real steps' FLOPs, bytes, launches and waits; needs no GPU
	@$(BIN)/python -m benchmarks.gpu_cost $(ARGS)

gpu-compile: $(INSTALLED) ## Compile every Triton kernel at real sizes for H100 and B200; needs no GPU
	$(BIN)/python -m benchmarks.gpu_compile $(ARGS)

e2e: $(INSTALLED) ## Test on a real control plane, without Docker; LWS_CRD names that CRD's file
	$(BIN)/python -m pytest e2e/suite $(ARGS)

e2e-upgrade: $(INSTALLED) ## Upgrade a cluster under load from the commit in FROM to this checkout
	UPGRADE_FROM=$(FROM) $(BIN)/python -m pytest e2e/upgrade $(ARGS)

e2e-kind: $(INSTALLED) ## Run the same tests on kind, with the built images
	$(BIN)/python -m pytest e2e/suite --cluster=kind --timeout=3600 $(ARGS)

e2e-vm: $(INSTALLED) ## Run their core on a real kubelet in QEMU, with the built images; needs root
	$(BIN)/python -m e2e.vm.build
	E2E_TIMEOUT_S=1200 unshare --net $(BIN)/python -m pytest --cluster=vm --timeout=3600 $(or $(ARGS),e2e/vm)

e2e-recorded: $(INSTALLED) ## Compare the LeaderWorkerSet stand-in with the objects in LWS_RECORDED
	$(BIN)/python -m pytest e2e/recorded $(ARGS)

e2e-platforms: $(INSTALLED) ## Check the examples against other projects' CRDs, in PLATFORM_CRDS
	$(BIN)/python -m pytest e2e/platforms $(ARGS)

test-images: $(INSTALLED) ## Lint the Dockerfiles; ARGS='-m long' runs their steps without a daemon
	$(BIN)/python -m pytest e2e/images $(ARGS)

bench-operator: $(INSTALLED) ## Time 200 deployments and measure the operator's memory
	$(BIN)/python -m benchmarks.operator_scale $(ARGS)

release: $(INSTALLED) ## Build the wheel, source package, chart and install manifest into dist/
	$(BIN)/python -m scripts.release $(ARGS)

test-release: $(INSTALLED) ## Build a release, install it as users do, and serve from each install
	$(BIN)/python -m pytest e2e/release $(ARGS)

test-oldest: $(INSTALLED) ## Install the last commit with the oldest dependencies allowed, and serve
	$(BIN)/python -m pytest e2e/release -m long -k oldest $(ARGS)

record-interfaces: $(INSTALLED) ## Pin new fields, flags, routes and metrics
	$(BIN)/python -m tests.release.interfaces $(ARGS)

lock: $(UV) ## Pin new dependencies in constraints.txt; ARGS=--upgrade moves the others too
	$(UV) pip compile pyproject.toml --all-extras --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command 'make lock' --output-file constraints.txt $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt $(NATIVE)/build.py $(wildcard $(NATIVE)/src/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "disagg needs Python 3.11 or later; try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -c constraints.txt -e '.[worker,dev]'
	@touch $@

$(AGENTS)/installed: e2e/agents/requirements.txt | $(UV)
	$(PYTHON) -m venv --without-pip $(AGENTS)
	$(UV) pip install --quiet --compile-bytecode --python $(AGENTS)/bin/python -r $<
	@touch $@

# It sees .venv's packages behind its own, so that there is no second torch.
$(LM_EVAL)/installed: e2e/lm_eval/requirements.txt | $(INSTALLED)
	$(BIN)/python -m venv --without-pip $(LM_EVAL)
	realpath .venv/lib/python*/site-packages > $$(echo $(LM_EVAL)/lib/python*/site-packages)/shared.pth
	$(BIN)/pip --python $(LM_EVAL)/bin/python install -q --disable-pip-version-check -r $<
	@touch $@

$(PROTOC)/protoc-gen-mypy:
	$(PYTHON) -m venv .cache/protoc
	$(PROTOC)/pip install -q grpcio-tools==1.62.3 mypy-protobuf==3.6.0 setuptools

# Apart from .venv, and without the compilers and CUDA libraries that importing it does not need.
$(FLASHINFER)/installed: constraints.txt | $(INSTALLED)
	rm -rf $(FLASHINFER)
	$(BIN)/pip install -q --disable-pip-version-check --no-deps --no-compile -c constraints.txt \
		--target $(FLASHINFER) flashinfer-python apache-tvm-ffi tabulate
	@touch $@

$(QUANTIZERS)/%/installed: e2e/quantizers/%.txt e2e/quantizers/excludes.txt | $(INSTALLED) $(UV)
	rm -rf $(@D)
	$(UV) pip install --quiet --python $(BIN)/python --target $(@D) -r $< --excludes $(word 2,$^)
	@touch $@

$(UV):
	$(PYTHON) -m venv .cache/uv
	.cache/uv/bin/pip install -q uv
