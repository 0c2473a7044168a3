version: "2"
linters:
  default: standard
  enable: [depguard]
  settings:
    # The rules under "Imports" in docs/architecture.md. A lax list allows what it does not
    # deny, and of an allowed and a denied prefix the longer wins.
    depguard:
      rules:
        product:
          list-mode: lax
          files: ["!${base-path}/test/**"]
          deny:
            - {pkg: k8s.io/kubernetes, desc: the product shares no code with the kubelet or kube-proxy}
            - {pkg: k8s.io/client-go/kubernetes, desc: the clientset links every API group; use internal/kube}
            - {pkg: k8s.io/client-go/informers, desc: informers link every API group; use internal/kube}
            - {pkg: text/template, desc: templates make the linker keep every method}
            - {pkg: html/template, desc: templates make the linker keep every method}
        commands:
          list-mode: lax
          files: ["${base-path}/cmd/keelson/*/**"]
          allow: [keelson/cmd/keelson/internal/]
          deny: [{pkg: keelson/cmd/, desc: no command imports another}]
        agent:
          list-mode: lax
          files: ["${base-path}/agent/**", "!$test"]
          allow: [keelson/network/proxy/service$]
          deny:
            - {pkg: keelson/cmd/, desc: only cmd imports a command}
            - {pkg: keelson/agent$, desc: a part does not import what builds it}
            - {pkg: keelson/network/proxy, desc: the kubelet half reaches the proxy through agent.Proxy}
        cri:
          list-mode: lax
          files: ["${base-path}/cri/**"]
          allow: [keelson/cri, keelson/internal/]
          deny: &only-internal [{pkg: keelson, desc: this folder imports only itself and internal}]
        volumes:
          list-mode: lax
          files: ["${base-path}/volumes/**"]
          allow: [keelson/volumes, keelson/internal/]
          deny: *only-internal
        systemd:
          list-mode: lax
          files: ["${base-path}/systemd/**"]
          allow: [keelson/systemd, keelson/internal/]
          deny: *only-internal
        proxy:
          list-mode: lax
          files: ["${base-path}/network/proxy/**"]
          allow: [keelson/network/proxy, keelson/internal/]
          deny: *only-internal
        pod-network:
          list-mode: lax
          files: ["${base-path}/network/pod/**", "!$test"]
          allow: [keelson/network/pod/, keelson/internal/]
          deny: *only-internal
        leaves:
          list-mode: lax
          files: ["${base-path}/internal/**", "${base-path}/probes/**", "${base-path}/eviction/**"]
          allow: [keelson/internal/]
          deny: *only-internal
        back-ends:
          list-mode: lax
          files: ["${base-path}/network/proxy/{iptables,nftables,ipvs,ebpf}/**", "!$test"]
          deny: [{pkg: k8s.io/api/, desc: Kubernetes types stop at network/proxy/service}]
        actions:
          list-mode: lax
          files: ["${base-path}/agent/pod/*/**"]
          deny: [{pkg: keelson/agent/pod$, desc: the parts of agent/pod know nothing of the worker}]
        pure:
          list-mode: lax
          files:
            - "${base-path}/{agent/pod/plan,agent/pod/status,agent/admission,network/pod/policy/compiler}/*.go"
            - "!$test"
          deny:
            - {pkg: context, desc: a pure package calls nothing that waits}
            - {pkg: os, desc: a pure package does no I/O}
            - {pkg: io, desc: a pure package does no I/O}
            - {pkg: log, desc: a pure package does no I/O}
            - {pkg: net$, desc: a pure package does no I/O}
            - {pkg: net/http, desc: a pure package does no I/O}
            - {pkg: syscall, desc: a pure package does no I/O}
            - {pkg: golang.org/x/sys, desc: a pure package does no I/O}
            - {pkg: k8s.io/client-go, desc: a pure package does no I/O}
            - {pkg: keelson/internal/kube, desc: a pure package does no I/O}
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
run:
  allow-serial-runners: true
