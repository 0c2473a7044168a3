package podspec

import (
	"slices"
	"testing"
)

func TestKubeProxyIsFoundBehindItsWrappers(t *testing.T) {
	for _, line := range [][]string{
		{"/usr/local/bin/kube-proxy", "--v=2"},
		{"/go-runner", "--log-file=/var/log/kube-proxy.log", "--also-stdout", "/usr/local/bin/kube-proxy", "--v=2"},
		{"/go-runner", "-log-file", "/var/log/kube-proxy", "kube-proxy", "--v=2"},
		{"/bin/sh", "-c", "exec kube-proxy --v=$LEVEL 1>>/var/log/kube-proxy.log 2>&1"},
		{"bash", "-e", "-xc", "kube-proxy --cleanup\nGOGC=50 exec env A=b /go-runner kube-proxy --v=2"},
	} {
		if args, ok := KubeProxyArgs(line, map[string]string{"LEVEL": "2"}); !ok || !slices.Equal(args, []string{"--v=2"}) {
			t.Errorf("%q: got %q, %t", line, args, ok)
		}
	}
	for _, line := range [][]string{
		nil, {"sh", "-c"}, {"/go-runner", "--log-file"}, {"pgrep", "kube-proxy"}, {"sh", "kube-proxy"},
		{"sh", "-c", "kube-proxy --cleanup; sleep infinity"}, {"kube-proxy", "--init-only=true"},
		{"/go-runner", "kube-scheduler", "kube-proxy"}, {"sh", "-c", "echo kube-proxy > /var/log/kube-proxy"},
	} {
		if args, ok := KubeProxyArgs(line, nil); ok {
			t.Errorf("%q was taken for kube-proxy %q", line, args)
		}
	}
}
