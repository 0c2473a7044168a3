package services

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

func (f *fixture) patch(s service, text string) *v1.Service {
	f.Helper()
	patched, err := f.Client.CoreV1().Services(namespace).Patch(f.Ctx, s.name, types.MergePatchType, []byte(text), metav1.PatchOptions{})
	f.Must(err)
	return patched
}

// goesTo returns a check that a request from a host is answered by one backend.
func (f *fixture) goesTo(from *lab.Host, address string, backend *v1.Pod) func() error {
	return func() error {
		ctx, cancel := context.WithTimeout(f.Ctx, 5*time.Second)
		defer cancel()
		name, err := traffic.Ask(ctx, from.Dial, address)
		return errors.Join(err, labtest.Want(name == backend.Name, "%q answered at %s, want %s", name, address, backend.Name))
	}
}

// catchUp returns once the nodes have applied all that was written before.
func (f *fixture) catchUp(backend *v1.Pod) {
	f.Helper()
	marker := f.expose(backend)
	for _, node := range modeNodes() {
		f.eventually(node.Name+" to catch up", f.goesTo(cluster.Hub, marker.outside(node), backend))
	}
}

func TestANewcomerTakesNoAddressFromAServiceThatServesOnIt(t *testing.T) {
	f := begin(t)
	const ip = "192.0.2.15"
	backends := f.startBackends(stockNode, stockNode)
	// The newcomer is the older of the two, and its name sorts first.
	newcomer := f.create(service{name: "a-newcomer"}, nil)
	holder := f.expose(backends[0])
	claim := fmt.Sprintf(`{"spec": {"externalIPs": [%q]}}`, ip)
	everywhere := func(backend *v1.Pod) func() error {
		return func() (err error) {
			for _, node := range modeNodes() {
				err = errors.Join(err, f.goesTo(&node.Host, fmt.Sprint(ip, ":", servicePort), backend)())
			}
			return err
		}
	}
	f.patch(holder, claim)
	f.eventually("the external IP to be served", everywhere(backends[0]))

	f.patch(newcomer, claim)
	f.catchUp(backends[0])
	f.Must(everywhere(backends[0])())
	f.point(newcomer, backends[1])
	f.catchUp(backends[0])
	f.Must(everywhere(backends[0])())

	for _, node := range modeNodes() {
		f.Must(node.Restart(f.Ctx))
	}
	f.catchUp(backends[0])
	f.Must(everywhere(backends[0])())
	f.eventually("one event from all nodes and starts", func() error {
		events := f.Events("reason=AddressInUse,involvedObject.name=" + newcomer.name)
		return labtest.Want(len(events) == 1 && strings.Contains(events[0].Message, ip) && strings.Contains(events[0].Message, holder.name), "got %v", events)
	})

	f.point(holder)
	f.eventually("the address to pass on", everywhere(backends[1]))
	f.point(holder, backends[0])
	f.eventually("the address to come back", everywhere(backends[0]))

	// A node's own address, with the holder's node port.
	var ips []string
	for _, node := range modeNodes() {
		ips = append(ips, `"`+node.IP+`"`)
	}
	f.patch(newcomer, fmt.Sprintf(`{"spec": {"externalIPs": [%s], "ports": [{"name": "tcp", "port": %d}]}}`, strings.Join(ips, ","), holder.nodePort))
	f.catchUp(backends[0])
	for _, node := range modeNodes() {
		f.Must(f.goesTo(cluster.Hub, holder.outside(node), backends[0])())
	}
}
