package services

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/retry"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// listed returns what `keelson services -o json` says of a Service, as sorted lines.
func (f *fixture) listed(node *lab.Node, name string) []string {
	f.Helper()
	var rows []struct {
		Service, Address, Protocol, Mode string
		Backends                         []string
	}
	f.Must(json.Unmarshal([]byte(f.on(node, keelson, "services", "-o", "json")), &rows))
	var lines []string
	for _, r := range rows {
		if strings.HasPrefix(r.Service, namespace+"/"+name+":") {
			lines = append(lines, fmt.Sprintf("%s %s/%s %s %s", r.Service, r.Address, r.Protocol, r.Mode, strings.Join(r.Backends, ",")))
		}
	}
	slices.Sort(lines)
	return lines
}

func TestServicesCommandListsWhatTheKernelHas(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		backends := f.startBackends(node, node)
		s := f.expose(backends...)
		f.awaitServed(s, node, backends...)
		first, second := netip.MustParseAddr(backends[0].Status.PodIP), netip.MustParseAddr(backends[1].Status.PodIP)
		if second.Less(first) {
			first, second = second, first
		}
		lines := func(nodePortHost string) (lines []string) {
			for _, port := range []string{"tcp", "udp"} {
				for _, address := range []string{s.inside(), fmt.Sprint(nodePortHost, ":", s.nodePort)} {
					lines = append(lines, fmt.Sprintf("%s/%s:%s %s/%s %s %s:%d,%s:%d",
						namespace, s.name, port, address, strings.ToUpper(port), mode, first, podPort, second, podPort))
				}
			}
			return slices.Sorted(slices.Values(lines))
		}

		f.eventually("the Service in the JSON", func() error {
			got := f.listed(node, s.name)
			return labtest.Want(slices.Equal(got, lines("0.0.0.0")), "it has %q, want %q", got, lines("0.0.0.0"))
		})

		// With Keelson stopped, only the kernel can have the answer.
		f.restoreAfterFailure(node, mode)
		f.Must(node.Stop(f.Ctx))
		var table []string
		for line := range strings.Lines(f.on(node, keelson, "services")) {
			table = append(table, strings.Join(strings.Fields(line), " "))
		}
		for _, line := range append(lines("node(IPv4)"), "SERVICE ADDRESS MODE BACKENDS") {
			if !slices.Contains(table, line) {
				f.Errorf("the table lacks %q:\n%s", line, strings.Join(table, "\n"))
			}
		}
		f.restartIn(node, mode)

		f.Must(cluster.Client.CoreV1().Services(namespace).Delete(f.Ctx, s.name, metav1.DeleteOptions{}))
		f.eventually("the deleted Service to leave the list", func() error {
			got := f.listed(node, s.name)
			return labtest.Want(len(got) == 0, "it has %q", got)
		})
	})
}

func TestCleanupRemovesKeelsonsRulesAndNoOthers(t *testing.T) {
	const (
		add = `iptables -w -t nat -N FOREIGN; iptables -w -t nat -A FOREIGN -p tcp --dport 9 -j RETURN
			iptables -w -t nat -A PREROUTING -j FOREIGN; iptables -w -A FORWARD -s 192.0.2.1 -j DROP
			nft 'add table inet foreign; add chain inet foreign mine; add rule inet foreign mine tcp dport 9 accept'`
		show = `iptables -w -t nat -S FOREIGN; iptables -w -t nat -C PREROUTING -j FOREIGN
			iptables -w -C FORWARD -s 192.0.2.1 -j DROP; nft list table inet foreign`
		remove = `iptables -w -t nat -D PREROUTING -j FOREIGN; iptables -w -t nat -F FOREIGN; iptables -w -t nat -X FOREIGN
			iptables -w -D FORWARD -s 192.0.2.1 -j DROP; nft delete table inet foreign`
	)
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		f.restoreAfterFailure(node, mode)
		backends := f.startBackends(node)
		s := f.expose(backends...)
		f.awaitServed(s, node, backends...)
		f.on(node, "sh", "-ec", add)
		removeForeign := sync.OnceFunc(func() { f.on(node, "sh", "-ec", remove) })
		f.Cleanup(removeForeign)
		foreign := f.on(node, "sh", "-ec", show)
		// Now that FORWARD can drop, every mode has accept rules there.
		footprint := f.hasOnly(node, sets.New(footprintOf(mode)...).Insert(sharedChains).UnsortedList()...)
		f.eventually("the accept rules", footprint)
		f.Must(node.Stop(f.Ctx))
		f.Must(footprint())

		for range 2 { // the second finds nothing to do
			f.on(node, keelson, "cleanup")
			f.Must(f.hasOnly(node)())
			after := f.on(node, "sh", "-ec", show)
			f.Must(labtest.Want(after == foreign, "the foreign rules were\n%s\nand are now\n%s", foreign, after))
		}
		f.Must(labtest.Want(f.answers(s, node, backends...)() != nil, "the Service is still served"))

		removeForeign()
		f.restartIn(node, mode)
		f.awaitServed(s, node, backends...)
	})
}

func TestHealthPortFailsForANodeThatIsLeaving(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, _ string) {
		await := func(healthz int) {
			f.Helper()
			f.eventually("the health port", func() error {
				_, healthErr := fetch(cluster.Hub, healthURL(node, "/healthz"), healthz)
				body, liveErr := fetch(cluster.Hub, healthURL(node, "/livez"), http.StatusOK)
				return errors.Join(healthErr, liveErr, labtest.Want(strings.Contains(body, `"lastUpdated"`), "/livez says %q", body))
			})
		}
		taint := func(taints ...v1.Taint) {
			api := cluster.Client.CoreV1().Nodes()
			f.Must(retry.RetryOnConflict(retry.DefaultRetry, func() error {
				object, err := api.Get(f.Ctx, node.Name, metav1.GetOptions{})
				if err == nil {
					object.Spec.Taints = taints
					_, err = api.Update(f.Ctx, object, metav1.UpdateOptions{})
				}
				return err
			}))
		}
		await(http.StatusOK)
		f.Cleanup(func() {
			taint()
			await(http.StatusOK)
		})
		taint(v1.Taint{Key: "ToBeDeletedByClusterAutoscaler", Effect: v1.TaintEffectNoSchedule})
		await(http.StatusServiceUnavailable)
	})
}

func TestMetricsPortCountsChangesUnderKubeProxysNames(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		f.awaitMode(node, mode)
		scrape := func() string {
			metrics, err := fetch(&node.Host, "http://127.0.0.1:10249/metrics", http.StatusOK)
			f.Must(err)
			return metrics
		}
		before := scrape()
		f.expose()
		for _, name := range []string{
			`service_changes_total`, `endpoint_changes_total`,
			`duration_seconds_count\{ip_family="IPv4"\}`, `last_timestamp_seconds\{ip_family="IPv4"\}`,
		} {
			name = "kubeproxy_sync_proxy_rules_" + name
			f.eventually(name+" to grow", func() error {
				was, is := f.number(before, name), f.number(scrape(), name)
				return labtest.Want(is > was, "it was %d, and is %d", was, is)
			})
		}
		_, err := fetch(cluster.Hub, "http://"+node.IP+":10249/metrics", http.StatusOK)
		f.Must(labtest.Want(err != nil, "the metrics port answers beyond loopback"))
	})
}
