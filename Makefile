# docs/testing.md describes these targets. All but build, lint and unit need root.

GOLANGCI_VERSION := 2.12.2
LAB_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/keelson-lab
GOLANGCI_DIR := $(LAB_CACHE)/golangci-lint-$(GOLANGCI_VERSION)
GOLANGCI := $(GOLANGCI_DIR)/bin/golangci-lint

AGENT ?= keelson
JOBS ?= 12
SUITE ?= conformance

# Patterns reach the recipe through the environment, unexpanded, so that quotes and $ survive.
override FOCUS := $(value FOCUS)
override SKIP := $(value SKIP)
export FOCUS SKIP
# The lab reads it, in every target.
export RUNTIME
export CGO_ENABLED := 0

NEEDS_AGENT := $(if $(filter stock,$(AGENT)),,build)
suites = $(addprefix ./suites/,$(1))

.PHONY: build lab setup run stop lint unit cluster quick test test-long test-vm test-vm-node test-vm-netpolicy test-vm-selinux test-kubeadm test-old-iptables test-releases test-distributions test-runtime test-runtimes
.PHONY: simulate fuzz chaos conformance node-conformance kind-conformance dist bench bench-pods bench-scale bench-eviction bench-services bench-limits bench-rollout bench-netpolicy
.NOTPARALLEL:

# gRPC's debug pages use templates, with which the linker must keep every method of every type: a fifth of the program.
TAGS := grpcnotrace

build:
	go build -tags=$(TAGS) -o bin/keelson ./cmd/keelson

lab:
	go -C test build -o ../bin/lab ./harness/cmd/lab

setup: lab
	bin/lab setup

run: lab $(NEEDS_AGENT)
	bin/lab demo $(AGENT)

stop: lab
	bin/lab down

lint: $(GOLANGCI)
	go build ./...
	go vet ./...
	$(GOLANGCI) run ./...
	go -C test build ./...
	go -C test vet ./...
	cd test && $(GOLANGCI) run ./...

# The linter cannot read a Go release newer than the one that built it.
$(GOLANGCI):
	@echo "Installing golangci-lint $(GOLANGCI_VERSION)"
	@command -v micromamba >/dev/null \
		&& micromamba create -y -q -p $(GOLANGCI_DIR) --override-channels -c conda-forge --no-deps golangci-lint=$(GOLANGCI_VERSION) \
		&& $@ version | grep -qF "built with $$(go env GOVERSION | cut -d. -f1,2)" \
		|| { rm -f $@; GOBIN=$(GOLANGCI_DIR)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_VERSION); }

unit:
	CGO_ENABLED=1 go test -race ./...

cluster: setup build
	go -C test test -count=1 -timeout=25m ./harness/lab/... ./harness/criproxy ./bench/... $(call suites,conformance chaos)
	go -C test test -count=1 -timeout=25m -p=1 $(call suites,cluster differential services upgrade)
	go -C test test -count=1 -timeout=25m -p=3 -short ./harness/csi/... $(call suites,storage why pressure devices policies usage credentials cni netpolicy hosts guards/...)

quick: lab $(NEEDS_AGENT)
	bin/lab conformance -suite=quick -agent=$(AGENT) -jobs=10

test: setup lint unit cluster quick

node-conformance: override SUITE := node
conformance node-conformance: lab $(NEEDS_AGENT)
	bin/lab $(if $(GATES),-gates=$(GATES)) conformance -suite=$(SUITE) -agent=$(AGENT) -jobs=$(JOBS) -focus="$$FOCUS" -skip="$$SKIP" \
		$(if $(MODE),-mode=$(MODE)) $(if $(ON),-on=$(ON)) $(if $(RERUN),-rerun=$(RERUN)) $(if $(KNOWN),-known)

# What takes minutes of waiting, or a long build of someone else's program.
test-long: setup build test-old-iptables
	go -C test test -count=1 -timeout=40m -p=2 $(call suites,outages takeover storage usage why netpolicy addons) ./harness/csi/...

