package stats

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestSeriesHaveCRIOsNames(t *testing.T) {
	w := newFixture(t, layouts()[2])
	w.options.Node = func() *v1.Node {
		return &v1.Node{Status: v1.NodeStatus{NodeInfo: v1.NodeSystemInfo{ContainerRuntimeVersion: "cri-o://1.34.0"}}}
	}
	sandbox := w.pod + "/crio-s1"
	w.write("sys/fs/cgroup"+sandbox, map[string]string{"cpu.stat": "usage_usec 0\n", "memory.current": "0\n", "memory.stat": "anon 0\n", "cgroup.procs": ""})
	w.sandboxDetails = "{}"
	wantIn(t, w.scrape(w.WriteCAdvisor),
		`container_memory_rss{container="app",id="`+w.within+`",image="web:1",name="k8s_app_web_shop_u1_0",namespace="shop",pod="web"} 5000 `,
		`container_network_receive_bytes_total{container="POD",id="`+sandbox+`",image="",name="k8s_POD_web_shop_u1_2",namespace="shop",pod="web",interface="eth0"} 1000 `)
}

func TestTheNetworkIsFoundIfAPodsFirstProcessIsOutsideIt(t *testing.T) {
	for sandbox, container := range map[string]string{`{"pid": 43}`: "{}", "{}": `{"pid": 43}`} {
		w := newFixture(t, layouts()[0])
		w.write("proc", map[string]string{"42/net/dev": "  lo: 9 9 0 0 0 0 0 0 9 9 0 0 0 0 0 0\n", "43/net/dev": "eth0: 77 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n"})
		w.sandboxDetails, w.info = sandbox, container
		wantIn(t, w.scrape(w.WriteCAdvisor), `pod="web",interface="eth0"} 77 `)
		w.run()
		summary, err := w.Summary(t.Context(), false)
		must(t, err)
		if network := summary.Pods[0].Network; network == nil || *network.RxBytes != 77 {
			t.Errorf("with the sandbox %s, the summary has %+v", sandbox, network)
		}
	}
}
