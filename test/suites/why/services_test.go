package why

import (
	"fmt"
	"strings"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const server = "containers: [{name: app, image: IMAGE, command: [httpd, -f, -p, '8080'], readinessProbe: {tcpSocket: {port: %d}}}]"

func (f *fixture) service(spec string) {
	f.Helper()
	f.apply("{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {" + spec + "}}")
}

func TestServices(t *testing.T) {
	t.Parallel()
	const ports = "ports: [{port: 80, targetPort: 8080}], "
	for name, c := range map[string]struct {
		spec      string
		probePort int
		askedOn   *lab.Node
		phrases   []string
	}{
		"whole":             {ports + "selector: {app: web}", 8080, node1, []string{"is Serving; nothing is in its way"}},
		"mistyped selector": {ports + "selector: {app: wbe}", 8080, node1, []string{"app=wbe matches no pod", "web has app=web"}},
		"unready":           {ports + "selector: {app: web}", 81, node1, []string{"no endpoint is ready", "web (10.244.1."}},
		"local policy":      {ports + "selector: {app: web}, internalTrafficPolicy: Local", 8080, node2, []string{"internalTrafficPolicy is Local"}},
		"wrong target port": {"ports: [{port: 80, targetPort: 9090}], selector: {app: web}", 8080, node1, []string{"nothing listens", "port 9090"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallel(t)
			f.service(c.spec)
			f.pod(node1, fmt.Sprintf(server, c.probePort))
			f.says(c.askedOn, "service/web", c.phrases...)
		})
	}
}

func TestAKernelThatDiffersFromTheModel(t *testing.T) {
	f := serial(t)
	f.service("ports: [{port: 80, targetPort: 8080}], selector: {app: web}")
	f.pod(node1, fmt.Sprintf(server, 8080))
	ip := f.Await("web", "is Ready", labtest.IsReady).Status.PodIP
	f.says(node1, "service/web", "Serving")

	// The proxy puts the rule right within seconds, so each try edits it afresh.
	tamper := fmt.Sprintf("iptables-save -t nat | sed 's/%s:8080/10.244.1.250:8080/' | iptables-restore", ip)
	f.Eventually("`why` to see the edited rule", func() error {
		text, err := node1.Run(f.Ctx, "sh", "-c", fmt.Sprintf("%s && %s why -n %s service/web | head -n 2", tamper, keelson, f.NS))
		return labtest.Want(strings.Contains(text, "rules differ") && strings.Contains(text, "10.244.1.250:8080"), "got %q, %v", text, err)
	})
}
