package volumes

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/safepath"
)

func configMapPod(items ...v1.KeyToPath) *v1.Pod {
	return podWith("a", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "web"}, Items: items}})
}

func tokenPod() *v1.Pod {
	return podWith("a", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
	}}})
}

func TestContentsAreSwappedOnlyWhenTheyChange(t *testing.T) {
	f, pod := newFixture(t), configMapPod()
	dir := f.start(pod)
	wantText(t, f.root+"/pods/a/volumes/kubernetes.io~configmap/data/key", "one")
	wantText(t, f.root+"/pods/a/plugins/kubernetes.io~empty-dir/wrapped_data/ready", "")
	wantAccess(t, dir+"/key", "-rw-r--r-- 0:0")
	first, err := os.Readlink(dir + "/..data")
	must(t, err)

	f.start(pod)
	f.restart()
	f.start(pod)
	wantText(t, dir+"/"+first+"/key", "one")

	f.config = map[string]string{"other": "two"}
	f.start(pod)
	wantText(t, dir+"/other", "two")
	wantAbsent(t, dir+"/key")
	wantAbsent(t, dir+"/"+first)
	f.remove("a")
}

func TestAnInterruptedSwapIsRepaired(t *testing.T) {
	f, pod := newFixture(t), configMapPod()
	dir := f.start(pod)
	write(t, dir+"/..2020_01_01_00_00_00.1/key", "half")
	must(t, errors.Join(os.Symlink("..2020_01_01_00_00_00.1", dir+"/..data_tmp"), os.Remove(dir+"/key")))
	f.restart()
	f.start(pod)
	wantText(t, dir+"/key", "one")
	wantAbsent(t, dir+"/..data_tmp")
	wantAbsent(t, dir+"/..2020_01_01_00_00_00.1")
}

func TestMissingSourcesFailUnlessOptional(t *testing.T) {
	f, pod := newFixture(t), configMapPod(v1.KeyToPath{Key: "app.yaml", Path: "app"})
	f.wantFailure(pod, `mount volume "data": ConfigMap shop/web has no key "app.yaml" (it has: key)`)
	f.config = nil
	f.wantFailure(pod, `configmap "web" not found`)
	pod.Spec.Volumes[0].ConfigMap.Optional = new(true)
	dir := f.start(pod)
	wantAbsent(t, dir+"/app")
	f.config = map[string]string{"app.yaml": "late"}
	f.start(pod)
	wantText(t, dir+"/app", "late")
	f.config = nil
	f.start(pod)
	wantAbsent(t, dir+"/app")
}

func TestPathsStayInsideTheVolume(t *testing.T) {
	f := newFixture(t)
	for _, path := range []string{"", ".", "/abs", "../up", "a/../../up", "..data", "./..data"} {
		f.wantFailure(configMapPod(v1.KeyToPath{Key: "key", Path: path}), "invalid path")
	}
}

func TestSecretsAreInMemoryWithTheirModesAndGroup(t *testing.T) {
	f := newFixture(t)
	pod := podWith("a", v1.VolumeSource{Secret: &v1.SecretVolumeSource{Items: []v1.KeyToPath{{Key: "key", Path: "tls/key", Mode: new(int32(0o400))}}}})
	pod.Spec.SecurityContext.FSGroup = new(int64(2000))
	pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/data/nested/"})
	dir := f.start(pod)
	if mounted, err := safepath.IsMountPoint(dir); !mounted {
		t.Errorf("not a tmpfs: %v", err)
	}
	wantAccess(t, dir+"/tls/key", "-r--r----- 0:2000")
	wantAccess(t, dir+"/tls", "dgrwxr-xr-x 0:2000")
	wantAccess(t, dir+"/nested", "drwxr-xr-x 0:2000")
	f.remove("a")
}

func TestATokenIsPrivateWhenItsReaderIsKnown(t *testing.T) {
	for want, security := range map[string]v1.PodSecurityContext{
		"-rw-r--r-- 0:0":       {},
		"-rw------- 1000:0":    {RunAsUser: new(int64(1000))},
		"-rw-r----- 0:2000":    {FSGroup: new(int64(2000))},
		"-rw-r----- 1000:2000": {RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))},
	} {
		pod := tokenPod()
		pod.Spec.SecurityContext = &security
		wantAccess(t, newFixture(t).start(pod)+"/token", want)
	}
}

func TestATokenRotatesAndOutlastsARestartInAnOutage(t *testing.T) {
	f, pod := newFixture(t), tokenPod()
	dir := f.start(pod)
	f.token, f.refresh = "two", time.Now().Add(time.Hour)
	if next, err := f.Sync(t.Context(), pod); err != nil || !next.Equal(f.refresh) {
		t.Errorf("got %v, %v; want the token's time", next, err)
	}
	f.outage = errors.New("connection refused")
	f.restart()
	f.start(pod)
	if next, err := f.Sync(t.Context(), pod); err != nil || next.IsZero() || len(f.warnings) != 1 {
		t.Errorf("got %v, %v and %d warnings; want a retry and one warning", next, err, len(f.warnings))
	}
	wantText(t, dir+"/token", "two")
}

func TestDownwardFilesFollowThePod(t *testing.T) {
	f := newFixture(t)
	pod := podWith("a", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		{Path: "labels", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.labels"}},
	}}})
	wantText(t, f.start(pod)+"/labels", "")
	pod.Labels = map[string]string{"tier": "web"}
	wantText(t, f.start(pod)+"/labels", `tier="web"`)
}

func TestFilesFromBeforeABootWaitForABusyServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, pod := newFixture(t), configMapPod()
		must(t, os.Truncate(f.start(pod)+"/key", 0))
		f.restart()
		f.delay = 10 * time.Second
		wantText(t, f.start(pod)+"/key", "one")
	})
}

func TestRepeatingAKeyCannotOutgrowThePodsBudget(t *testing.T) {
	f := newFixture(t)
	f.config = map[string]string{"big": strings.Repeat("x", 1<<20)}
	f.wantFailure(configMapPod(slices.Repeat([]v1.KeyToPath{{Key: "big", Path: "copy"}}, 513)...), "512 MiB")
}
