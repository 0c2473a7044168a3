package why

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestADropOnThePathFromAPod(t *testing.T) {
	f := serial(t)
	f.StopAgent(node2, syscall.SIGTERM)
	f.Must(node2.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, ProxyConfig: "mode: ebpf"}))
	f.service("ports: [{port: 80, targetPort: 8080}], selector: {app: web}")
	f.pod(node2, fmt.Sprintf(server, 8080))
	f.Await("web", "is Ready", labtest.IsReady)
	f.says(node2, "service/web", "as far as was tried", "the path from a pod")

	f.namedPod("client", node2, "containers: [{APP}]")
	f.says(node2, "service/web", "nothing is in its way")
	f.On(node2, "iptables -w -P FORWARD DROP")
	f.Cleanup(func() { f.On(node2, "iptables -w -P FORWARD ACCEPT") })
	f.says(node2, "service/web", "is Broken", "from pod "+f.NS+"/client", "iptables -P FORWARD DROP")

	f.On(node2, "iptables -w -P FORWARD ACCEPT; nft 'add table inet firewall; add chain inet firewall through { type filter hook forward priority 0; policy drop; }'")
	f.Cleanup(func() { f.On(node2, "nft delete table inet firewall") })
	f.says(node2, "service/web", "is Broken", "chain through of nftables table firewall")
}

func TestWhatWasNotTriedGetsNoAllClear(t *testing.T) {
	f := parallel(t)
	f.service("type: NodePort, ports: [{name: a, port: 80, targetPort: 8080}, {name: b, port: 53, protocol: UDP}], selector: {app: web}")
	f.apply("{apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None, selector: {app: web}}}")
	f.pod(node1, fmt.Sprintf(server, 8080))
	f.says(node1, "service/web", "as far as was tried", "port 53/UDP", "from outside to NodePort")

	text, err := node1.Run(f.Ctx, keelson, "why", "-n", f.NS, "service/headless")
	f.Must(labtest.Want(err != nil && strings.Contains(text+err.Error(), "DNS, which was not tried"), "got %q, %v", text, err))
}
