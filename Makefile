# Each target installs what it needs first. Build output goes to the cache that scripts/env.sh names.

SHELL := /bin/bash
CARGO := . scripts/env.sh && cargo

.PHONY: build demo test bench lint

# The varve executable, optimized.
build:
	@scripts/setup
	$(CARGO) build --release --locked -p varve
	@. scripts/env.sh && echo "built $$CARGO_TARGET_DIR/release/varve"

# A four-node cluster on files, checked over NVMe/TCP, with a volume ready to attach.
demo: build
	@scripts/demo

# Every test, the kernel lab included.
test:
	@scripts/setup lab
	$(CARGO) test --workspace --locked

# Speed, and the figures for the budgets. BENCH="pauses repair" picks parts, and BENCH=--help lists the options.
bench:
	@scripts/setup
	$(CARGO) bench --locked -p varve --bench budgets -- $(BENCH)

# rustfmt, clippy and shellcheck.
lint:
	@scripts/setup lint
	scripts/lint
