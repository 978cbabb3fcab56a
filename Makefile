# Every target sets up what it needs in .venv. It takes Python 3.11 or later and a C compiler.

PYTHON ?= python3
# For other versions: make test PYTHON=python3.12 TORCH=2.11.0 VENV=.venv-old
VENV := .venv
TORCH := $(shell sed -n 's/^torch==//p' requirements.txt)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# Python compiles the few modules that are imported, once, which is quicker than pip compiling all.
unexport PYTHONDONTWRITEBYTECODE

C_FILES := $(sort $(shell find csrc kernels tests/c -name '*.[ch]'))
CUDA_FILES := $(wildcard kernels/cuda/*.cu* tests/cuda/*.*)
CORE_FILES := $(filter-out tests/%,$(C_FILES))
C_FLAGS := -std=c11 -D_GNU_SOURCE -Icsrc -I. -ffp-contract=off -pthread -Wall -Wextra -Werror

.PHONY: fuzz demo test test-c test-threads test-arm lint bench build clean
.DELETE_ON_ERROR:

# On the CPU, so that four ranks start whatever GPUs the machine has.
demo: build
	$(BIN)/megapar train --accelerator cpu --devices 4 --tp 2 --pp 2 --out runs/demo $(ARGS)

test: build $(VENV)/test.stamp
	$(BIN)/python -m pytest -q $(ARGS)

bench: build $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf build dist megapar/_core/*.so $(VENV)/build.stamp

# The environment. A stamp marks a step as done, until one of its inputs changes.

build: $(VENV)/build.stamp

PINS = $(shell grep '^[a-z]' requirements.txt)

# torch goes first and alone, so that nothing else chooses its version. An older one may need an
# older setuptools than is pinned, and pip then keeps what torch has brought.
$(VENV)/run.stamp: requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH)
	$(PIP) $(if $(filter torch==$(TORCH),$(PINS)),$(PINS),$(filter-out torch==% setuptools==%,$(PINS)))
	@touch $@

$(VENV)/test.stamp: requirements-test.txt $(VENV)/run.stamp
	$(PIP) -r $<
	@touch $@

$(VENV)/lint.stamp $(VENV)/bench.stamp: $(VENV)/%.stamp: requirements-%.txt $(VENV)/test.stamp
	$(PIP) -r $<
	@touch $@

$(VENV)/build.stamp: setup.py pyproject.toml $(CORE_FILES) $(CUDA_FILES) $(VENV)/run.stamp
	$(PIP) --no-build-isolation --no-deps --editable .
	@touch $@

# The C tests. tests/c/test_<subject>[_more].c is linked with that subject, in a folder of build/
# for each way to compile it.

C_TESTS := $(patsubst tests/c/%.c,%,$(wildcard tests/c/test_*.c))
C_HEADERS := $(filter %.h,$(C_FILES))
subject = $(word 2,$(subst _, ,$(1)))
NEEDS_plan := csrc/schedule/% csrc/shard/% csrc/topology/%
sources = $(filter %.c,$(filter csrc/base/% csrc/$(1)/% $(1)/% $(NEEDS_$(1)),$(CORE_FILES)))
objects = $(patsubst %.c,build/$(1)/%.o,tests/c/$(2).c $(call sources,$(call subject,$(2))))
run_each = @set -e; for test in $^; do echo $$test; $(1) $$test; done

DEBUG := -O1 -g -fno-omit-frame-pointer
SANITIZE := $(DEBUG) -fsanitize=address,undefined -fno-sanitize-recover=all
COMPILE_c = $(CC) $(SANITIZE)
COMPILE_threads = $(CC) $(DEBUG) -fsanitize=thread
# As in setup.py, since the layers' kernels are vectorised by the compiler.
COMPILE_arm = aarch64-linux-gnu-gcc -O3 -fno-math-errno -fno-trapping-math

# Under AddressSanitizer and UndefinedBehaviorSanitizer.
test-c: $(C_TESTS:%=build/c/%)
	$(call run_each)

# The collectives' stress run, under ThreadSanitizer.
STRESS_ROUNDS ?= 40
STRESS_SEED ?= 1

test-threads: build/threads/test_comm_stress
	TSAN_OPTIONS=halt_on_error=1 $< $(STRESS_ROUNDS) $(STRESS_SEED)

# For aarch64, emulated. It takes Debian's gcc-aarch64-linux-gnu and qemu-user.
test-arm: $(C_TESTS:%=build/arm/%)
	$(call run_each,qemu-aarch64 -L /usr/aarch64-linux-gnu)

# One fails each allocation in turn, and one gives all its ranks the same mapping.
build/%/test_schedule_faults: LINK_FLAGS := -Wl,--wrap=calloc
build/%/test_comm_stress: LINK_FLAGS := -Wl,--wrap=mmap,--wrap=munmap

define c_rules
build/$(1)/%.o: %.c $(C_HEADERS)
	@mkdir -p $$(@D)
	$$(COMPILE_$(1)) $$(C_FLAGS) -c $$< -o $$@

$(C_TESTS:%=build/$(1)/%): build/$(1)/%: $$$$(call objects,$(1),$$$$*)
	$$(COMPILE_$(1)) -pthread $$(LINK_FLAGS) $$^ -lm -o $$@
endef

.SECONDEXPANSION:
$(foreach way,c threads arm,$(eval $(call c_rules,$(way))))

# The fuzzers, which take clang. tests/c/fuzz_<subject>[_more].c is linked like a test, and starts
# from tests/c/corpus/<its name>/. An input that breaks it is left in build/fuzz/.

CLANG ?= clang
FUZZ_SECONDS ?= 600

fuzz: $(patsubst tests/c/%.c,build/fuzz/%.log,$(wildcard tests/c/fuzz_*.c))

build/fuzz/%.log: tests/c/%.c $(CORE_FILES) FORCE
	@mkdir -p build/fuzz/$*.corpus
	$(CLANG) $(C_FLAGS) $(SANITIZE) -fsanitize=fuzzer $< $(call sources,$(call subject,$*)) -lm \
		-o build/fuzz/$*
	build/fuzz/$* -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=build/fuzz/$*. \
		build/fuzz/$*.corpus $(wildcard tests/c/corpus/$*) 2>$@ || { tail -n 60 $@; false; }
	@tail -n 2 $@

FORCE:

# The linters.

INCLUDES = import numpy, sysconfig; print(sysconfig.get_path("include"), numpy.get_include())
BINDING_FLAGS = $(addprefix -isystem ,$(shell $(BIN)/python -c '$(INCLUDES)')) \
	-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION

lint: $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(CUDA_FILES)
	$(CC) -fsyntax-only $(C_FLAGS) $(BINDING_FLAGS) $(filter %.c,$(C_FILES))
	echo $(filter %.c,$(C_FILES)) | xargs -P $(shell nproc) -n 1 \
		sh -c '$(BIN)/clang-tidy --quiet $$0 -- $(C_FLAGS) $(BINDING_FLAGS)'
