package diagnose

import (
	"context"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/pod"
	"keelson/cri"
)

func web() pod.Diagnostics {
	return pod.Diagnostics{Admitted: now, Pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "app"}}}}}
}

func answer(s Sources, d pod.Diagnostics, path string) string {
	s.Diagnostics, s.Node = func() []pod.Diagnostics { return []pod.Diagnostics{d} }, func() *v1.Node { return &v1.Node{} }
	reply := httptest.NewRecorder()
	s.Handler().ServeHTTP(reply, httptest.NewRequest("GET", path, nil))
	return reply.Body.String()
}

func TestAFailedJobShowsNoSecret(t *testing.T) {
	d, log := web(), filepath.Join(t.TempDir(), "0.log")
	if err := os.WriteFile(log, []byte("2026-01-02T03:04:05Z stdout F login hunter2\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	d.Terminating, d.Runtime.Containers = true, []*cri.Container{{ID: "1", LogPath: log}}
	d.Pod.Status = v1.PodStatus{Phase: v1.PodFailed, ContainerStatuses: crashed("app", 1, "Error")}
	d.Pod.Status.ContainerStatuses[0].LastTerminationState.Terminated.Message = "bad hunter2"
	for _, c := range []struct {
		up         bool
		path, want string
	}{{true, "/why/pods/shop/web", "login [secret]"}, {false, "/why/pods/shop/web", "withheld"}, {true, "/why/pods", "code 1"}} {
		got := answer(Sources{Secrets: func(ctx context.Context, _ *v1.Pod) ([][]byte, bool) {
			if !c.up || ctx.Err() != nil {
				return nil, false
			}
			return [][]byte{[]byte("hunter2")}, true
		}}, d, c.path)
		if strings.Contains(got, "hunter2") || !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestAPluginThatHangsHoldsUpNoAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, stuck := web(), make(chan error)
		defer close(stuck)
		d.Runtime.Sandboxes = []*cri.Sandbox{{Ready: true}}
		got := answer(Sources{
			Secrets:      func(context.Context, *v1.Pod) ([][]byte, bool) { return nil, true },
			CheckNetwork: func(context.Context, string) error { return <-stuck },
		}, d, "/why/pods/shop/web")
		if !strings.Contains(got, "admission") || strings.Contains(got, "network check") {
			t.Errorf("got %s", got)
		}
	})
}

func TestOfTwoPodsOfOneNameTheOldIsChosenOnlyWhileItBlocksTheNew(t *testing.T) {
	old, successor := web(), web()
	old.Gone = true
	if d, _ := choosePod([]pod.Diagnostics{successor, old}, "shop", "web"); d.Gone {
		t.Error("the old pod hides the new")
	}
	successor.WaitsFor = []string{"shop/web"}
	if d, _ := choosePod([]pod.Diagnostics{old, successor}, "shop", "web"); !d.Gone {
		t.Error("the pod that is waited for cannot be asked about")
	}
}
