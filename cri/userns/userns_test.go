package userns

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const stockFile = `{"uidMappings":[{"hostId":131072,"containerId":0,"length":65536}],"gidMappings":[{"hostId":131072,"containerId":0,"length":65536}]}`

func isolated(uid types.UID) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{HostUsers: new(false)}}
}

// start opens a pool with room for the given number of pods, from ID 131072.
func start(t *testing.T, root string, pods int64) *Ranges {
	t.Helper()
	r, err := open(root, 1, 0, idRange{2 * defaultIDsPerPod, pods * defaultIDsPerPod})
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// firstID returns the start of a pod's range, or 0 if it gets none.
func firstID(r *Ranges, uid types.UID) uint32 {
	ns, err := r.Get(isolated(uid), &rt.RuntimeHandler{Features: &rt.RuntimeHandlerFeatures{UserNamespaces: true}})
	if err != nil {
		return 0
	}
	return ns.Uids[0].HostId
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestRangesAreExclusiveAndSurviveARestart(t *testing.T) {
	root := t.TempDir()
	r := start(t, root, 2)
	a, b := firstID(r, "a"), firstID(r, "b")
	if min(a, b) != 2*defaultIDsPerPod || max(a, b) != 3*defaultIDsPerPod {
		t.Fatalf("got %d and %d", a, b)
	}
	r = start(t, root, 2)
	if firstID(r, "c") != 0 || firstID(r, "a") != a || firstID(r, "b") != b {
		t.Fatalf("after a restart: %v", r.allocated)
	}
	r.Release("a")
	if firstID(r, "c") != a || firstID(start(t, root, 2), "a") != 0 {
		t.Errorf("after a release: %v", r.allocated)
	}
}

func TestCorruptFileIsRebuiltInStocksFormat(t *testing.T) {
	root := t.TempDir()
	path := write(t, filepath.Join(root, "pods/a/userns"), "")
	r := start(t, root, 1)
	if err := r.Adopt("a", &rt.UserNamespace{Uids: []*rt.IDMapping{{HostId: 2 * defaultIDsPerPod, Length: defaultIDsPerPod}}}); err != nil {
		t.Fatal(err)
	}
	if got, err := os.ReadFile(path); err != nil || string(got) != stockFile {
		t.Errorf("got %s, %v", got, err)
	}
	if got := firstID(r, "b"); got != 0 {
		t.Errorf("another pod got %d", got)
	}
}

func TestLargerRangesAvoidThoseOfRunningPods(t *testing.T) {
	root := t.TempDir()
	write(t, filepath.Join(root, "pods/a/userns"), stockFile)
	r, err := open(root, 1, 2*defaultIDsPerPod, idRange{2 * defaultIDsPerPod, 4 * defaultIDsPerPod})
	if err != nil {
		t.Fatal(err)
	}
	if a, b, c := firstID(r, "a"), firstID(r, "b"), firstID(r, "c"); a != 2*defaultIDsPerPod || b != 4*defaultIDsPerPod || c != 0 {
		t.Errorf("got %d, %d, %d", a, b, c)
	}
}

func TestOnlyIsolatedPodsNeedTheHandlersSupport(t *testing.T) {
	r := start(t, t.TempDir(), 1)
	if ns, err := r.Get(&v1.Pod{}, nil); err != nil || ns.Mode != rt.NamespaceMode_NODE {
		t.Errorf("host users: got %v, %v", ns, err)
	}
	if _, err := r.Get(isolated("a"), &rt.RuntimeHandler{Name: "vm"}); err == nil || !strings.Contains(err.Error(), `"vm" does not support`) {
		t.Errorf("got %v", err)
	}
}

func TestChoosePool(t *testing.T) {
	for _, test := range []struct {
		delegated idRange
		idsPerPod int64
		want      idRange
	}{
		{idRange{}, defaultIDsPerPod, idRange{defaultIDsPerPod, 1<<32 - 2*defaultIDsPerPod}},
		{idRange{}, 2 * defaultIDsPerPod, idRange{2 * defaultIDsPerPod, 1<<32 - 4*defaultIDsPerPod}},
		{idRange{defaultIDsPerPod, 110 * defaultIDsPerPod}, defaultIDsPerPod, idRange{defaultIDsPerPod, 110 * defaultIDsPerPod}},
		{idRange{defaultIDsPerPod, 109 * defaultIDsPerPod}, defaultIDsPerPod, idRange{}},
		{idRange{0, 110 * defaultIDsPerPod}, defaultIDsPerPod, idRange{}},
		{idRange{100000, 110 * defaultIDsPerPod}, defaultIDsPerPod, idRange{}},
		{idRange{}, 1000, idRange{}},
	} {
		if got, err := choosePool(test.delegated, test.idsPerPod, 110); got != test.want || (err != nil) != (test.want == idRange{}) {
			t.Errorf("%+v: got %v, %v", test, got, err)
		}
	}
}

func TestSubordinateIDs(t *testing.T) {
	dir := t.TempDir()
	subgid := write(t, filepath.Join(dir, "subgid"), "990:65536:131072\n")
	for subuid, want := range map[string]string{
		"# users\r\nother:1:2\r\nkubelet:65536:131072\r\n": "",
		"kubelet:65536:65536":                              "the same range",
		"kubelet:65536:131072\nkubelet:1:2":                "line 2",
		"kubelet:many":                                     "line 1",
	} {
		got, err := readDelegation(write(t, filepath.Join(dir, "subuid"), subuid), subgid, "990")
		if want == "" && got != (idRange{defaultIDsPerPod, 2 * defaultIDsPerPod}) || want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%q: got %v, %v", subuid, got, err)
		}
	}
}
