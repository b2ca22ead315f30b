# Every target installs its dependencies. `make test` and `make demo` list them before installing.
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.NOTPARALLEL:
.PHONY: test lint unit e2e soak stores deployments faults upgrade fuzz packages arm64 demo matrix bench generate clean tools images iceberg kafka

IN_SANDBOX := source tests/sandbox/env.sh &&
MVN := mvn --quiet --batch-mode --file hook/pom.xml
IMAGES := tests/sandbox/images
WITH_CLUSTER := cd tests && exec sandbox/cluster with
# `flink` and `spark` are the versions that CI tests. ENGINES lists the other versions, for `make matrix`.
flink := 2.3.0
spark := 4.3.0
ENGINES := flink:1.20.5 flink:2.0.2 flink:2.1.3 flink:2.2.1 flink:2.4.0 spark:3.5.10 spark:4.0.5 spark:4.1.4
ENGINE := flink
# The Git revision of the last release, which `make upgrade` starts from.
RELEASE := 4d65940

test: lint unit e2e

tools:
	@tests/sandbox/install

lint: tools
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	$(MVN) -Dmaven.test.skip=true package
	home=$$($(IMAGES) flink-home $(flink)) && javac -Xlint:all -Werror -proc:none -d target/jobs \
	  -cp "$$home/lib/flink-dist-$(flink).jar:$$home/lib/flink-table-api-java-uber-$(flink).jar" \
	  tests/jobs/flink/*.java tests/{bench/*,probes/Flink*}.java
	git grep -lE '^(#!.*bash|# shellcheck shell)' | xargs shellcheck
	$(IN_SANDBOX) helm lint --strict charts/statestore
	$(IN_SANDBOX) cd tests && ruff check && ruff format --check && mypy harness bench *.py sandbox
	$(IN_SANDBOX) python tests/check_imports.py

unit: tools
	cargo test --locked
	$(MVN) test
	$(IN_SANDBOX) promtool test rules tests/alerts.yaml

images: tools
	$(IMAGES) statestore dev
	$(IMAGES) flink $(flink)
	$(IMAGES) spark $(spark)

iceberg: tools
	tests/sandbox/iceberg >/dev/null

kafka: images
	tests/sandbox/kafka install
	$(IMAGES) flink-sql $(flink)

# ONLY=<expression> selects tests by name, as pytest's -k does.
e2e: images
	$(WITH_CLUSTER) pytest -m 'not (soak or matrix or stores or deployments or faults or upgrade)' -k '$(ONLY)'

soak: iceberg kafka
soak faults: images
	$(WITH_CLUSTER) pytest -m $@ -k '$(ONLY)'

deployments: images
	$(IMAGES) flink 1.20.5
	$(IMAGES) kubeflow-operator
	$(WITH_CLUSTER) pytest -m $@ -k '$(ONLY)'

upgrade: images
	$(IMAGES) released $(RELEASE)
	$(WITH_CLUSTER) pytest -m $@ -k '$(ONLY)'

fuzz:
	FUZZ_CASES=200000 FUZZ_SEED=$${SEED:-$$(date +%s)000000} cargo test --locked --test fuzz

packages:
	tests/packages

arm64: tools
	tests/arm64

stores: tools
	tests/sandbox/stores install
	$(IMAGES) statestore dev
	$(WITH_CLUSTER) pytest e2e/test_stores.py -k '$(ONLY)'

# ENGINES="spark:4.1.4 flink:2.2.1" selects the versions.
matrix: tools
	$(IMAGES) statestore dev
	for image in $(ENGINES); do $(IMAGES) "$${image%:*}" "$${image#*:}"; done
	$(WITH_CLUSTER) env 'ENGINES=$(ENGINES)' pytest --verbose -m matrix

# ENGINE=spark runs the demo with Spark instead of Flink.
demo: tools
	@[[ $(ENGINE) =~ ^(flink|spark)$$ ]] || { echo 'ENGINE must be flink or spark' >&2 && exit 2; }
	@$(IMAGES) statestore dev
	@$(IMAGES) $(ENGINE) $($(ENGINE))
	@$(WITH_CLUSTER) python demo.py $(ENGINE)

# ONLY=<name> runs one benchmark.
bench: tools
	$(IMAGES) statestore release
	$(MVN) -Dmaven.test.skip=true package
	[[ '$(ONLY)' =~ spark|transfer|snapshot|scale ]] || $(IMAGES) flink $(flink)
	[[ '$(ONLY)' =~ flink|takeover|transfer|scale ]] || $(IMAGES) spark $(spark)
	$(WITH_CLUSTER) python -m bench $(ONLY)

# Rewrites crds/, the chart's copy of them, and docs/api.md.
generate:
	REGENERATE=1 cargo test --locked --test generated

clean:
	tests/sandbox/cluster down
	$(IN_SANDBOX) rm -rf "$$SANDBOX" target hook/target