# The releases after the oldest, which conda-forge lacks: each is built from its modules.
LATER := 1.35.4 1.36.3 1.37.2
test-releases: setup build
	for version in $(LATER); do \
		KUBERNETES_VERSION=$$version go -C test test -count=1 -timeout=60m ./suites/takeover -run TestABusyNode || exit 1; done
	go -C test test -count=1 -timeout=30m ./suites/upgrade -run TestBusyNodesFollow -every-release
	KUBERNETES_VERSION=$(lastword $(LATER)) go -C test test -count=1 -timeout=40m -p=1 $(call suites,cluster differential policies devices kubeadm)
	KUBERNETES_VERSION=$(lastword $(filter-out $(lastword $(LATER)),$(LATER))) \
		go -C test test -count=1 -timeout=25m ./suites/kubeadm -run TestInitJoin -upgrade-to=$(lastword $(LATER))

test-distributions: setup build
	go -C test test -count=1 -timeout=30m ./suites/distributions

test-runtimes:
	for runtime in containerd containerd-1.7 cri-o; do $(MAKE) test-runtime RUNTIME=$$runtime || exit 1; done

test-runtime: setup build
	go -C test test -count=1 -timeout=40m -p=1 $(call suites,runtimes differential why usage takeover)
	go -C test test -count=1 -timeout=20m ./suites/pressure -run Image
	bin/lab conformance -jobs=$(JOBS) -focus='\[NodeConformance\]'

test-old-iptables:
	go -C test test -count=1 -timeout=20m ./suites/oldiptables

HISTORIES ?= 100000
simulate:
	go test -count=1 -timeout=0 -v -run '^TestSimulation$$' ./agent/pod -histories $(HISTORIES)
	go -C test run ./suites/planted

# A count, since Go's fuzzer can take the end of a time limit for a failure.
FUZZTIME ?= 20000x
fuzz:
	grep -rHo --include='*_test.go' '^func Fuzz[A-Za-z]*' . | while IFS=': ' read -r file _ name; do \
		go test -run='^$$' -fuzz="^$$name\$$" -fuzztime=$(FUZZTIME) "$${file%/*}" || exit 1; done

chaos: setup build
	go -C test run ./suites/chaos $(if $(DURATION),-duration=$(DURATION)) $(if $(SEED),-seed=$(SEED))

test-vm-node: setup build
	go -C test test -count=1 -v -timeout=90m ./suites/vm/node

test-vm-netpolicy: setup build
	go -C test test -count=1 -v -timeout=90m ./suites/vm/netpolicy

test-vm-selinux: setup build
	go -C test test -count=1 -v -timeout=90m ./suites/vm/selinux

test-vm:
	go -C test run ./harness/vm -C .. ./network/proxy/ipvs ./network/proxy/nftables ./network/proxy/ebpf ./network/proxy/iptables ./network/proxy/conntrack

# ARCHS=amd64 narrows it.
dist:
	packaging/dist.sh $(or $(ARCHS),amd64 arm64)

kind-conformance: build
	test/kind/conformance.sh

test-kubeadm: setup build
	go -C test test -count=1 -timeout=25m -p=1 $(call suites,dist kubeadm)
	go -C test test -count=1 -timeout=2h -v ./suites/vm/kubeadm

# One that misses a target fails, and the others still run.
bench:
	$(MAKE) --keep-going bench-limits bench-rollout bench-netpolicy bench-services bench-eviction bench-scale bench-pods

bench-pods: setup build
	go -C test run ./bench -chart=../docs/performance.svg

bench-scale: setup build
	go -C test run ./bench/scale -idle

bench-eviction: setup build
	go -C test run ./bench/eviction

bench-services: setup build
	go -C test run ./bench/services

bench-rollout: setup build
	go -C test run ./bench/rollout

bench-netpolicy: setup build
	go -C test run ./bench/netpolicy

bench-limits: setup build
	go -C test run ./bench/limits
