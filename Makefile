# Each target installs what it needs first. Build output goes to the cache that scripts/env.sh names.

SHELL := /bin/bash
CARGO := . scripts/env.sh && cargo

.PHONY: build package demo test e2e zfs soak golden manifests sim sabotage bench fuzz lint

# The varve executable, optimized.
build:
	@scripts/setup
	$(CARGO) build --release --locked --workspace --bin varve
	@. scripts/env.sh && echo "built $$CARGO_TARGET_DIR/release/varve"

# A .deb and a tarball of it.
package: build
	@scripts/setup package
	@scripts/package

# A four-node cluster on files, checked over NVMe/TCP, with a volume ready to attach.
demo: build
	@scripts/demo

# Every test, the kernel and Kubernetes labs included.
test:
	@scripts/setup lab
	$(CARGO) test --workspace --locked

# A claim and its pods on real kubelets, and csi-sanity. VARVE_CSI_TOOLS names the folder with the upstream programs.
e2e:
	@scripts/setup lab
	$(CARGO) test --workspace --locked --test end-to-end -- --ignored --nocapture --test-threads 1 upstream

# Real ZFS in the kernel lab. The first run builds its modules, which takes about ten minutes.
zfs:
	@scripts/setup lab zfs
	$(CARGO) test --workspace --locked --test end-to-end -- --ignored --nocapture pillar::zfs

# An hour of verified I/O through random faults. SOAK_MINUTES and SOAK_SEED choose otherwise.
soak:
	@scripts/setup
	$(CARGO) test --workspace --locked --test end-to-end -- --ignored --nocapture soak::

# Records what this version stores and offers, for all later ones to be tested against.
golden:
	@scripts/setup lab
	$(CARGO) test --workspace --locked --test end-to-end -- --ignored golden::

# Writes crds/manifests from the types in crds/src.
manifests:
	@scripts/setup
	export VARVE_WRITE_MANIFESTS=1 && $(CARGO) test --workspace --locked --lib the_manifests_are_current

# The simulator: 10,000 seeds, or SEEDS=FIRST..END, or SEED=N with its log.
sim:
	@scripts/setup
	$(CARGO) build --release --locked --workspace --bin varve-simulator
	. scripts/env.sh && "$$CARGO_TARGET_DIR/release/varve-simulator" $(or $(SEED),$(SEEDS),0..10000)

# Takes safeguards out of a copy of the code, one at a time, and sees the simulator notice.
sabotage:
	@scripts/setup
	@scripts/sabotage

# Speed, and the figures for the budgets. BENCH="pauses repair" picks parts, and BENCH=--help lists the options.
bench:
	@scripts/setup lab $(if $(filter peers,$(or $(BENCH),peers)),peers)
	$(CARGO) bench --locked --workspace --bench budgets -- $(BENCH)

# Three minutes for each fuzz target. FUZZ_SECONDS and FUZZ_TARGETS choose otherwise.
fuzz:
	@scripts/setup
	scripts/fuzz $(or $(FUZZ_SECONDS),180) $(FUZZ_TARGETS)

# rustfmt, clippy and shellcheck.
lint:
	@scripts/setup lint
	scripts/lint
