package services

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestHealthPortsOutlastARestartWithoutTheAPIServer(t *testing.T) {
	f := begin(t)
	s := f.expose(f.startBackends(modeNodes()...)...)
	port := f.patch(s, `{"spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}}`).Spec.HealthCheckNodePort
	healthy := func(node *lab.Node) func() error {
		return func() error {
			_, err := fetch(cluster.Hub, healthURL(node, "/healthz"), http.StatusOK)
			body, failure := fetch(cluster.Hub, fmt.Sprint("http://", node.IP, ":", port), http.StatusOK)
			return errors.Join(err, failure, labtest.Want(strings.Contains(body, `"localEndpoints": 1`), "the Service's port says %q", body))
		}
	}
	for _, node := range modeNodes() {
		f.eventually(node.Name+" to pass both checks", healthy(node))
	}
	f.catchUp(f.startBackends(stockNode)[0])

	f.Must(cluster.StopAPIServer(f.Ctx))
	f.T.Cleanup(func() {
		f.Must(cluster.StartAPIServer(f.Ctx))
		for i, node := range modeNodes() {
			f.awaitMode(node, modes()[i])
		}
	})
	for _, node := range modeNodes() {
		f.Must(node.Kill(f.Ctx))
		f.Must(node.Start(f.Ctx, node.Agent()))
	}
	for _, node := range modeNodes() {
		f.eventually(node.Name+" to answer as before", healthy(node))
		f.Must(node.Kill(f.Ctx))
		f.on(node, "nft", "flush", "ruleset")
		f.on(node, "sh", "-c", "iptables -w -t nat -F") // if it is the legacy variant
		f.Must(node.Start(f.Ctx, node.Agent()))
	}
	for _, node := range modeNodes() {
		var body string
		f.eventually(node.Name+" to answer", func() (err error) {
			body, err = fetch(cluster.Hub, healthURL(node, "/healthz"), http.StatusServiceUnavailable)
			if body != "" {
				f.Must(err)
			}
			return err
		})
	}
}
